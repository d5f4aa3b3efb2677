"""Draw the report's charts as SVG text, for ``page.py``. A trial's ``place`` is its index on the leaderboard."""

import html
import io
import math
import re
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raytrack._log import printable
from raytrack.cli.phrases import cell, time_unit
from raytrack.engine.costs import TimedAttempt
from raytrack.results.advice import as_numbers, is_logarithmic
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.phases import PhaseTime
from raytrack.results.training_effect import TrainingEffect

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
GREY = "#a0a7b0"
MOST_PARAMETERS = 12
RED = "#cf222e"
_MOST_PHASES = 16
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


@dataclass
class Series:
    steps: list[float]
    values: list[float]


@dataclass
class TrainingCurves:
    metric: str
    trials: list[Series]  # In the leaderboard's order.


@dataclass
class _Pen:
    """How a trial's line is drawn: the leaders boldly, and the rest faintly and with fewer points."""

    colour: str
    alpha: float
    width: float
    most_points: int
    dotted_below: int  # A line of fewer points than this shows each as a dot.
    cross_size: int


@dataclass
class _Bar:
    """A stretch of time in one row of the timeline."""

    row: int
    start: float
    end: float
    colour: str


def colour(place: int) -> str:
    if place < len(COLOURS):
        return COLOURS[place]
    return GREY


def _pen(place: int, trials: int) -> _Pen:
    if place < len(COLOURS):
        return _Pen(colour(place), alpha=1, width=1.6, most_points=200, dotted_below=30, cross_size=7)
    alpha = max(0.25, 1 - trials / 100)
    return _Pen(colour(place), alpha=alpha, width=0.7, most_points=60, dotted_below=2, cross_size=4)


