"""Make trials again from their journals. ``open_session`` calls it when Ray's snapshot of them is lost."""

from collections.abc import Collection
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator, SearchGenerator
from ray.tune.search.sample import Domain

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
    lost = _lost_trials(run, snapshot, sessions[-1], since)
    if not lost:
        return
    if not run.resumed:
        _restore_space(run, settings, sessions[-1], lost.values())
    search = run.search.inner
    spec = settings.in_force

    # Each lost trial takes the place of the generator's trial of the same number. Those that are left never began.
    generated: dict[int, Trial] = {}
    if isinstance(search, BasicVariantGenerator):
        generated = _generate(search, max(map(_number, lost.values())))
    rebuilt = []
    for key, state in lost.items():
        fresh = generated.pop(_number(state), None)
        rebuilt.append(_trial(key, state, fresh, spec))
    snapshot.requeue(rebuilt)
    if _has_grown(run, spec, [session for session in sessions if session.time >= since]):
        generated.clear()
        grids.run_the_rest(run, spec)
    for trial in generated.values():
        if trial.trial_id not in run.trials:
            run.controller.tune.add_trial(trial)
    if isinstance(search, BasicVariantGenerator):
        live = generators.counted_by(search)
        live.clear()
        live.update(trial_id for trial_id, trial in run.search.made.items() if not trial.is_finished())

    searchers_loss = "the random draws"
    if isinstance(search, SearchGenerator):
        searchers_loss = "what the searcher had learnt"
    logger.warning(
        f"Ray's snapshot of {len(lost)} trials is lost, so they are made again from their journals, with their "
        "configs, history and checkpoints. Lost with it: their failure counts, the stopper's and other callbacks' "
        f"state, and {searchers_loss}."
    )


def _lost_trials(run: TuneRun, snapshot: Snapshot, last: SessionBegan, since: float) -> dict[str, TrialState]:
    """Read the trials that began after ``since`` and that Ray does not know, by the names of their folders."""
    known = {SWEEP, *snapshot.listed, *last.replaced}
    known.update(trial.relative_logdir for trial in run.trials.values())
    folders = [run.folder / name for name in run.folder.folders() if name not in known]
    lost = {}
    for stored in run.folder.each(StoredTrial, folders):
        if not (stored.tracked and stored.state.started_at > since):
            continue
        # A trial that a user added has its tag for a folder, and is made again from its request.
        was_added = stored.folder.name == stored.state.tag
        if stored.state.trial_id not in run.trials and not was_added:
            lost[stored.folder.name] = stored.state
    return lost


def _has_grown(run: TuneRun, spec: Row, sessions: list[SessionBegan]) -> bool:
    """Whether the grid has had more than one size, and its trials can be matched by their values."""
    sizes = {session.trials // session.samples for session in sessions if session.samples}
    sizes.add(run.search.total_samples // spec["num_samples"])
    return len(sizes) > 1 and grids.obstacle(run, spec) is None


def _restore_space(run: TuneRun, settings: Settings, last: SessionBegan, lost: Collection[TrialState]) -> None:
    """Take the search space and ``num_samples`` from the last session, where the resume gives none.

    ``Tuner.restore`` passes no ``num_samples``, and a search space only if it is given one.
    """
    search = run.search.inner
    spec = settings.given
    if not spec["config"] and last.space is None and last.trials > len(lost) and any(state.config for state in lost):
        raise ValueError(
            f"Ray's snapshot of {run.folder.path} is lost, and with it the search space for the "
            f"{last.trials - len(lost)} trials that had not begun. Resume again with param_space (or config) given."
        )
    spec["config"] = spec["config"] or last.space or {}
    if spec["num_samples"] == 1 and last.samples:
        spec["num_samples"] = last.samples
    if isinstance(search, BasicVariantGenerator):
        generators.start_over(search, run.arguments["experiments"])
    else:
        generators.set_samples(search, spec, spec["num_samples"])


def _number(state: TrialState) -> int:
    """A trial's place in the grid, which leads its tag and, unless it was restarted, ends its id."""
    digits = state.tag.partition("_")[0] or state.trial_id.partition("_")[2]
    if digits.isdigit():
        return int(digits)
    return -1


def _generate(search: BasicVariantGenerator, last: int) -> dict[int, Trial]:
    """Have the generator make its trials up to the number ``last``, whatever its limit. Returns them by number."""
    generated: dict[int, Trial] = {}
    limit = search.max_concurrent
    search.max_concurrent = 0
    while max(generated, default=-1) < last:
        trial = search.next_trial()
        if trial is None:
            break
        generated[int(trial.experiment_tag.partition("_")[0])] = trial
    search.max_concurrent = limit
    return generated


def _trial(key: str, state: TrialState, fresh: Trial | None, spec: Row) -> Trial:
    """Make a trial from its journal. ``fresh`` is the generator's trial of the same number, if there is one."""
    scripts_config = spec["config"]
    tag = state.tag or ""
    if fresh:
        scripts_config = fresh.config
        tag = state.tag or fresh.experiment_tag
    config = _config(state.config, scripts_config, f"trial {state.trial_id}: config")
    trial = generators.make_trial({**spec, "config": config}, state.trial_id, tag)
    trials.rename_folder(trial, key)
    trial.set_status(_STATUS.get(state.state, Trial.PENDING))
    return trial


def _config(journalled: Any, scripts: Any, where: str) -> Any:
    """Return the journal's values, with the script's objects in place of those that it has only as text."""
    if isinstance(scripts, tuple) and scripts and scripts[0] in trials.PLACEHOLDERS:
        return scripts
    if isinstance(journalled, dict):
        if not isinstance(scripts, dict):
            scripts = {}
        return {name: _config(value, scripts.get(name), f"{where}[{name!r}]") for name, value in journalled.items()}
    if isinstance(journalled, list | tuple):
        if not (isinstance(scripts, list | tuple) and len(scripts) == len(journalled)):
            scripts = [None] * len(journalled)
        return type(journalled)(_config(value, other, where) for value, other in zip(journalled, scripts, strict=True))
    if isinstance(journalled, str) and journalled.startswith("<repr "):
        how = "is an object that this resume was not given"
        if isinstance(scripts, Domain):
            how = "was drawn from objects"
        raise ValueError(f"Ray's snapshot is lost, and {where} {how}. raytrack.load still opens the results.")
    return journalled
