"""The report's charts, as SVG text."""

import html
import io
import math
import re
import warnings
from collections import Counter, defaultdict
from itertools import zip_longest
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raytrack._log import printable
from raytrack.cli.terminal import cell, time_unit
from raytrack.engine.costs import Attempt
from raytrack.results.advice import as_numbers, is_logarithmic
from raytrack.results.answer import TrainingEffect
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.phases import PhaseTime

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


def colour(place: int) -> str:
    return COLOURS[place] if place < len(COLOURS) else GREY


@matplotlib.rc_context(STYLE)
def curves(board: Leaderboard) -> str:
    """The leaders in colour, the first three with their intervals, over the rest in grey."""
    figure = Figure(figsize=(4.9, 3.4), layout="constrained")
    axes = figure.subplots()
    faint = _faint(len(board.trials))
    for place, entry in reversed(list(enumerate(board.trials))):
        if not entry.curve:
            continue
        leads = place < len(COLOURS)
        points = [*entry.curve[: -1 : math.ceil(len(entry.curve) / _most_points(place))], entry.curve[-1]]
        steps = [point.shown_step for point in points]
        style: dict[str, Any] = {"color": colour(place), "alpha": 1 if leads else faint}
        marker = "." if len(points) < (30 if leads else 2) else None
        axes.plot(
            steps,
            [point.score for point in points],
            lw=1.6 if leads else 0.7,
            marker=marker,
            gid=f"trial-{place}",
            **style,
        )
        if place < 3 and all(point.low is not None and point.high is not None for point in points):
            low, high = [p.low or 0 for p in points], [p.high or 0 for p in points]
            # matplotlib 3.6.0 on numpy 1.24.0 fails without ``where``.
            axes.fill_between(steps, low, high, where=[True] * len(steps), color=colour(place), alpha=0.1, lw=0)
        if entry.stopped_early:
            axes.plot(steps[-1], points[-1].score, "x", ms=7 if leads else 4, mew=1.2, **style)
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.set(xlabel="step", ylabel=_label(board.metric))
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def training(name: str, series: list[tuple[Any, Any]]) -> str:
    """Each trial's steps and values, averaged over neighbouring steps."""
    figure = Figure(figsize=(4.9, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, pair in reversed(list(enumerate(series))):
        leads, points = place < len(COLOURS), np.array(pair, float).T
        if len(points := points[np.isfinite(points).all(1)]):
            parts = np.array_split(points, min(len(points), _most_points(place) // 3))
            style: dict[str, Any] = {"lw": 1.6 if leads else 0.7, "alpha": 1 if leads else _faint(len(series))}
            axes.plot(*np.array([part.mean(0) for part in parts]).T, color=colour(place), gid=f"trial-{place}", **style)
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.set(xlabel="step", ylabel=_label(name))
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def by_k(progress: TrainingEffect) -> str:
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
def timeline(trials: list[list[Attempt]]) -> str | None:
    """``trials`` are in the leaderboard's order, and are drawn in the order in which they began."""
    timed = [(place, own) for place, attempts in enumerate(trials) if (own := [a for a in attempts if a.since])]
    if not timed:
        return None
    timed.sort(key=lambda pair: pair[1][0].since)
    began = timed[0][1][0].since
    length = max(attempts[-1].until for _, attempts in timed) - began
    unit, seconds = time_unit(length)
    height = min(5.0, 1.2 + 0.14 * len(timed))
    figure = Figure(figsize=(4.9, height), layout="constrained")
    axes = figure.subplots()
    bars, pauses, breaks = [], [], []
    for row, (place, attempts) in enumerate(timed, 1):
        for attempt, following in zip_longest(attempts, attempts[1:]):
            since, until = ((moment - began) / seconds for moment in (attempt.since, attempt.until))
            bars.append((row, since, until, colour(place)))
            if following and attempt.ended == "paused":
                pauses.append((row, until, (following.since - began) / seconds))
            if attempt.crashed or attempt.noticed:
                breaks.append((until, row))
    if pauses:
        rows, starts, ends = zip(*pauses, strict=True)
        axes.hlines(rows, starts, ends, color=GREY, lw=0.6, linestyles="dotted")
    rows, starts, ends, colours = zip(*bars, strict=True)
    axes.hlines(rows, starts, ends, colors=colours, lw=min(7.0, max(0.6, 45 * (height - 0.6) / len(timed))))
    axes.scatter([x for x, _ in breaks], [y for _, y in breaks], marker="x", color=RED, s=22, lw=1.2, zorder=3)
    axes.yaxis.set_major_locator(_whole_numbers())
    axes.set(xlabel=unit, ylabel="trials, as they began", ylim=(len(timed) + 1, 0))
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def against(name: str, scored: list[BoardEntry], standing: np.ndarray, board: Leaderboard) -> str:
    """Each trial's standing against one hyperparameter."""
    figure = Figure(figsize=(4.9, 2.4), layout="constrained")
    axes = figure.subplots()
    places = [place for place, entry in enumerate(scored) if name in entry.config][::-1]
    values = [scored[place].config[name] for place in places]
    numbers = as_numbers(values)
    # A few numbers that each come many times are drawn as categories.
    if (positions := numbers) and len(set(positions)) > min(6, len(positions) / 3):
        if is_logarithmic(positions):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
    else:
        kinds = list(dict.fromkeys(map(cell, sorted(values, key=None if numbers else cell))))
        codes = np.array([kinds.index(cell(value)) for value in values])
        # Spread sideways, as hundreds of dots on one line would be a solid column.
        positions = (codes + np.random.default_rng(0).uniform(-0.25, 0.25, len(codes))).tolist()
        for code in range(len(kinds)):
            mean = standing[places][codes == code].mean()
            axes.plot([code - 0.35, code + 0.35], [mean, mean], color="#1f2328", lw=2, zorder=3)
        every = math.ceil(len(kinds) / 12) or 1
        labels = [_label(kind, 16) for kind in kinds[::every]]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 36 else {}
        axes.set_xticks(range(0, len(kinds), every), labels, **slant)
        axes.set_xlim(-0.5, max(1, len(kinds)) - 0.5)
    ranks = {entry.trial_id: rank for rank, entry in enumerate(board.trials)}
    colours = [colour(ranks[scored[place].trial_id]) for place in places]
    axes.scatter(positions, standing[places], c=colours, s=22 if len(places) < 100 else 8)
    axes.set(xlabel=_label(name), ylabel="standing", ylim=(-0.05, 1.05))
    return _svg(figure)


@matplotlib.rc_context(STYLE)
def time_spent(phases: list[PhaseTime]) -> list[str]:
    """Time in each phase over all trials, from the quickest rank to the slowest. Then who the slowest was."""
    totals: dict[str, list[PhaseTime]] = defaultdict(list)
    for phase in phases:
        totals[phase.name].append(phase)
    names = sorted(totals, key=lambda name: sum(phase.seconds for phase in totals[name]))[-_MOST_PHASES:]
    sums = np.array([np.sum([(p.seconds, p.quickest, p.slowest) for p in totals[name]], 0) for name in names])
    unit, seconds = time_unit(sums.max())
    mean, least, most = sums.T / seconds
    several_ranks = bool((most != least).any())
    figures = [Figure(figsize=(4.9, 1 + 0.3 * len(names)), layout="constrained") for _ in range(1 + several_ranks)]
    axes, *by_rank = (figure.subplots() for figure in figures)
    spread = np.maximum(0, [mean - least, most - mean]) if several_ranks else None
    colours = [COLOURS[4 if name.startswith("wait/") else 0] for name in names]
    axes.barh(range(len(names)), mean, xerr=spread, color=colours, height=0.6)
    axes.set(xlabel=f"{unit} over all trials")
    for ranks_axes in by_rank:
        for row, name in enumerate(names):
            named = sum((Counter(phase.slowest_ranks) for phase in totals[name]), Counter())
            reports = sum(phase.reports for phase in totals[name])
            sizes = [200 * count / reports for count in named.values()]
            ranks_axes.scatter(list(named), [row] * len(named), s=sizes, color=colours[row])
        ranks_axes.xaxis.set_major_locator(_whole_numbers())
        ranks_axes.margins(x=0.3)
        ranks_axes.set(xlabel="slowest rank (area: share of reports)", ylim=axes.get_ylim())
    for one in (axes, *by_rank):
        one.set_yticks(range(len(names)), [_label(name, 24) for name in names])
    return list(map(_svg, figures))


def titled(svg: str, titles: list[str]) -> str:
    """Name each trial's curve, so that a browser shows the name even without the page's script."""
    return re.sub(
        r'<g id="trial-(\d+)">',
        lambda found: f'<g data-trial="{found[1]}"><title>{html.escape(titles[int(found[1])])}</title>',
        svg,
    )


def _whole_numbers() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def _faint(trials: int) -> float:
    return max(0.25, 1 - trials / 100)


def _most_points(place: int) -> int:
    return 200 if place < len(COLOURS) else 60


def _label(text: str, most: int = 40) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most - 1]}…"


def _svg(figure: Figure) -> str:
    buffer = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with its own fonts.
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return buffer.getvalue()[buffer.getvalue().index("<svg") :]
