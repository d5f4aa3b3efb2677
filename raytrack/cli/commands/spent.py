"""``raytrack timing`` and ``cost``: where a sweep's time and money went."""

from dataclasses import asdict

import click
from rich.table import Table

from raytrack.cli import phrases, terminal
from raytrack.cli.commands.options import experiment_argument, json_option, price_option
from raytrack.cli.cost import ShownBill
from raytrack.cli.terminal import show, show_json
from raytrack.results import pairs
from raytrack.results.costs import bill
from raytrack.results.experiment import open_sweep
from raytrack.results.phases import PhaseTime, phases


@click.command()
@experiment_argument
@click.option("--trial", help="Only this trial.")
@json_option
def timing(path: str, trial: str | None, as_json: bool) -> None:
    """Show each trial's phases, waits and slow rank."""
    sweep = open_sweep(path)
    trials = sweep.trials
    if trial:
        trials = [pairs.find_trial(sweep, trial)]
    times = [phase for stored in trials for phase in phases(stored)]
    if as_json:
        show_json([asdict(phase) | {"slow_rank": phase.slow_rank} for phase in times])
    elif times:
        show(_timing_table(times))
    else:
        show(phrases.no_timings(sweep.by_command))


def _timing_table(times: list[PhaseTime]) -> Table:
    rows = []
    for phase in times:
        share: float | str | None = phase.share
        if phase.share:
            share = f"{phase.share:.0%}"
        rows.append([phase.trial_id, phase.name, phase.seconds, share, phase.quickest, phase.slowest, phase.slow_rank])
    return terminal.table(["trial", "phase", "seconds", "share", "least of a rank", "most", "slow rank"], rows)


@click.command()
@experiment_argument
@price_option
@json_option
def cost(path: str, price: float | None, as_json: bool) -> None:
    """Show the GPU hours that each trial held, and what they went to."""
    sweep_bill = bill(open_sweep(path), price)
    if as_json:
        show_json(sweep_bill)
    else:
        show(*ShownBill(sweep_bill).for_terminal())
