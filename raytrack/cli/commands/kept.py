"""``raytrack best``, ``checkpoints``, ``prune`` and ``verify``: the checkpoints that a sweep keeps."""

import sys

import click
from rich.table import Table

from raytrack._log import printable
from raytrack.cli import phrases, terminal
from raytrack.cli.commands.options import (
    COUNT,
    experiment_argument,
    json_option,
    ranking_options,
)
from raytrack.cli.terminal import show, show_json
from raytrack.policy.retention import Retention
from raytrack.results.experiment import load, open_sweep
from raytrack.results.leaderboard import leaderboard, ranking
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.winner import best_checkpoint
from raytrack.steering.prune import Holding, holdings, refuse_if_unsure
from raytrack.steering.prune import delete as delete_unkept
from raytrack.store import snapshots
from raytrack.store.location import without_key


@click.command()
@experiment_argument
@ranking_options
@json_option
def best(path: str, metric: str | None, mode: str | None, as_json: bool) -> None:
    """Print the path of the best checkpoint, for scripts."""
    sweep = open_sweep(path)
    if sweep.by_command and not leaderboard(sweep, metric, mode).ranked:
        raise ValueError("the trials of this sweep are not ranked, so there is no best checkpoint. Give --metric.")
    objective = ranking(sweep, metric, mode)
    winner = best_checkpoint(sweep, objective)
    address = _address(winner.path, path)
    if as_json:
        show_json(
            {
                "path": address,
                "metric": objective.metric,
                "score": objective.score(winner.metrics),
                "trial_id": winner.trial_id,
                "step": winner.step,
                "config": winner.config,
                "global_step": winner.global_step,
            }
        )
        return
    if sys.stdout.isatty():
        address = printable(address)  # A script needs the exact path, but a terminal must not obey it.
    click.echo(address, color=True)


def _address(checkpoint_path: str, experiment: str) -> str:
    """Give a checkpoint's path the scheme and the query of its experiment's URI, if that is remote."""
    if "://" not in experiment or experiment.startswith("file:"):
        return checkpoint_path
    scheme = experiment.partition("://")[0]
    _, mark, query = experiment.partition("?")
    return without_key(f"{scheme}://{checkpoint_path}{mark}{query}")


@click.command()
@experiment_argument
@click.option("--metric", help="The score to show.  [default: the sweep's own]")
@json_option
def checkpoints(path: str, metric: str | None, as_json: bool) -> None:
    """List the checkpoints with their score, size and why each is kept."""
    sweep = open_sweep(path)
    objective = sweep.objectives.choose(metric)
    if metric is not None:
        best_checkpoint(sweep, objective)  # Refuses a name that scores nothing.
    held = holdings(sweep, sweep.retention, objective.metric)
    for holding in held:
        holding.why = holding.why or "PBT offers it for cloning, or no report has had the score's name"
    if as_json:
        show_json(held)
    else:
        show(_holdings_table(held), f"{len(held)} checkpoints, {_total_size(held)}.")


@click.command()
@experiment_argument
@click.option("--keep", type=COUNT, help="Keep the best N of each trial, and its latest.")
@click.option("--keep-overall", type=COUNT, help="Keep the best N of the sweep, and failed trials' resume points.")
@ranking_options
@click.option("--delete", is_flag=True, help="Really delete. Without it, this is a dry run.")
@json_option
def prune(
    path: str,
    keep: int | None,
    keep_overall: int | None,
    metric: str | None,
    mode: str | None,
    delete: bool,
    as_json: bool,
) -> None:
    """Apply a smaller budget to a finished sweep."""
    if (keep is None) == (keep_overall is None):
        raise click.UsageError("give one of --keep and --keep-overall")

    def judge(sweep: StoredSweep) -> list[Holding]:
        _require_finished(sweep)
        refuse_if_unsure(sweep)
        best_checkpoint(sweep, ranking(sweep, metric, mode))  # Nothing is deleted by a name that scores nothing.
        return holdings(sweep, Retention(ranking(sweep, metric, mode, guess=False), keep, keep_overall))

    sweep = open_sweep(path)
    if not sweep.tracked:
        _require_finished(sweep)  # This refuses it, before a lease is written in its folder.
    if delete:
        held = delete_unkept(sweep.folder, judge)
        summary = "Deleted {}."
    else:
        held = judge(sweep)
        summary = "Would delete {}. Add --delete to do it."
    objective = ranking(sweep, metric, mode, guess=False)
    doomed = [holding for holding in held if holding.why is None]
    if as_json:
        show_json({"dry_run": not delete, "delete": doomed, "keep": [holding for holding in held if holding.why]})
        return
    amount = f"{len(doomed)} of {len(held)}, {_total_size(doomed)}, by {objective.metric} ({objective.mode})"
    show(_holdings_table(held), summary.format(amount))


def _require_finished(sweep: StoredSweep) -> None:
    if sweep.by_command and not sweep.finished:
        raise ValueError(f"{sweep.folder.path} has not run to its end. {phrases.how_to_resume(by_command=True)}")
    if not sweep.finished or snapshots.ran_without_raytrack(sweep.folder) or not sweep.tracked:
        raise ValueError(f"{sweep.folder.path} did not run to its end with TrackingCallback; resume it with that first")


@click.command()
@experiment_argument
@json_option
def verify(path: str, as_json: bool) -> None:
    """Check each kept checkpoint against its manifest. Exits with 1 if there is a problem."""
    problems = load(path).verify()
    if as_json:
        show_json(problems)
    elif problems:
        show(*map(str, problems), f"Problems: {len(problems)}.")
    else:
        show("Every checkpoint is whole.")
    if problems:
        sys.exit(1)


def _holdings_table(held: list[Holding]) -> Table:
    rows = []
    for holding in held:
        folder = holding.path.rpartition("/")[2]
        size = phrases.size(holding.bytes)
        rows.append([holding.trial_id, folder, holding.step, holding.score, size, holding.why or "DELETE"])
    return terminal.table(["trial", "folder", "step", "score", "size", "kept as"], rows)


def _total_size(held: list[Holding]) -> str:
    return phrases.size(sum(holding.bytes for holding in held))
