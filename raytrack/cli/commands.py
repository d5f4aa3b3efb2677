"""Arguments in, tables out."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Any

import click
from rich.console import Group
from rich.live import Live

from raytrack._log import printable
from raytrack.cli import terminal
from raytrack.cli.cost import ShownBill
from raytrack.cli.terminal import show, show_json
from raytrack.policy.retention import Retention
from raytrack.results import comparison, completions, pairs, versions
from raytrack.results.costs import bill
from raytrack.results.experiment import load, open_sweep
from raytrack.results.failures import failures_of
from raytrack.results.leaderboard import leaderboard, ranking
from raytrack.results.phases import phases
from raytrack.results.seeds import by_config
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.verdicts import Verdicts
from raytrack.results.winner import best_checkpoint
from raytrack.steering import adding, stopping
from raytrack.steering import prune as budget
from raytrack.store import format, snapshots
from raytrack.store.lease import LeaseHeld, LeaseLost
from raytrack.store.location import locate, without_key

_COUNT = click.IntRange(min=1)
experiment_argument = click.argument("path", metavar="EXPERIMENT")
seed_option = click.option("--seed", metavar="KEY", help="The config's key for the seed.  [default: seed]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _finite(context: click.Context, option: click.Parameter, price: float | None) -> float | None:
    if price is not None and not math.isfinite(price):
        raise click.BadParameter(f"{price} is not a price")
    return price


price_option = click.option("--price", type=click.FloatRange(min=0), callback=_finite, help="Of one GPU hour.")


def ranking_options(command: Callable[..., None]) -> Callable[..., None]:
    metric = click.option("--metric", help="What to rank by.  [default: the sweep's own]")
    mode = click.option("--mode", type=click.Choice(["max", "min"]), help="[default: the sweep's own, else max]")
    return metric(mode(command))


class _OneLineErrors(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, LeaseHeld, LeaseLost) as error:
            raise click.ClickException(printable(error)) from error


@click.group(cls=_OneLineErrors, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="raytrack")
def main() -> None:
    """Run a Ray Tune sweep, or look at one. Only `sweep` and `demo` start Ray.

    EXPERIMENT is its folder or URI: <storage_path>/<name>.
    """


@main.command()
@experiment_argument
@ranking_options
@click.option("--top", type=_COUNT, help="Show only this many trials.")
@click.option("--watch", is_flag=True, help="Refresh until the sweep ends.")
@click.option(
    "--interval", type=click.FloatRange(min=0.1), default=5.0, show_default=True, help="Seconds, for --watch."
)
@seed_option
@json_option
def status(
    path: str,
    metric: str | None,
    mode: str | None,
    top: int | None,
    watch: bool,
    interval: float,
    seed: str | None,
    as_json: bool,
) -> None:
    """Show the leaderboard, the errors and the time left for the sweep."""
    if watch and as_json:
        raise click.UsageError("--watch draws a table, and cannot be combined with --json")

    def look() -> tuple[Group, bool]:
        sweep = StoredSweep.for_leaderboard(locate(path), metric)
        board = leaderboard(sweep, metric, mode)
        notes = map(terminal.line, versions.version_lines(sweep))
        return Group(terminal.status(board, by_config(sweep, board, seed), top), *notes), board.finished

    if as_json:
        sweep = StoredSweep.for_leaderboard(locate(path), metric)
        board = leaderboard(sweep, metric, mode)
        seeds = by_config(sweep, board, seed)
        trials = [{k: v for k, v in asdict(entry).items() if k != "curve"} for entry in board.trials[:top]]
        by_seeds = {"configs": seeds.configs[:top] if seeds.repeated else [], "lucky_trial": seeds.lucky}
        fields = vars(board) | {"trials": trials, "versions": versions.trial_versions(sweep)} | by_seeds
        if not board.ranked:
            fields |= {"metric": None, "mode": None}
        show_json(fields)
        return
    shown, finished = look()
    if not watch:
        show(shown)
        return
    with Live(shown, auto_refresh=False) as live:
        while not finished:
            live.refresh()
            time.sleep(interval)
            shown, finished = look()
            live.update(shown)


@main.command()
@experiment_argument
@click.argument("trial")
def stop(path: str, trial: str) -> None:
    """Stop TRIAL (an id, or the end of one) for good, from any machine that reaches the storage."""
    show(stopping.stop(open_sweep(path), trial))


@main.command()
@experiment_argument
@click.argument("changes", metavar="NAME=VALUE...", nargs=-1)
@click.option("--like", metavar="TRIAL", help="Take this trial's config.  [default: the leader's, or the checkpoint's]")
@click.option("--from", "fork", metavar="CHECKPOINT", help="Start at this checkpoint, or at this trial's newest.")
def add(path: str, changes: tuple[str, ...], like: str | None, fork: str | None) -> None:
    """Add a trial with a changed config. A name given twice adds a trial for each value."""
    sweep = open_sweep(path)
    for news in adding.add(sweep, adding.additions(sweep, changes, like, fork)):
        show(news)


@main.command()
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
    where = winner.path
    if "://" in path and not path.startswith("file:"):
        where = without_key(f"{path.partition('://')[0]}://{where}" + "".join(path.partition("?")[1:]))
    if as_json:
        details = {"trial_id": winner.trial_id, "step": winner.step, "config": winner.config}
        details["global_step"] = winner.global_step
        show_json({"path": where, "metric": objective.metric, "score": objective.score(winner.metrics), **details})
    else:
        # A script needs the exact path, and a terminal must not obey it.
        click.echo(printable(where) if sys.stdout.isatty() else where, color=True)


@main.command()
@experiment_argument
@click.option("--metric", help="The score to show.  [default: the sweep's own]")
@json_option
def checkpoints(path: str, metric: str | None, as_json: bool) -> None:
    """List the checkpoints with their score, size and why each is kept."""
    sweep = open_sweep(path)
    objective = sweep.objectives.choose(metric)
    if metric is not None:
        best_checkpoint(sweep, objective)
    found = budget.holdings(sweep, sweep.retention, objective.metric)
    for one in found:
        one.why = one.why or "PBT offers it for cloning, or no report has had the score's name"
    if as_json:
        show_json(found)
    else:
        show(_holdings_table(found), f"{len(found)} checkpoints, {_total(found)}.")


@main.command()
@experiment_argument
@click.argument("trial")
@json_option
def why(path: str, trial: str, as_json: bool) -> None:
    """Show why TRIAL (an id, or the end of one) was tried, paused and stopped, and its errors."""
    sweep = open_sweep(path)
    if asked := adding.unmade(sweep, trial):
        request, refusal = asked
        if as_json:
            fields = {"state": "refused" if refusal else "requested", "added": format.as_dict(request)}
            return show_json({"trial_id": trial, **fields, "decisions": [], "failures": [], "refusal": refusal})
        fate = f"cannot be added: {refusal}" if refusal else "waits for a driver to take its request"
        return show(f"Trial {trial} {fate}.", f"Asked for by `raytrack add`: {adding.origin(sweep, request)}.")
    found = pairs.find_trial(sweep, trial)
    state, decisions, failures = found.state, Verdicts(sweep).of(found.state), failures_of(found)
    if as_json:
        events = {"decisions": list(map(format.as_dict, decisions)), "failures": list(map(format.as_dict, failures))}
        added = state.added and format.as_dict(state.added)
        show_json({"trial_id": state.trial_id, "state": state.state, "added": added, **events})
        return
    show(
        f"Trial {state.trial_id} is {'stopped' if Verdicts(sweep).stopped_early(state) else state.state}."
        + ("" if decisions or failures or state.added else " No decision on it is recorded.")
    )
    if state.added:
        show(f"Added by `raytrack add`: {adding.origin(sweep, state.added)}.")
    for decision in decisions:
        at = "" if decision.t is None else f" at {decision.t:g}"
        if decision.global_step is not None:
            at = f" at global step {decision.global_step}"
        cutoff = "" if decision.cutoff is None or decision.allowance else f" Cutoff: {decision.cutoff:.4g}."
        show(f"{decision.action.capitalize()}{at}: {decision.reason}.{cutoff}")
        if decision.peers and decision is decisions[-1]:
            show(terminal.table(["peer", "score at the rung"], decision.peers.items()))
    for error, count in Counter(failure.error for failure in failures).items():
        show(f"{count} attempt{'s' * (count > 1)} failed: {error}")
    if failures:
        show("", "The last failure:", *failures[-1].trace.expandtabs(2).splitlines())


@main.command()
@experiment_argument
@click.option("--trial", help="Only this trial.")
@json_option
def timing(path: str, trial: str | None, as_json: bool) -> None:
    """Show each trial's phases, waits and slow rank."""
    sweep = open_sweep(path)
    found = [phase for one in ([pairs.find_trial(sweep, trial)] if trial else sweep.trials) for phase in phases(one)]
    if as_json:
        show_json([asdict(phase) | {"slow_rank": phase.slow_rank} for phase in found])
    elif not found:
        show(terminal.no_timings(sweep.by_command))
    else:
        rows = [
            [p.trial_id, p.name, p.seconds, p.share and f"{p.share:.0%}", p.quickest, p.slowest, p.slow_rank]
            for p in found
        ]
        show(terminal.table(["trial", "phase", "seconds", "share", "least of a rank", "most", "slow rank"], rows))


