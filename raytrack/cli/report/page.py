"""Fill in the report's template. ``report``, ``sweep`` and ``demo`` store the page."""

import base64
import hashlib
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files

import pyarrow as pa
from jinja2 import Environment, PackageLoader, Template

from raytrack._log import printable
from raytrack.cli import phrases
from raytrack.cli.cost import ShownBill
from raytrack.cli.exporting_advice import export_command
from raytrack.cli.report import charts
from raytrack.cli.report.charts import Series, TrainingCurves
from raytrack.cli.report.trial_table import in_full, named, trial_table
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.policy import importance
from raytrack.results.advice import Advice, advise
from raytrack.results.answer import Answer, answer, finalist_ties, reported_k
from raytrack.results.costs import bill
from raytrack.results.failures import has_recovered
from raytrack.results.leaderboard import Leaderboard, leaderboard
from raytrack.results.phases import phases
from raytrack.results.seeds import by_config
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.versions import version_lines
from raytrack.steering.adding import origin
from raytrack.store.table import is_number

# What shows a trial's training, in order of preference. After these, anything under ``train``.
_TRAINING = ["train/pass@1", "train/accuracy", "train/reward", "reward", "train/loss", "train_loss", "loss"]


@dataclass
class _Charts:
    """The page's charts as SVG. One that has nothing to show is left out."""

    curves: str | None = None
    training: str | None = None
    by_k: str | None = None
    scatters: list[str] = field(default_factory=list)
    timeline: str | None = None
    time_spent: list[str] = field(default_factory=list)


def render(
    sweep: StoredSweep,
    metric: str | None = None,
    mode: str | None = None,
    price: float | None = None,
    seed: str | None = None,
) -> bytes:
    """Make the page, with its charts and its script inside."""
    board = leaderboard(sweep, metric, mode)
    result = answer(sweep, board)
    seeds = by_config(sweep, board, seed)
    advice = advise(board, seeds.keys)
    parameters = list(dict.fromkeys([*advice.parameters, *board.varied]))
    origins = _origins(sweep)
    configs = [trial.state.config for trial in sweep.trials]
    table = trial_table(board, parameters, origins, configs, len(charts.COLOURS))
    script = (files("raytrack.cli.report") / "report.js").read_text()

    page = _template(parameters).render(
        title=sweep.folder.name,
        board=board,
        versions=version_lines(sweep),
        answer=result,
        seeds=seeds,
        advice=advice,
        k=reported_k(sweep, board),
        has_rungs=_has_rungs(sweep),
        phrases=phrases,
        colour=charts.colour,
        table=table,
        origins=origins,
        export_command=export_command(sweep, metric=metric, mode=mode),
        recovered={trial.state.trial_id for trial in sweep.trials if has_recovered(trial.state)},
        finalists=sweep.newest_finalists,
        finalist_ties=finalist_ties(sweep),
        configs={entry.trial_id: entry.config for entry in board.trials},
        shown_steps=_shown_steps(board),
        fewest=importance.FEWEST_TRIALS,
        bill=ShownBill(bill(sweep, price)),
        charts=_draw(sweep, board, result, advice, [row.title for row in table.rows]),
        script=script,
        # The page's policy lets only this script run, whatever a user's text holds.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="backslashreplace")


def _template(parameters: list[str]) -> Template:
    loader = PackageLoader("raytrack.cli.report", "")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["cell"] = lambda value: printable(phrases.cell(value))
    environment.filters["named"] = partial(named, parameters=parameters)
    environment.filters["in_full"] = in_full
    environment.filters["counted"] = _counted
    environment.filters["percent"] = "{:.0%}".format
    return environment.get_template("report.html.jinja")


def _draw(sweep: StoredSweep, board: Leaderboard, result: Answer | None, advice: Advice, titles: list[str]) -> _Charts:
    drawn = _Charts()
    if any(entry.curve for entry in board.trials):
        drawn.curves = charts.titled(charts.curves(board), titles)
    training = _training(sweep, board)
    if training:
        drawn.training = charts.titled(charts.training(training), titles)
    if result and result.progress:
        drawn.by_k = charts.by_k(result.progress)
    if advice.scored:
        for name in advice.parameters[: charts.MOST_PARAMETERS]:
            drawn.scatters.append(charts.against(name, advice.scored, advice.standing, board))
    attempts = {trial.state.trial_id: trial.attempts for trial in sweep.trials}
    drawn.timeline = charts.timeline([attempts[entry.trial_id] for entry in board.trials])
    times = [phase for trial in sweep.trials for phase in phases(trial)]
    if times:
        drawn.time_spent = charts.time_spent(times)
    return drawn


def _counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def _has_rungs(sweep: StoredSweep) -> bool:
    return any(decision.cause == "rung" for trial in sweep.trials for decision in trial.state.decisions)


def _origins(sweep: StoredSweep) -> dict[str, str]:
    """Say where each added trial came from, by its id."""
    return {trial.state.trial_id: origin(sweep, trial.state.added) for trial in sweep.trials if trial.state.added}


def _shown_steps(board: Leaderboard) -> dict[tuple[str, int], int]:
    """Map a trial's id and Ray's step to the step that its user knows."""
    steps = {}
    for entry in board.trials:
        for point in entry.curve:
            steps[entry.trial_id, point.step] = point.shown_step
    return steps


def _training(sweep: StoredSweep, board: Leaderboard) -> TrainingCurves | None:
    """Choose the metric that best shows the training, and read it. ``None`` if no trial reported any."""
    tables = {trial.state.trial_id: trial.history(["train", GLOBAL_STEP, *_TRAINING]) for trial in sweep.trials}
    numeric = []
    for table in tables.values():
        numeric += [column.name for column in table.schema if is_number(column.type) and column.name != board.metric]
    others = [name for name in numeric if name.startswith("train/")]
    for name in (*_TRAINING, *others):
        if name in numeric:
            return TrainingCurves(name, [_series(tables[entry.trial_id], name) for entry in board.trials])
    return None


def _series(table: pa.Table, name: str) -> Series:
    if not _has_numbers(table, name):
        return Series([], [])
    table = table.filter(table[name].is_valid())
    steps = table["training_iteration"]
    if _has_numbers(table, GLOBAL_STEP) and not table[GLOBAL_STEP].null_count:
        steps = table[GLOBAL_STEP]
    return Series(steps.to_pylist(), table[name].to_pylist())


def _has_numbers(table: pa.Table, column: str) -> bool:
    return column in table.column_names and is_number(table[column].type)
