"""The report's charts, as SVG text."""

import io
import math
import warnings
from collections import Counter, defaultdict
from statistics import median
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raytrack._log import printable
from raytrack.cli.leaderboard import Entry, Leaderboard
from raytrack.cli.phases import Phase
from raytrack.cli.terminal import cell
from raytrack.metrics.lookup import as_score

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
GREY = "#a0a7b0"
MOST_PARAMETERS = 12
_MOST_POINTS, _MOST_PHASES = 200, 16
STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
}


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else GREY


@matplotlib.rc_context(STYLE)
def curves(board: Leaderboard) -> str:
    """The leaders in colour, the first three with their intervals, over the rest in grey."""
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    axes = figure.subplots()
    faint = max(0.25, 1 - len(board.trials) / 100)
    for place, entry in reversed(list(enumerate(board.trials))):
        if not entry.curve:
            continue
        points = [*entry.curve[: -1 : math.ceil(len(entry.curve) / _MOST_POINTS)], entry.curve[-1]]
        steps, leads = [point.shown_step for point in points], place < len(COLOURS)
        style: dict[str, Any] = {"color": colour(place), "alpha": 1 if leads else faint}
        label = _label(f"{place + 1}. {entry.trial_id}") if leads else None
        marker = "." if len(points) < (30 if leads else 2) else None
        axes.plot(
            steps, [point.score for point in points], lw=1.8 if leads else 0.8, marker=marker, label=label, **style
        )
        if place < 3 and all(point.low is not None and point.high is not None for point in points):
            low, high = [p.low or 0 for p in points], [p.high or 0 for p in points]
            # matplotlib 3.6.0 on numpy 1.24.0 fails without ``where``.
            axes.fill_between(steps, low, high, where=[True] * len(steps), color=colour(place), alpha=0.1, lw=0)
        if entry.stopped_early:
            axes.plot(steps[-1], points[-1].score, "x", ms=7 if leads else 5, mew=1.5, **style)
    axes.set(xlabel="step", ylabel=_label(board.metric))
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        axes.legend(handles[::-1], labels[::-1], frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def against(name: str, board: Leaderboard) -> str:
    """Each trial's best score against one hyperparameter."""
    figure = Figure(figsize=(4.9, 2.9), layout="constrained")
    axes = figure.subplots()
    entries: list[tuple[int, Entry]] = [(p, e) for p, e in enumerate(board.trials) if e.best and name in e.config][::-1]
    values = [entry.config[name] for _, entry in entries]
    numbers = [None if isinstance(value, bool) else as_score(value) for value in values]
    if numbers and all(number is not None and math.isfinite(number) for number in numbers):
        positions = [number or 0.0 for number in numbers]
        if min(positions) > 0 and max(positions) >= max(30 * min(positions), 4 * median(positions)):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
    else:
        kinds = sorted(set(map(cell, values)))
        positions = [kinds.index(cell(value)) for value in values]
        every = math.ceil(len(kinds) / 12) or 1
        labels = [_label(kind, 16) for kind in kinds[::every]]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 36 else {}
        axes.set_xticks(range(0, len(kinds), every), labels, **slant)
        axes.set_xlim(-0.5, len(kinds) - 0.5)
    axes.scatter(positions, [e.best.score for _, e in entries if e.best], c=[colour(p) for p, _ in entries], s=22)
    axes.set(xlabel=_label(name), ylabel="best score")
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def time_spent(phases: list[Phase]) -> str:
    """Seconds in each phase over all trials, from the quickest rank to the slowest, and who the slowest was."""
    totals: dict[str, list[Phase]] = defaultdict(list)
    for phase in phases:
        totals[phase.name].append(phase)
    names = sorted(totals, key=lambda name: sum(phase.seconds for phase in totals[name]))[-_MOST_PHASES:]
    mean, least, most = (
        [sum(getattr(p, part) for p in totals[n]) for n in names] for part in ("seconds", "quickest", "slowest")
    )
    several_ranks = most != least
    figure = Figure(figsize=(10, 1 + 0.3 * len(names)), layout="constrained")
    axes, *by_rank = figure.subplots(1, 1 + several_ranks, sharey=True, squeeze=False)[0]
    spread = [
        [max(0, m - x) for m, x in zip(mean, least, strict=True)],
        [max(0, x - m) for m, x in zip(mean, most, strict=True)],
    ]
    colours = [COLOURS[4 if name.startswith("wait/") else 0] for name in names]
    axes.barh(range(len(names)), mean, xerr=spread if several_ranks else None, color=colours, height=0.6)
    axes.set_yticks(range(len(names)), [_label(name) for name in names])
    axes.set(xlabel="seconds over all trials")
    for ranks_axes in by_rank:
        for row, name in enumerate(names):
            named = sum((Counter(phase.slowest_ranks) for phase in totals[name]), Counter())
            reports = sum(phase.reports for phase in totals[name])
            sizes = [200 * count / reports for count in named.values()]
            ranks_axes.scatter(list(named), [row] * len(named), s=sizes, color=colours[row])
        ranks_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        ranks_axes.margins(x=0.3)
        ranks_axes.set(xlabel="slowest rank (area: share of reports)")
    return _svg(figure)


def _label(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
