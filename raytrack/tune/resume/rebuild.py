"""Make trials again from their journals, when Ray's snapshot of them is lost."""

from collections.abc import Collection
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator, SearchGenerator
from ray.tune.search.sample import Domain

from raytrack import _ray
from raytrack._log import logger
from raytrack._ray import search as generators
from raytrack._ray import trials
from raytrack.engine.events import SessionBegan
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.location import SWEEP
from raytrack.tune.resume import grids
from raytrack.tune.resume.settings import Settings
from raytrack.tune.resume.snapshot import Snapshot
from raytrack.tune.run import TuneRun

_STATUS = {"finished": Trial.TERMINATED, "halted": Trial.TERMINATED, "failed": Trial.ERROR}


def rebuild(run: TuneRun, snapshot: Snapshot, settings: Settings, sessions: list[SessionBegan]) -> None:
    """Add the trials that have begun since the sweep's last fresh start, and that Ray does not know."""
    since = max((session.time for session in sessions if not session.resumed), default=0.0)
    known = {SWEEP, *snapshot.listed, *sessions[-1].replaced, *(trial.relative_logdir for trial in run.trials.values())}
    stored = run.folder.each(StoredTrial, [run.folder / name for name in run.folder.folders() if name not in known])
    lost = {one.folder.name: one.state for one in stored if one.tracked and one.state.started_at > since}
    lost = {key: state for key, state in lost.items() if state.trial_id not in run.trials and key != state.tag}
    if not lost:  # A trial that a user added has its tag for a folder, and is made again from its request.
        return
    _ray.require("a resume without Ray's snapshot")
    if not run.resumed:
        _restore_space(run, settings, sessions[-1], lost.values())
    search, spec = run.search.inner, settings.in_force
    made = _generate(search, max(map(_number, lost.values()))) if isinstance(search, BasicVariantGenerator) else {}
    rebuilt = [_trial(key, state, made.pop(_number(state), None), spec) for key, state in lost.items()]
    snapshot.requeue(rebuilt)
    if _has_grown(run, spec, [one for one in sessions if one.time >= since]):
        made.clear()
        grids.run_the_rest(run, spec)
    for trial in made.values():
        if trial.trial_id not in run.trials:
            run.controller.tune.add_trial(trial)
    if isinstance(search, BasicVariantGenerator):
        generators.counted_by(search).clear()
        generators.counted_by(search).update(key for key, trial in run.search.made.items() if not trial.is_finished())
    logger.warning(
        f"Ray's snapshot of {len(lost)} trials is lost, so they are made again from their journals, with their "
        "configs, history and checkpoints. Lost with it: their failure counts, the stopper's and other callbacks' state"
        + (", and what the searcher had learnt." if isinstance(search, SearchGenerator) else ", and the random draws.")
    )


def _has_grown(run: TuneRun, spec: Row, sessions: list[SessionBegan]) -> bool:
    sizes = {one.trials // one.samples for one in sessions if one.samples}
    return len(sizes | {run.search.total_samples // spec["num_samples"]}) > 1 and grids.obstacle(run, spec) is None


def _restore_space(run: TuneRun, settings: Settings, last: SessionBegan, lost: Collection[TrialState]) -> None:
    """``Tuner.restore`` passes no ``num_samples``, and a search space only if it is given one."""
    search, spec = run.search.inner, settings.given
    if not spec["config"] and last.space is None and last.trials > len(lost) and any(state.config for state in lost):
        raise ValueError(
            f"Ray's snapshot of {run.folder.path} is lost, and with it the search space for the "
            f"{last.trials - len(lost)} trials that had not begun. Resume again with param_space (or config) given."
        )
    spec["config"] = spec["config"] or last.space or {}
    spec["num_samples"] = last.samples if spec["num_samples"] == 1 and last.samples else spec["num_samples"]
    if isinstance(search, BasicVariantGenerator):
        generators.start_over(search, run.arguments["experiments"])
    else:
        generators.set_samples(search, spec, spec["num_samples"])


def _number(state: TrialState) -> int:
    """A trial's place in the grid, which leads its tag and, unless it was restarted, ends its id."""
    digits = state.tag.partition("_")[0] or state.trial_id.partition("_")[2]
    return int(digits) if digits.isdigit() else -1


def _generate(search: BasicVariantGenerator, last: int) -> dict[int, Trial]:
    made: dict[int, Trial] = {}
    limit, search.max_concurrent = search.max_concurrent, 0
    while max(made, default=-1) < last and (trial := search.next_trial()) is not None:
        made[int(trial.experiment_tag.partition("_")[0])] = trial
    search.max_concurrent = limit
    return made


def _trial(key: str, state: TrialState, fresh: Trial | None, spec: Row) -> Trial:
    config = _config(state.config, fresh.config if fresh else spec["config"], f"trial {state.trial_id}: config")
    trial = generators.make_trial(
        {**spec, "config": config}, state.trial_id, state.tag or (fresh.experiment_tag if fresh else "")
    )
    trials.rename_folder(trial, key)
    trial.set_status(_STATUS.get(state.state, Trial.PENDING))
    return trial


def _config(journalled: Any, given: Any, where: str) -> Any:
    """The journal's values, with the script's objects in place of those that it has only as text."""
    if isinstance(given, tuple) and given[:1] and given[0] in trials.PLACEHOLDERS:
        return given
    if isinstance(journalled, dict):
        others = given if isinstance(given, dict) else {}
        return {key: _config(value, others.get(key), f"{where}[{key!r}]") for key, value in journalled.items()}
    if isinstance(journalled, list | tuple):
        pairs = given if isinstance(given, list | tuple) and len(given) == len(journalled) else [None] * len(journalled)
        return type(journalled)(_config(value, other, where) for value, other in zip(journalled, pairs, strict=True))
    if isinstance(journalled, str) and journalled.startswith("<repr "):
        how = "was drawn from objects" if isinstance(given, Domain) else "is an object that this resume was not given"
        raise ValueError(f"Ray's snapshot is lost, and {where} {how}. raytrack.load still opens the results.")
    return journalled
