"""``raytrack sweep``: read the flags and the sweep file, and then run, rehearse or print the sweep.

``command/`` does the work, and ``cli/progress.py`` shows it.
"""

import math
import shlex
import sys
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from raytrack._log import printable
from raytrack.cli.commands.options import COUNT
from raytrack.cli.exporting_advice import export_lines
from raytrack.cli.progress import conclude, error_lines, showing
from raytrack.cli.terminal import show, show_json
from raytrack.cli.wording import log_reworded, reworded
from raytrack.command.memory import record
from raytrack.command.memory.again import Action, Verdict
from raytrack.command.memory.record import Record
from raytrack.command.storage import Storage
from raytrack.command.sweep_file import entries, reading
from raytrack.command.sweep_file.entries import Entry
from raytrack.command.sweep_file.flags import REMEMBERED, Flags, kept, spelt, sweep_name, written_in
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.versions import version_lines
from raytrack.store.location import without_key

if TYPE_CHECKING:
    from raytrack.command.memory.claim import Claim
    from raytrack.command.tuner import Sweep

_AMOUNT = click.FloatRange(min=0)
_CLOUD = click.Choice(["aws", "gcp", "azure"])
_REMEMBERED = click.Choice([name.replace("_", "-") for name in REMEMBERED])


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--storage", default=Flags.storage, metavar="DIR", help="A folder or URI that all nodes share.")
@click.option("--name", help="A sweep of this name is resumed.  [default: the file's name key, else its own name]")
@click.option("--cpus", type=_AMOUNT, default=Flags.cpus, help="Of a trial, on each of its nodes.")
@click.option("--gpus", type=_AMOUNT, help="Of a trial, on each of its nodes.  [default: 1 if the cluster has any]")
@click.option("--nodes", type=COUNT, default=Flags.nodes, help="Of a trial. The command runs on each.")
@click.option("--concurrent", type=COUNT, help="The most trials at once.  [default: as many as fit]")
@click.option("--keep", type=COUNT, default=Flags.keep, help="The best checkpoints to keep of each trial.")
@click.option("--retries", type=click.IntRange(min=0), default=Flags.retries, help="Of a trial that fails.")
@click.option("--max-steps", type=COUNT, help="End each trial at this step.")
@click.option("--first-rung", type=COUNT, metavar="STEP", help="Stop the worse trials, comparing first at this step.")
@click.option("--budget", type=_AMOUNT, help="Plan the sweep to cost this many trainings of --max-steps.")
@click.option("--trainer", metavar="[trl|verl|transformers|lightning]", help="Report from the program's own trainer.")
@click.option("--k", type=COUNT, help="With --trainer trl or verl: the k of pass@k.")
@click.option("--reward", help="With --trainer trl or verl: the reward that decides a pass.")
@click.option("--threshold", type=float, help="With --trainer trl or verl: the least reward that passes.")
@click.option("--notices", type=_CLOUD, help="Save when this cloud is about to take a machine.")
@click.option("--grace-seconds", type=_AMOUNT, default=Flags.grace_seconds, help="From a SIGTERM or Ctrl-C to the end.")
@click.option(
    "--stall-seconds",
    type=_AMOUNT,
    help="Restart a trial that makes no progress for this long, or four times as long after each stall at that step. "
    "By default the time is learnt, and 0 turns it off.",
)
@click.option("--accept-changes", is_flag=True, help="Resume although the program or its files have changed.")
@click.option("--forget", type=_REMEMBERED, multiple=True, metavar="FLAG", help="Drop a stored flag, such as trainer.")
@click.option("--rehearse", is_flag=True, help="Only try the first config for a few steps, and say what is wrong.")
@click.option("--dry-run", is_flag=True, help="Only print the commands that would run.")
@click.option("--json", "as_json", is_flag=True, help="With --dry-run, print JSON.")
@click.pass_context
def sweep(context: click.Context, file: str, as_json: bool, forget: tuple[str, ...], **options: Any) -> None:
    """Start or resume the sweep that a W&B sweep file describes.

    It joins the Ray at RAY_ADDRESS, or starts one. A flag can also stand in FILE, under the key raytrack.
    In a resume, a flag that is left out keeps its value.
    """
    sys.argv[1:] = map(without_key, sys.argv[1:])  # W&B's client stores the command line.
    top = entries.read(file)
    set_now = _flags_set_now(context, options, written_in(top))
    flags = Flags(**set_now)
    if as_json and not flags.dry_run:
        raise click.UsageError("--json is for --dry-run")
    if flags.rehearse and flags.dry_run:
        raise click.UsageError("give --rehearse or --dry-run, not both")

    storage, before = _open(top, flags)
    if before is not None:
        flags = _with_stored(set_now, before, forget)
    _check(flags)
    described = reading.read(top, flags, first_rules=before is not None and before.first_rules)

    import raytrack
    from raytrack.command.memory.claim import Claim
    from raytrack.command.tuner import Sweep

    planned = Sweep(described, storage)
    claim = Claim(planned, top, before)
    if flags.rehearse:
        _remark(*planned.remarks)
        tuner = planned.tuner()
        with planned.storage.key_shared():
            problems = raytrack.rehearse(tuner).problems
        context.exit(int(bool(problems)))
    elif flags.dry_run:
        _dry_run(planned, claim.look(), as_json)
    else:
        _run(planned, claim)


