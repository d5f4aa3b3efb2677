"""The HTML report."""

import base64
import hashlib
from importlib.resources import files
from typing import Any

import pyarrow as pa
from jinja2 import Environment, PackageLoader

from raytrack._log import printable
from raytrack.cli import terminal
from raytrack.cli.cost import ShownBill
from raytrack.cli.report import charts
from raytrack.engine.rows import GLOBAL_STEP, Row
from raytrack.metrics.shape import flatten
from raytrack.policy import importance
from raytrack.results.advice import advise
from raytrack.results.answer import answer, finalist_ties, reported_k
from raytrack.results.costs import bill
from raytrack.results.leaderboard import Leaderboard, leaderboard
from raytrack.results.phases import phases
from raytrack.results.seeds import by_config
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.versions import version_lines
from raytrack.steering.adding import origin
from raytrack.store.table import is_number

# What shows a trial's training, in order of preference. After these, anything under ``train``.
_TRAINING = ["train/pass@1", "train/accuracy", "train/reward", "reward", "train/loss", "train_loss", "loss"]
_MOST_NAMED = 6


def render(
    sweep: StoredSweep,
    metric: str | None = None,
    mode: str | None = None,
    price: float | None = None,
    seed: str | None = None,
) -> bytes:
    board = leaderboard(sweep, metric, mode)
    found, seeds = answer(sweep, board), by_config(sweep, board, seed)
    advice = advise(board, seeds.keys)
    parameters = list(dict.fromkeys([*advice.parameters, *board.varied]))
    timed = [phase for trial in sweep.trials for phase in phases(trial)]
    shown_bill = ShownBill(bill(sweep, price))
    attempts = {trial.state.trial_id: trial.attempts for trial in sweep.trials}
    training = _training(sweep, board)
    script = (files("raytrack.cli.report") / "report.js").read_text()

    def named(config: Row) -> str:
        names = [name for name in parameters if name in config]
        return printable(terminal.settings(config, names[:_MOST_NAMED], ", ") + ", …" * (len(names) > _MOST_NAMED))

    titles = [printable(f"{one.trial_id}: {named(one.config)}".removesuffix(": ")) for one in board.trials]
    scored = [entry for entry in board.trials if entry.curve]
    drawn = advice.parameters[: charts.MOST_PARAMETERS] if advice.scored else []
    environment = Environment(loader=PackageLoader("raytrack.cli.report", ""), autoescape=True, trim_blocks=True)
    environment.filters |= {"cell": lambda value: printable(terminal.cell(value)), "named": named, "flat": flatten}
    page = environment.get_template("report.html.jinja").render(
        title=sweep.folder.name,
        board=board,
        versions=version_lines(sweep),
        answer=found,
        seeds=seeds,
        advice=advice,
        k=reported_k(sweep, board),
        has_rungs=any(one.cause == "rung" for trial in sweep.trials for one in trial.state.decisions),
        terminal=terminal,
        colour=charts.colour,
        leaders=scored[: len(charts.COLOURS)],
        parameters=parameters,
        titles=titles,
        origins={one.state.trial_id: origin(sweep, one.state.added) for one in sweep.trials if one.state.added},
        finalists=sweep.finalists[-1] if sweep.finalists else [],
        finalist_ties=finalist_ties(sweep),
        entries={entry.trial_id: entry for entry in board.trials},
        shown_steps={(one.trial_id, point.step): point.shown_step for one in board.trials for point in one.curve},
        curves=scored and charts.titled(charts.curves(board), titles),
        training=training and charts.titled(charts.training(*training), titles),
        by_k=found and found.progress and charts.by_k(found.progress),
        fewest=importance.FEWEST_TRIALS,
        scatters=[charts.against(name, advice.scored, advice.standing, board) for name in drawn],
        bill=shown_bill,
        timeline=charts.timeline([attempts[entry.trial_id] for entry in board.trials]),
        time_spent=charts.time_spent(timed) if timed else [],
        script=script,
        # The page's policy lets only this script run, whatever a user's text holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="backslashreplace")


def _training(sweep: StoredSweep, board: Leaderboard) -> tuple[str, list[Any]] | None:
    """The name of a training metric, and each trial's steps and values in the leaderboard's order."""
    tables = {one.state.trial_id: one.history(["train", GLOBAL_STEP, *_TRAINING]) for one in sweep.trials}
    fields = (field for table in tables.values() for field in table.schema)
    numbers = dict.fromkeys(field.name for field in fields if is_number(field.type) and field.name != board.metric)
    others = [name for name in numbers if name.startswith("train/")]
    if (name := next((name for name in (*_TRAINING, *others) if name in numbers), None)) is None:
        return None
    return name, [_series(tables[entry.trial_id], name) for entry in board.trials]


def _series(table: pa.Table, name: str) -> tuple[Any, Any]:
    if name not in table.column_names or not is_number(table[name].type):
        return [], []
    table = table.filter(table[name].is_valid())
    by_loop = GLOBAL_STEP in table.column_names and is_number(table[GLOBAL_STEP].type)
    steps = table[GLOBAL_STEP if by_loop and not table[GLOBAL_STEP].null_count else "training_iteration"]
    return steps.to_pylist(), table[name].to_pylist()