@main.command()
@experiment_argument
@price_option
@json_option
def cost(path: str, price: float | None, as_json: bool) -> None:
    """Show the GPU hours that each trial held, and what they went to."""
    found = bill(open_sweep(path), price)
    if as_json:
        show_json(found)
    else:
        show(*ShownBill(found).for_terminal())


@main.command()
@experiment_argument
@click.option("--keep", type=_COUNT, help="Keep the best N of each trial, and its latest.")
@click.option("--keep-overall", type=_COUNT, help="Keep the best N of the sweep, and failed trials' resume points.")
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

    def judge(sweep: StoredSweep) -> list[budget.Holding]:
        if sweep.by_command and not sweep.finished:
            raise ValueError(f"{sweep.folder.path} has not run to its end. {terminal.how_to_resume(by_command=True)}")
        if not sweep.finished or snapshots.ran_without_raytrack(sweep.folder) or not sweep.tracked:
            raise ValueError(
                f"{sweep.folder.path} did not run to its end with TrackingCallback; resume it with that first"
            )
        budget.refuse_if_unsure(sweep)
        best_checkpoint(sweep, ranking(sweep, metric, mode))  # Nothing is deleted by a name that scores nothing.
        return budget.holdings(sweep, Retention(ranking(sweep, metric, mode, guess=False), keep, keep_overall))

    sweep = open_sweep(path)
    found = budget.delete(sweep.folder, judge) if delete and sweep.tracked else judge(sweep)
    objective, doomed = ranking(sweep, metric, mode, guess=False), [one for one in found if one.why is None]
    if as_json:
        show_json({"dry_run": not delete, "delete": doomed, "keep": [one for one in found if one.why]})
        return
    verb, hint = ("Deleted", "") if delete else ("Would delete", " Add --delete to do it.")
    by = f"by {objective.metric} ({objective.mode})"
    show(_holdings_table(found), f"{verb} {len(doomed)} of {len(found)}, {_total(doomed)}, {by}.{hint}")


