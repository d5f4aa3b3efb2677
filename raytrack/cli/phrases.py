"""Put numbers and results into words. The commands and the report's template share these, so that they agree."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from raytrack._log import printable
from raytrack.engine.rows import Row
from raytrack.results.curves import Point
from raytrack.results.failures import SharedError
from raytrack.results.leaderboard import BoardEntry, Leaderboard
from raytrack.results.seeds import RankedConfig, Seeds

_SIZE_UNITS = ("B", "kB", "MB", "GB", "TB")
_OVERDUE_SHARE = 0.1  # Of the time left. A longer silence leaves no trust in that estimate.


def cell(value: Any) -> str:
    """Write any value for a table. ``None`` is empty."""
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    return str(value)


def lines(text: str) -> str:
    """Make a text printable, and keep its line breaks."""
    return "\n".join(map(printable, text.expandtabs(4).split("\n")))


def point(value: Point | None) -> str:
    """Write a score, with its interval if it has one."""
    if value is None:
        return ""
    if value.low is None or value.high is None:
        return f"{value.score:.4g}"
    return f"{value.score:.3f} ({value.low:.2f}-{value.high:.2f})"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02d}m"
    return f"{minutes}m {rest:02d}s"


def time_unit(seconds: float) -> tuple[str, int]:
    """Choose the unit for times of up to ``seconds``. Return its name and its length."""
    if seconds > 7200:
        return "hours", 3600
    if seconds > 1200:
        return "minutes", 60
    return "seconds", 1


def size(byte_count: float) -> str:
    power = min(len(_SIZE_UNITS) - 1, int(math.log(max(byte_count, 1), 1000)))
    return f"{byte_count / 1000**power:.3g} {_SIZE_UNITS[power]}"


def _first_few(names: Sequence[str], most: int = 3) -> str:
    text = ", ".join(names[:most])
    if len(names) > most:
        text += f" and {len(names) - most} more"
    return text


def counted(count: int, singular: str, plural: str) -> str:
    if count == 1:
        return f"1 {singular}"
    return f"{count} {plural}"


def after_steps(steps: Iterable[float | None]) -> str:
    """Say how far attempts had got when they failed, as words to follow a verb. It is empty if that is not known."""
    known = sorted({step for step in steps if step is not None})
    if not known:
        return ""
    if known[-1] == 0:
        return " before the first step"
    if len(known) == 1:
        return f" after step {known[0]:.0f}"
    return f" after steps {known[0]:.0f} to {known[-1]:.0f}"


def who_failed(error: SharedError) -> str:
    """Say which trials had an error, where, and whether they failed for it or were retried."""
    retried = [trial_id for trial_id in error.trials if trial_id not in error.failed]
    how_often = ""
    if error.attempts > len(error.trials):
        how_often = f" {error.attempts} times"
        if len(error.trials) > 1:
            how_often += " in all"
    where = after_steps(error.steps)

    if error.stalled:
        text = f"{_subject(error.trials)} stalled{how_often}{where}"
        if not error.failed:
            return f"{text}, and {_was(retried)} retried"
        if not retried:
            return f"{text}, and failed"
        return f"{text}, and of those {_first_few(error.failed)} failed"
    if not error.failed:
        return f"{_subject(retried)} {_was(retried)} retried{how_often}{where}"
    if not retried:
        return f"{_subject(error.failed)} failed{how_often}{where}"
    return f"{_subject(error.failed)} failed{where}, and {_first_few(retried)} {_was(retried)} retried"


def error_line(error: SharedError) -> str:
    """Say all of an error in one line: who had it, at which step, its cause, and where its log is."""
    return f"{who_failed(error)}: {cause(error.error, error.log)}"


def cause(error: str, log: str | None = None) -> str:
    """Write an error and where its log is, to follow words that say whether it was a stall."""
    text = error.removeprefix("Stalled: ")
    if log:
        text += f" (log: {log})"
    return text


def _subject(trial_ids: Sequence[str]) -> str:
    if len(trial_ids) == 1:
        return f"Trial {trial_ids[0]}"
    return f"{len(trial_ids)} trials ({_first_few(trial_ids)})"


def _was(trial_ids: Sequence[str]) -> str:
    if len(trial_ids) == 1:
        return "was"
    return "were"


def how_to_resume(by_command: bool) -> str:
    if by_command:
        return "To resume it, run the same `raytrack sweep` command again."
    return 'To resume it, run its script again with raytrack.fit_or_resume(tuner), or with resume="AUTO" in tune.run.'


def no_timings(by_command: bool) -> str:
    if by_command:
        return "No timings were reported. Under --trainer, a sweep times the trainer's phases."
    return "No timings were reported. Pass a raytrack.Timer to session.report."


def not_ranked(board: Leaderboard) -> str:
    if board.finished:
        return "The trials are not ranked"
    return "The trials are not ranked yet"


def leader_note(board: Leaderboard) -> str | None:
    """Say why the leader does not have the best score that was seen, if it does not."""
    leader = board.leader
    better = board.better_unsaved
    if leader and leader.finalist:
        return f"Trial {leader.trial_id} leads as the winner on fresh rollouts, with {leader.finalist.score:.4g}."
    if better and better.peak:
        return (
            f"A better validation has no checkpoint: {better.peak.score:.4g} at step {better.peak.shown_step} of "
            f"trial {better.trial_id}."
        )
    return None


def best_cell(board: Leaderboard, entry: BoardEntry) -> str:
    """Show a trial's score, and mark it if it ranks below the others for want of a checkpoint."""
    if entry.best and entry.checkpoint is None and board.leader and board.leader.checkpoint:
        return f"{point(entry.best)}, no checkpoint"
    return point(entry.best)