@matplotlib.rc_context(STYLE)
def curves(board: Leaderboard) -> str:
    """Draw the validations: the leaders in colour, the first three with their intervals, over the rest in grey."""
    figure = Figure(figsize=(4.9, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, entry in reversed(list(enumerate(board.trials))):
        if entry.curve:
            _draw_curve(axes, entry, place, _pen(place, len(board.trials)))
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.set(xlabel="step", ylabel=_label(board.metric))
    return _svg(figure)


def _draw_curve(axes: Axes, entry: BoardEntry, place: int, pen: _Pen) -> None:
    stride = math.ceil(len(entry.curve) / pen.most_points)
    points = [*entry.curve[:-1:stride], entry.curve[-1]]
    steps = [point.shown_step for point in points]
    scores = [point.score for point in points]
    marker = None
    if len(points) < pen.dotted_below:
        marker = "."
    axes.plot(steps, scores, lw=pen.width, marker=marker, gid=f"trial-{place}", color=pen.colour, alpha=pen.alpha)
    if place < 3 and all(point.low is not None and point.high is not None for point in points):
        low = [point.low or 0 for point in points]
        high = [point.high or 0 for point in points]
        # matplotlib 3.6.0 on numpy 1.24.0 fails without ``where``.
        band = axes.fill_between(steps, low, high, where=[True] * len(steps), color=pen.colour, alpha=0.1, lw=0)
        band.set_gid(f"marks-{place}")
    if entry.stopped_early:
        (cross,) = axes.plot(steps[-1], scores[-1], "x", ms=pen.cross_size, mew=1.2, color=pen.colour, alpha=pen.alpha)
        cross.set_gid(f"marks-{place}")


@matplotlib.rc_context(STYLE)
def training(reported: TrainingCurves) -> str:
    """Draw each trial's training metric, averaged over neighbouring steps."""
    figure = Figure(figsize=(4.9, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, series in reversed(list(enumerate(reported.trials))):
        points = np.array([series.steps, series.values], float).T
        points = points[np.isfinite(points).all(1)]
        if not len(points):
            continue
        pen = _pen(place, len(reported.trials))
        parts = np.array_split(points, min(len(points), pen.most_points // 3))
        steps, values = np.array([part.mean(0) for part in parts]).T
        marker = None
        if len(steps) == 1:
            marker = "."
        axes.plot(steps, values, marker=marker, color=pen.colour, gid=f"trial-{place}", lw=pen.width, alpha=pen.alpha)
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.set(xlabel="step", ylabel=_label(reported.metric))
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def by_k(progress: TrainingEffect) -> str:
    """Draw pass@k against k, for the winner and for its trial's first validation."""
    figure = Figure(figsize=(4.9, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.plot(progress.ks, progress.after, marker=".", color=COLOURS[0], label="winner")
    axes.plot(progress.ks, progress.before, marker=".", color=GREY, label="first validation")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="k, the tries at each prompt", ylabel="pass@k", ylim=(0, 1.02))
    axes.legend(frameon=False)
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def timeline(trials: list[list[TimedAttempt]]) -> str | None:
    """Draw each trial's attempts, in the order in which the trials began. ``trials`` are in the leaderboard's order."""
    timed = {}
    for place, attempts in enumerate(trials):
        with_times = [attempt for attempt in attempts if attempt.since]
        if with_times:
            timed[place] = with_times
    if not timed:
        return None
    places = sorted(timed, key=lambda place: timed[place][0].since)
    began = timed[places[0]][0].since
    ended = max(attempts[-1].until for attempts in timed.values())
    unit, seconds = time_unit(ended - began)

    bars = []
    pauses = []
    broken = []
    for row, place in enumerate(places, 1):
        attempts = timed[place]
        for attempt, following in zip_longest(attempts, attempts[1:]):
            bar = _Bar(row, (attempt.since - began) / seconds, (attempt.until - began) / seconds, colour(place))
            bars.append(bar)
            if following and attempt.ended == "paused":
                pauses.append(_Bar(row, bar.end, (following.since - began) / seconds, GREY))
            if attempt.crashed or attempt.noticed:
                broken.append(bar)

    height = min(5.0, 1.2 + 0.14 * len(timed))
    figure = Figure(figsize=(4.9, height), layout="constrained")
    axes = figure.subplots()
    if pauses:
        _draw_bars(axes, pauses, lw=0.6, linestyles="dotted")
    _draw_bars(axes, bars, lw=min(7.0, max(0.6, 45 * (height - 0.6) / len(timed))))
    break_times = [bar.end for bar in broken]
    break_rows = [bar.row for bar in broken]
    axes.scatter(break_times, break_rows, marker="x", color=RED, s=22, lw=1.2, zorder=3)
    axes.yaxis.set_major_locator(_whole_numbers())
    axes.set(xlabel=unit, ylabel="trials, as they began", ylim=(len(timed) + 1, 0))
    return _svg(figure)


def _draw_bars(axes: Axes, bars: list[_Bar], **style: Any) -> None:
    rows = [bar.row for bar in bars]
    starts = [bar.start for bar in bars]
    ends = [bar.end for bar in bars]
    axes.hlines(rows, starts, ends, colors=[bar.colour for bar in bars], **style)


@matplotlib.rc_context(STYLE)
def against(name: str, scored: list[BoardEntry], standing: np.ndarray, board: Leaderboard) -> str:
    """Draw each trial's standing against one hyperparameter."""
    figure = Figure(figsize=(4.9, 2.4), layout="constrained")
    axes = figure.subplots()
    indexes = [index for index, entry in enumerate(scored) if name in entry.config]
    indexes.reverse()  # The leaders are drawn last, on top.
    values = [scored[index].config[name] for index in indexes]
    numbers = as_numbers(values)
    if numbers and _is_continuous(numbers):
        positions = numbers
        if is_logarithmic(numbers):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
    else:
        positions = _draw_categories(axes, values, standing[indexes], by_number=bool(numbers))

    places = {entry.trial_id: place for place, entry in enumerate(board.trials)}
    colours = [colour(places[scored[index].trial_id]) for index in indexes]
    dot_size = 22
    if len(indexes) >= 100:
        dot_size = 8
    axes.scatter(positions, standing[indexes], c=colours, s=dot_size)
    axes.set(xlabel=_label(name), ylabel="standing", ylim=(-0.05, 1.05))
    return _svg(figure)


def _is_continuous(numbers: list[float]) -> bool:
    """Tell whether numbers need a scale. A few that each come many times are drawn as categories."""
    return len(set(numbers)) > min(6, len(numbers) / 3)


def _draw_categories(axes: Axes, values: list[Any], standing: np.ndarray, by_number: bool) -> list[float]:
    """Label each category and draw its mean standing. Return where each trial's dot goes."""
    in_order = sorted(values, key=cell)
    if by_number:
        in_order = sorted(values)
    categories = list(dict.fromkeys(map(cell, in_order)))
    codes = np.array([categories.index(cell(value)) for value in values])
    for code in range(len(categories)):
        mean = standing[codes == code].mean()
        axes.plot([code - 0.35, code + 0.35], [mean, mean], color="#1f2328", lw=2, zorder=3)

    stride = math.ceil(len(categories) / 12) or 1
    labels = [_label(category, 16) for category in categories[::stride]]
    slant: dict[str, Any] = {}
    if len("".join(labels)) > 36:
        slant = {"rotation": 30, "ha": "right"}
    axes.set_xticks(range(0, len(categories), stride), labels, **slant)
    axes.set_xlim(-0.5, max(1, len(categories)) - 0.5)
    # Spread sideways, as hundreds of dots on one line would be a solid column.
    return (codes + np.random.default_rng(0).uniform(-0.25, 0.25, len(codes))).tolist()


@matplotlib.rc_context(STYLE)
def time_spent(phases: list[PhaseTime]) -> list[str]:
    """Draw the time in each phase over all trials. With several ranks, a second chart shows which was slowest."""
    by_name: dict[str, list[PhaseTime]] = defaultdict(list)
    for phase in phases:
        by_name[phase.name].append(phase)
    shortest_first = sorted(by_name, key=lambda name: sum(phase.seconds for phase in by_name[name]))
    names = shortest_first[-_MOST_PHASES:]
    sums = np.array([_summed(by_name[name]) for name in names])
    unit, seconds = time_unit(sums.max())
    mean, least, most = sums.T / seconds
    several_ranks = bool((most != least).any())

    figure, axes = _phase_figure(len(names))
    spread = None
    if several_ranks:
        spread = np.maximum(0, [mean - least, most - mean])
    axes.barh(range(len(names)), mean, xerr=spread, color=[_phase_colour(name) for name in names], height=0.6)
    axes.set(xlabel=f"{unit} over all trials")
    figures = [figure]
    if several_ranks:
        figures.append(_slowest_ranks(names, by_name, axes.get_ylim()))
    for figure in figures:
        figure.axes[0].set_yticks(range(len(names)), [_label(name, 24) for name in names])
    return [_svg(figure) for figure in figures]


def _summed(phases: list[PhaseTime]) -> np.ndarray:
    return np.sum([(phase.seconds, phase.quickest, phase.slowest) for phase in phases], 0)


def _slowest_ranks(names: list[str], by_name: dict[str, list[PhaseTime]], ylim: tuple[float, float]) -> Figure:
    figure, axes = _phase_figure(len(names))
    for row, name in enumerate(names):
        times_slowest: Counter[int] = Counter()
        for phase in by_name[name]:
            times_slowest.update(phase.slowest_ranks)
        reports = sum(phase.reports for phase in by_name[name])
        sizes = [200 * count / reports for count in times_slowest.values()]
        axes.scatter(list(times_slowest), [row] * len(times_slowest), s=sizes, color=_phase_colour(name))
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.margins(x=0.3)
    axes.set(xlabel="slowest rank (area: share of reports)", ylim=ylim)
    return figure


def _phase_figure(rows: int) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(4.9, 1 + 0.3 * rows), layout="constrained")
    return figure, figure.subplots()


def _phase_colour(name: str) -> str:
    if name.startswith("wait/"):
        return COLOURS[4]  # Amber.
    return COLOURS[0]


def titled(svg: str, titles: list[str]) -> str:
    """Name each trial's curve, so that a browser shows the name even without the page's script.

    Its band and its cross get its place too, so that the filter can hide them with it.
    """

    def with_title(match: re.Match[str]) -> str:
        place = int(match[1])
        return f'<g data-trial="{place}"><title>{html.escape(titles[place])}</title>'

    svg = re.sub(r'<g id="marks-(\d+)">', r'<g data-marks="\1">', svg)
    return re.sub(r'<g id="trial-(\d+)">', with_title, svg)


def _whole_numbers() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _label(text: str, most: int = 40) -> str:
    text = printable(text)
    if len(text) <= most:
        return text
    return f"{text[: most - 1]}…"


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
