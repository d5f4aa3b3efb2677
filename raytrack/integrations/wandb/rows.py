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
    """Chooses what W&B gets of a result and of a config. Ray pickles it with the callback.

    Attributes:
        left_out: Names of metrics, of their groups, and of config keys as ``config/<key>``.
        config: What the user gave ``wandb.init`` as its ``config``, for every run.
    """

    left_out: frozenset[str]
    config: Row

    @classmethod
    def of(cls, excludes: Iterable[str] = (), log_config: bool = False) -> "Shown":
        left_out = {*_NEVER, *_TO_CONFIG}
        for name in excludes:
            left_out |= {name, f"config/{name}"}
        if not log_config:
            left_out.add("config")
        return cls(frozenset(left_out), {})

    def columns(self, result: Row) -> Row:
        """Turn a result into a flat row for W&B."""
        groups = tuple(f"{name}/" for name in self.left_out)
        flat = flatten({name: value for name, value in result.items() if name not in self.left_out})
        row = {}
        for name, value in flat.items():
            if value is not None and name not in self.left_out and not name.startswith(groups):
                row[name] = value
        row[STEP] = step_of(result)
        return row

    def config_of(self, trial_config: Row, result: Row) -> Row:
        """Return a run's config, which also says where the trial made this result."""
        from_result = {name: result[name] for name in _TO_CONFIG if name in result}
        return self._kept({**self.config, **trial_config, **from_result})

    def _kept(self, config: Row, prefix: str = "config/") -> Row:
        kept = {}
        for name, value in config.items():
            if f"{prefix}{name}" in self.left_out:
                continue
            if isinstance(value, dict):
                value = self._kept(value, f"{prefix}{name}/")
            kept[str(name)] = value
        return kept


def makes_row(event: Event) -> bool:
    return isinstance(event, Reported) or (isinstance(event, Scored) and bool(event.metrics))


def late_row(scored: Scored, metrics: Row) -> Row:
    """Make the row of a late score. ``metrics`` are those of the step that was scored."""
    return {**scored.metrics, STEP: step_of(metrics), GLOBAL_STEP: metrics.get(GLOBAL_STEP)}


def results_in(events: Iterable[Event]) -> Iterator[Row]:
    """Yield every report and late score, redone ones too. A row's place among them is its ``_step`` in W&B."""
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
    described: Row = {"stop_reason": stop_reason}
    # Folders are numbered as they are saved. Steps are not, as a resume can go back.
    newest_first = sorted(kept, key=lambda pair: pair[0], reverse=True)
    if newest_first:
        path, metrics = max(newest_first, key=lambda pair: objective.rank(pair[1]))
        is_scored = objective.score(metrics) is not None
        if is_scored or best is None:
            described |= {"best/checkpoint": path, "best/checkpoint_step": step_of(metrics)}
        if is_scored:
            best = metrics
    if best is not None:
        described |= {"best/metric": objective.metric, "best/score": objective.score(best), "best/step": step_of(best)}
    return described


def best_of(objective: Objective, results: Iterable[Row | None]) -> Row | None:
    """Return the result with the best score, and of equals the latest."""
    scored = [result for result in results if result is not None and objective.score(result) is not None]
    return max(reversed(scored), key=objective.rank, default=None)


def shortened(name: str, owner: str = "") -> str:
    """Cut a name to W&B's limit. A checksum of the whole, and of its ``owner``, then keeps it unique."""
    if len(name) <= _LONGEST_NAME:
        return name
    checksum = zlib.crc32(ascii((name, owner)).encode())
    return f"{name[: _LONGEST_NAME - 9]}-{checksum:08x}"


def artifact_name(trial_name: str, run_id: str) -> str:
    return shortened(re.sub(r"[^A-Za-z0-9_.-]", "_", f"checkpoint_{trial_name}"), run_id)