def headline(board: Leaderboard, overdue_seconds: float = 0.0, idle_seconds: float = 0.0) -> str:
    """Count the trials in each state, and say how long the sweep has left, unless a silence belies that."""
    counts = {state: f"{count} {state}" for state, count in board.states.items()}
    early = sum(entry.stopped_early and entry.state == "finished" for entry in board.trials)
    if early:
        counts["finished"] += f" ({early} stopped early)"
    states = ", ".join(counts.values()) or "no trials yet"
    if board.interrupted:
        return f"{states}. The sweep was interrupted. {how_to_resume(board.by_command)}"
    if board.dead:
        return f"{states}. The sweep is dead: no driver is running it. {how_to_resume(board.by_command)}"
    all_ended = board.states.keys() <= {"finished", "failed", "replaced"}
    if board.finished or all_ended:
        return f"{states}."
    if idle_seconds:
        return (
            f"{states}. Time left: not known, as no trial has run for {duration(idle_seconds)}. The cluster may lack "
            "the nodes, GPUs or CPUs that one needs."
        )
    if overdue_seconds > _OVERDUE_SHARE * (board.seconds_left or 0):
        return f"{states}. Time left: not known, as a trial has been silent for {duration(overdue_seconds)}."
    if board.seconds_left is None:
        return f"{states}. Time left: not known yet."
    return f"{states}. Time left: {duration(board.seconds_left)}."


def tie_rule(board: Leaderboard) -> str:
    """Say how the ties were told, or how they would have been if there are none."""
    tied = [entry for entry in board.trials if entry.tied]
    by_outcomes = any(entry.paired for entry in tied or board.trials)
    rules = []
    if by_outcomes:
        rules.append("a paired test on the prompts does not tell its best validation from the leader's")
    if not by_outcomes or any(not entry.paired for entry in tied):
        rules.append("its 95% interval and the leader's do not tell them apart, or the scores are equal")
    return f"= marks a tie: {'; without outcomes, '.join(rules)}. That allows for picking the best of many."


def settings(config: Row, names: Iterable[str], between: str = " ") -> str:
    """Write those of ``names`` that a config has, as ``name=value``."""
    return between.join(f"{name}={cell(config[name]):.40}" for name in names if name in config)


def fork(row: BoardEntry | RankedConfig) -> str:
    """Write what follows the config of a fork. It is empty for any other."""
    if not row.fork_of:
        return ""
    return f" (fork of {row.fork_of})"


def interval(config: RankedConfig) -> str:
    if config.low is None:
        return ""
    return f"{config.low:.3g} to {config.high:.3g}"


def luck(board: Leaderboard, seeds: Seeds) -> str | None:
    """Say that the best checkpoint is not of the best config, if it is not."""
    place = seeds.place_of(seeds.lucky)
    if place is None:
        return None
    best = seeds.configs[0]
    lucky = seeds.configs[place]
    text = (
        f"The best checkpoint is not of the best config. Its trial, {seeds.lucky}, has the config that ranks "
        f"{place + 1}, with a mean of {cell(lucky.mean)}. {settings(best.config, board.varied, ', ')}{fork(best)} "
        f"has {cell(best.mean)}."
    )
    if _may_overlap(best, lucky):
        text += " It takes more seeds to tell the two apart."
    return text


def _may_overlap(first: RankedConfig, second: RankedConfig) -> bool:
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return True
    return first.low <= second.high and second.low <= first.high
