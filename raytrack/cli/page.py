"""The HTML report."""

from typing import Any

import pyarrow as pa
from jinja2 import Environment, PackageLoader

from raytrack._log import printable
from raytrack.cli import charts, cost, terminal
from raytrack.engine.costs import attempts_in
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.metrics.checks import sign_of
from raytrack.metrics.shape import flatten
from raytrack.policy import importance
from raytrack.results.answer import answer, finalist_ties
from raytrack.results.leaderboard import Entry, Leaderboard, leaderboard
from raytrack.results.phases import phases
from raytrack.results.stored_sweep import StoredSweep
from raytrack.store.table import is_number

# What shows a trial's training, in order of preference. After these, anything under ``train``.
_TRAINING = ["train/pass@1", "train/accuracy", "train/reward", "reward", "train/loss", "train_loss", "loss"]
_MOST_NAMED = 6


def render(sweep: StoredSweep, metric: str | None = None, mode: str | None = None, price: float | None = None) -> bytes:
    board = leaderboard(sweep, metric, mode)
    found, scored = answer(sweep, board), [entry for entry in board.trials if entry.curve]
    parameters = list(dict.fromkeys(name for entry in board.trials for name in entry.config))
    sign = sign_of(board.mode)
    standing = importance.standings([sorted((p.shown_step, sign * p.score) for p in one.curve) for one in scored])
    effects = importance.effects({name: [one.config.get(name) for one in scored] for name in parameters}, standing)
    parameters = list(dict.fromkeys([*(effect.name for effect in effects if effect.mattered), *parameters]))
    timed = [phase for trial in sweep.trials for phase in phases(trial)]
    attempts = sweep.folder.each(lambda trial: attempts_in(trial.all_events()), sweep.trials)
    by_trial = dict(zip((trial.state.trial_id for trial in sweep.trials), attempts, strict=True))
    training = _training(sweep, board)

    def named(entry: Entry) -> str:
        shown = [f"{name}={terminal.cell(entry.config[name]):.40}" for name in parameters if name in entry.config]
        return ", ".join(shown[:_MOST_NAMED]) + ", …" * (len(shown) > _MOST_NAMED) or entry.trial_id

    environment = Environment(loader=PackageLoader("raytrack.cli", ""), autoescape=True, trim_blocks=True)
    environment.filters |= {"cell": lambda value: printable(terminal.cell(value)), "point": terminal.point}
    environment.filters |= {"named": lambda entry: printable(named(entry)), "flat": flatten}
    page = environment.get_template("report.html.jinja").render(
        title=sweep.folder.name,
        board=board,
        answer=found,
        headline=terminal.headline(board),
        tie_rule=terminal.tie_rule(board),
        colour=charts.colour,
        leaders=scored[: len(charts.COLOURS)],
        parameters=parameters,
        finalists=sweep.finalists[-1] if sweep.finalists else [],
        finalist_ties=finalist_ties(sweep),
        entries={entry.trial_id: entry for entry in board.trials},
        shown_steps={(one.trial_id, point.step): point.shown_step for one in board.trials for point in one.curve},
        curves=charts.curves(board),
        training=training and charts.training(*training),
        by_k=found and found.progress and charts.by_k(found.progress),
        effects=effects,
        scored=len(scored),
        fewest=importance.FEWEST_TRIALS,
        scatters=[charts.against(name, scored, standing) for name in parameters[: charts.MOST_PARAMETERS] if scored],
        bill=cost.bill(sweep, price),
        timeline=charts.timeline([by_trial[entry.trial_id] for entry in board.trials]),
        time_spent=charts.time_spent(timed) if timed else None,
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
