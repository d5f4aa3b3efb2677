"""``raytrack sweep``."""

import math
import shlex
from typing import Any

import click
from click.core import ParameterSource

from raytrack._log import printable
from raytrack.cli.progress import conclude, error_lines, showing
from raytrack.cli.terminal import show, show_json
from raytrack.command import entries, sweep_file
from raytrack.command.entries import Entry
from raytrack.command.flags import Flags, written_in
from raytrack.results.stored_sweep import StoredSweep

_COUNT, _AMOUNT = click.IntRange(min=1), click.FloatRange(min=0)


@click.command(context_settings={"show_default": True})
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("--storage", default=Flags.storage, metavar="DIR", help="A folder or URI that all nodes share.")
@click.option("--name", help="A sweep of this name is resumed.  [default: the file's name key, else its own name]")
@click.option("--cpus", type=_AMOUNT, default=Flags.cpus, help="Of a trial.")
@click.option("--gpus", type=_AMOUNT, help="Of a trial, on one node.  [default: 1 if the cluster has any]")
@click.option("--concurrent", type=_COUNT, help="The most trials at once.  [default: as many as fit]")
@click.option("--keep", type=_COUNT, default=Flags.keep, help="The best checkpoints to keep of each trial.")
@click.option("--retries", type=click.IntRange(min=0), default=Flags.retries, help="Of a trial that fails.")
@click.option("--max-steps", type=_COUNT, help="End each trial at this step.")
@click.option("--first-rung", type=_COUNT, metavar="STEP", help="Stop the worse trials, comparing first at this step.")
@click.option("--budget", type=_AMOUNT, help="Plan the sweep to cost this many trainings of --max-steps.")
@click.option("--trainer", metavar="[trl|verl|transformers|lightning]", help="Report from the program's own trainer.")
@click.option("--k", type=_COUNT, help="With --trainer trl or verl: the k of pass@k.")
@click.option("--reward", help="With --trainer trl or verl: the reward that decides a pass.")
@click.option("--threshold", type=float, help="With --trainer trl or verl: the least reward that passes.")
@click.option("--notices", type=click.Choice(["aws", "gcp"]), help="Save when this cloud is about to take a machine.")
@click.option("--grace-seconds", type=_AMOUNT, default=Flags.grace_seconds, help="From a SIGTERM to the sweep's end.")
@click.option("--rehearse", is_flag=True, help="Only try the first config for a few steps, and say what is wrong.")
@click.option("--dry-run", is_flag=True, help="Only print each trial's command.")
@click.option("--json", "as_json", is_flag=True, help="With --dry-run, print JSON.")
@click.pass_context
def sweep(context: click.Context, file: str, as_json: bool, **given: Any) -> None:
    """Start or resume the sweep that a W&B sweep file describes.

    It joins the Ray at RAY_ADDRESS, or starts one. A flag can also stand in FILE, under the key raytrack.
    """
    top = entries.read(file)
    described = sweep_file.read(top, _flags(context, given, written_in(top)))
    flags = described.flags
    if as_json and not flags.dry_run:
        raise click.UsageError("--json is for --dry-run")
    if flags.rehearse and flags.dry_run:
        raise click.UsageError("give --rehearse or --dry-run, not both")
    import raytrack
    from raytrack.command.sweep import Sweep

    planned = Sweep(described)
    if flags.dry_run and described.method in ("bayes", "plan"):
        planned.remarks.append("Once there are scores to learn from, the configs will differ from these.")
    for remark in planned.remarks:
        click.echo(printable(remark), err=True)
    if flags.dry_run:
        return show_json(planned.commands()) if as_json else show(*map(shlex.join, planned.commands()))
    if flags.rehearse:
        context.exit(1 if raytrack.rehearse(planned.tuner()).problems else 0)
    planned.claim()
    tuner, folder = planned.tuner(), planned.folder
    scheme = "" if folder.is_local else f"{planned.storage.partition('://')[0]}://"
    show(f"Sweeping {planned.trials} trials in {scheme}{folder.path}. The same command resumes the sweep.")
    with showing(folder):
        results = _fit(tuner)
    conclude(StoredSweep(folder), scheme, results.errors, described.needs_winner)


def _flags(context: click.Context, given: dict[str, Any], written: dict[str, Entry]) -> Flags:
    options = {option.name: option for option in context.command.params}
    for spelt, entry in written.items():
        name = spelt.replace("-", "_")
        try:
            value = options[name].type.convert(entry.text(), None, context)
        except click.BadParameter as error:
            raise entry.error(f"cannot be used: {error.message}") from None
        if context.get_parameter_source(name) is ParameterSource.DEFAULT:
            given[name] = value
    if odd := [name for name, value in given.items() if isinstance(value, float) and not math.isfinite(value)]:
        raise click.UsageError(f"--{odd[0]} must be a finite number")
    if given["gpus"] and given["gpus"] > 1 and given["gpus"] % 1:
        raise click.UsageError("--gpus must be a whole number, or a part of one GPU")
    if not (given["cpus"] or given["gpus"]):
        raise click.UsageError("with --cpus 0, give --gpus")
    return Flags(**given)


def _fit(tuner: Any) -> Any:
    from raytrack import fit_or_resume

    try:
        return fit_or_resume(tuner)
    except ValueError as error:  # A program's last lines keep their breaks.
        raise click.ClickException(error_lines(error)) from error