@main.command()
@experiment_argument
@ranking_options
@click.option("-o", "--output", type=click.Path(dir_okay=False), default="report.html", show_default=True)
@price_option
@seed_option
def report(path: str, metric: str | None, mode: str | None, output: str, price: float | None, seed: str | None) -> None:
    """Write one self-contained HTML page."""
    from raytrack.cli.report.page import render

    Path(output).write_bytes(render(open_sweep(path), metric, mode, price, seed))
    show(f"Wrote {output}")


@main.command()
@click.argument("paths", metavar="EXPERIMENT [OTHER | TRIAL TRIAL]", nargs=-1, required=True)
@click.option("--metric", default="val", show_default=True, help="The name that the scores were reported under.")
@click.option("-k", "--k", type=_COUNT, help="The k of pass@k.  [default: the one that was reported]")
@click.option(
    "--show",
    "most",
    type=click.IntRange(min=0),
    default=3,
    show_default=True,
    help="Print the completions of this many prompts gained, and as many lost.",
)
@json_option
def compare(paths: tuple[str, ...], metric: str, k: int | None, most: int, as_json: bool) -> None:
    """Compare two checkpoints, prompt by prompt.

    One experiment compares its winner with the best of its other trials. Two paths compare their best checkpoints,
    and each may be an experiment's, a trial's or a checkpoint's. An experiment and two trials compare those.
    """
    a, b = pairs.chosen(paths, metric)
    found = comparison.compare(a, b, metric, k)
    first, second = (completions.of_checkpoint(one, metric) for one in (a, b))
    texts = {name: completions.side_by_side(first, second, getattr(found, name)) for name in ("gained", "lost")}
    if as_json:
        show_json({"a": a.path, "b": b.path, **asdict(found), "tied": found.tied, "completions": texts})
        return
    show(f"First: {a.path}", f"Second: {b.path}", str(found))
    for name, ids in (("Gained", found.gained), ("Lost", found.lost)):
        if ids:
            show(f"{name}: {', '.join(map(repr, ids[:20]))}{', and more, which --json lists' * (len(ids) > 20)}.")
        if shown := texts[name.lower()][:most]:
            show(terminal.completions(shown), "")