def _flags_set_now(context: click.Context, options: dict[str, Any], written: dict[str, Entry]) -> dict[str, Any]:
    """Collect the flags that this run sets. The command line comes before the file's ``raytrack`` key."""
    types = {option.name: option.type for option in context.command.params}
    set_now = {}
    for key, entry in written.items():
        name = key.replace("-", "_")
        try:
            set_now[name] = types[name].convert(entry.text(), None, context)
        except click.BadParameter as error:
            raise entry.error(f"cannot be used: {error.message}") from None
    for name, value in options.items():
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
            set_now[name] = value
    return set_now


def _open(top: Entry, flags: Flags) -> tuple[Storage, Record | None]:
    """Open storage, and read the sweep's record. A dry run needs no access to a bucket."""
    name = sweep_name(top, flags)
    try:
        storage = Storage.open(flags.storage)
        return storage, record.read(storage.root / name, top)
    except OSError as error:
        if not flags.dry_run:
            raise
        _remark(f"Storage cannot be read, so these are the commands of a new sweep: {without_key(str(error))}")
        return Storage.empty(), None


def _with_stored(set_now: dict[str, Any], before: Record, forget: tuple[str, ...]) -> Flags:
    stored = kept(before.flags, set_now, [name.replace("-", "_") for name in forget])
    unusual = [spelt(name, value) for name, value in stored.items() if value != getattr(Flags, name)]
    if unusual:
        _remark(f"As in the last run: {' '.join(unusual)}. To drop one, give --forget and its name.")
    return Flags(**stored, **set_now)


def _check(flags: Flags) -> None:
    for name, value in vars(flags).items():
        if isinstance(value, float) and not math.isfinite(value):
            raise click.UsageError(f"{spelt(name)} must be a finite number")
    if flags.gpus and flags.gpus > 1 and flags.gpus % 1:
        raise click.UsageError("--gpus must be a whole number, or a part of one GPU")
    if not (flags.cpus or flags.gpus):
        raise click.UsageError("with --cpus 0, give --gpus")


def _dry_run(planned: "Sweep", verdict: Verdict, as_json: bool) -> None:
    commands = planned.commands(verdict.stored)
    _remark(*planned.remarks, *verdict.remarks)
    if verdict.action in (Action.RESTART, Action.REPLACE):
        _remark(f"The trials in {_where(planned)} would be set aside, and the sweep would start afresh.")
    elif verdict.stored is not None and not commands:
        _remark(f"The sweep in {_where(planned)} has finished, so nothing would run.")
    elif verdict.stored is not None:
        _remark(f"The sweep in {_where(planned)} would be resumed, with these trials.")
    if commands and planned.file.method in ("bayes", "plan"):
        _remark("Once there are scores to learn from, the configs will differ from these.")
    if as_json:
        show_json(commands)
    else:
        show(*map(shlex.join, commands))


def _run(planned: "Sweep", claim: "Claim") -> None:
    verdict = claim.look()  # A refusal comes before anything is written, even a lease.
    errors = []
    if verdict.action is not Action.NOTHING:
        with claim.held() as verdict:
            _remark(*planned.remarks, *verdict.remarks)
            errors = _fit(planned, verdict)
    stored = StoredSweep(planned.folder)
    if verdict.stored is not None and stored.finished and _last_start(stored) == _last_start(verdict.stored):
        show(f"The sweep in {_where(planned)} had already finished, so nothing ran. For a new one, give a new --name.")
    show(*version_lines(stored))
    conclude(stored, planned.storage.scheme, errors, planned.file.needs_winner)
    show(*export_lines(stored, planned.file.flags.storage))


def _fit(planned: "Sweep", verdict: Verdict) -> list[Exception]:
    """Run the sweep, and return the errors of its failed trials."""
    from raytrack import fit_or_resume
    from raytrack.tune.signals import exit_on_ctrl_c

    exit_on_ctrl_c()
    tuner = planned.tuner()
    if verdict.stored is None:
        show(f"Sweeping {planned.trials} trials in {_where(planned)}. The same command resumes the sweep.")
    else:
        finished = sum(trial.state.state == "finished" for trial in verdict.stored.trials)
        show(f"Resuming the sweep in {_where(planned)}, with {finished} of its trials done.")
    try:
        with planned.storage.key_shared(), showing(planned.folder), log_reworded():
            return list(fit_or_resume(tuner).errors)
    except ValueError as error:  # A program's last lines keep their breaks.
        raise click.ClickException(reworded(error_lines(error))) from error
    except SystemExit:
        _remark("The sweep was interrupted. The same command resumes it.")
        raise


def _last_start(stored: StoredSweep) -> float:
    return max((trial.state.started_at for trial in stored.trials), default=0.0)


def _where(planned: "Sweep") -> str:
    return planned.storage.scheme + planned.folder.path


def _remark(*remarks: str) -> None:
    for remark in remarks:
        click.echo(printable(remark), err=True)
