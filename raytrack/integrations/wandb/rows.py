"""What W&B is shown of a trial: its rows, its config and its summary."""

import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raytrack.engine.events import Committed, Event, Reported, SaveBegan, Scored, Started
from raytrack.engine.rows import GLOBAL_STEP, Row, step_of
from raytrack.metrics.shape import flatten
from raytrack.policy.objective import Objective

STEP = "training_iteration"
_NEVER = ("done", "should_checkpoint", "date", "checkpoint_dir_name", "config/callbacks")
_TO_CONFIG = ("trial_id", "experiment_tag", "node_ip", "hostname", "pid")
_LONGEST_NAME = 128


@dataclass(frozen=True)
class Shown:
    """``left_out`` are names of metrics, of their groups, and of config keys as ``config/<key>``."""

    left_out: frozenset[str]
    config: Row

    @classmethod
    def of(cls, excludes: Iterable[str] = (), log_config: bool = False) -> "Shown":
        own = {name for one in excludes for name in (one, f"config/{one}")}
        return cls(frozenset({*own, *_NEVER, *_TO_CONFIG, *([] if log_config else ["config"])}), {})

    def columns(self, result: Row) -> Row:
        groups = tuple(f"{name}/" for name in self.left_out)
        flat = flatten({key: value for key, value in result.items() if key not in self.left_out})
        row = {k: v for k, v in flat.items() if v is not None and k not in self.left_out and not k.startswith(groups)}
        return row | {STEP: step_of(result)}

    def config_of(self, own: Row, result: Row) -> Row:
        return self._kept({**self.config, **own, **{name: result[name] for name in _TO_CONFIG if name in result}})

    def _kept(self, config: Row, prefix: str = "config/") -> Row:
        return {
            str(key): self._kept(value, f"{prefix}{key}/") if isinstance(value, dict) else value
            for key, value in config.items()
            if f"{prefix}{key}" not in self.left_out
        }


def makes_row(event: Event) -> bool:
    return isinstance(event, Reported) or (isinstance(event, Scored) and bool(event.metrics))


def late_row(scored: Scored, metrics: Row) -> Row:
    """``metrics`` are those of the step that was scored."""
    return {**scored.metrics, STEP: step_of(metrics), GLOBAL_STEP: metrics.get(GLOBAL_STEP)}


def results_in(events: Iterable[Event]) -> Iterator[Row]:
    """Every report and late score, redone ones too. A row's place among them is its ``_step`` in W&B."""
    config: Row = {}
    last: Row = {}
    saved: dict[str, Row] = {}
    for event in events:
        match event:
            case Started():
                config = event.config
            case Reported():
                last = event.metrics
                yield {**last, "config": config}
            case SaveBegan() | Committed():
                saved[event.name] = getattr(event, "metrics", last)
            case Scored() if event.metrics:
                yield late_row(event, saved.get(event.name, last))


def summary(objective: Objective, best: Row | None, kept: Iterable[tuple[str, Row]], stop_reason: str) -> Row:
    """Describe a trial's best: its best checkpoint, or its ``best`` row if no checkpoint has a score.

    ``kept`` has the path and metrics of each checkpoint. ``results/winner.py`` ranks a trial by the same rule.
    """
    found: Row = {"stop_reason": stop_reason}
    # Folders are numbered as they are saved. Steps are not, as a resume can go back.
    newest_first = sorted(kept, key=lambda pair: pair[0], reverse=True)
    if newest_first:
        path, metrics = max(newest_first, key=lambda pair: objective.rank(pair[1]))
        is_scored = objective.score(metrics) is not None
        if is_scored or best is None:
            found |= {"best/checkpoint": path, "best/checkpoint_step": step_of(metrics)}
        if is_scored:
            best = metrics
    if best is not None:
        found |= {"best/metric": objective.metric, "best/score": objective.score(best), "best/step": step_of(best)}
    return found


def best_of(objective: Objective, results: Iterable[Row | None]) -> Row | None:
    scored = [one for one in results if one is not None and objective.score(one) is not None]
    return max(reversed(scored), key=objective.rank, default=None)


def shortened(name: str, owner: str = "") -> str:
    """Within W&B's limit. A name that is cut gets a checksum of the whole, and of its ``owner``, to keep it unique."""
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}-{zlib.crc32(ascii((name, owner)).encode()):08x}"


def artifact_name(trial_name: str, run_id: str) -> str:
    return shortened(re.sub(r"[^A-Za-z0-9_.-]", "_", f"checkpoint_{trial_name}"), run_id)