@main.command()
@experiment_argument
@click.option("--project", help="[default: that of the sweep's WandbCallback]")
@click.option("--entity", help="The team or user that owns the project.")
@click.option(
    "--timeout", type=click.FloatRange(min=1), default=60, show_default=True, help="Seconds without progress."
)
def sync(path: str, project: str | None, entity: str | None, timeout: float) -> None:
    """Send W&B the rows and checkpoints that it lacks, each once."""
    from raytrack.integrations.wandb import sync as wandb_sync

    sweep = open_sweep(path)
    behind = wandb_sync.sync(sweep, project, entity, timeout)
    show(f"W&B has all {len(sweep.trials)} trials. {behind} were brought up to date.")


@main.command()
@experiment_argument
@json_option
def verify(path: str, as_json: bool) -> None:
    """Check each kept checkpoint against its manifest. Exits with 1 if there is a problem."""
    problems = load(path).verify()
    if as_json:
        show_json(problems)
    else:
        show(*map(str, problems), f"Problems: {len(problems)}." if problems else "Every checkpoint is whole.")
    sys.exit(1 if problems else 0)


@main.command()
@experiment_argument
def recover(path: str) -> None:
    """Mend a Ray snapshot that a crash has torn."""
    torn = snapshots.recover(path)
    show("The experiment can be resumed." if torn else "No snapshot is torn; nothing was changed.")


@main.command()
@click.option("--storage-path", default="~/ray_results", show_default=True, metavar="DIR", help="A folder or URI.")
@click.option("--name", help="An experiment of this name is resumed.  [default: raytrack-demo-<time>]")
@click.option("--workers", type=_COUNT, help="Train each trial under DDP on this many Ray Train workers.")
@click.option("--steps", type=click.IntRange(min=30), default=300, show_default=True, help="Of a full trial.")
def demo(storage_path: str, name: str | None, workers: int | None, steps: int) -> None:
    """Sweep GRPO on a small transformer, in a minute or two."""
    from raytrack.cli.demo.sorting import run
    from raytrack.cli.report.page import render

    name = name or f"raytrack-demo-{datetime.now():%Y%m%d-%H%M%S}"
    if "://" not in storage_path:
        storage_path = str(Path(storage_path).expanduser().resolve())
    show(f"Teaching a small transformer to sort digits by GRPO. The experiment is {name}.")
    sweep, winner = run(storage_path, name, workers or 0, steps, click.echo)
    sweep.folder.write("report.html", render(sweep))
    board = leaderboard(sweep)
    show("", terminal.status(board, by_config(sweep, board)), "", f"Winner on fresh rollouts: {winner}")
    show(
        f"Report: {sweep.folder.path}/report.html",
        f"Best checkpoint: {best_checkpoint(sweep, ranking(sweep, None, None)).path}",
    )


def _holdings_table(found: list[budget.Holding]) -> Any:
    rows = [
        [one.trial_id, one.path.rpartition("/")[2], one.step, one.score, terminal.size(one.bytes), one.why or "DELETE"]
        for one in found
    ]
    return terminal.table(["trial", "folder", "step", "score", "size", "kept as"], rows)


def _total(found: list[budget.Holding]) -> str:
    return terminal.size(sum(one.bytes for one in found))
