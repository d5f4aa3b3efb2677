"""Ask a sweep's driver to add trials, and see whether it has. This is ``raytrack add``."""

import hashlib
import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from raytrack.engine.events import Added
from raytrack.engine.pins import place_of
from raytrack.engine.ports import Clock
from raytrack.engine.rows import Row, global_step_of
from raytrack.engine.trial import ENDED, Checkpoint
from raytrack.metrics.lookup import score
from raytrack.metrics.shape import flatten, merged
from raytrack.results.leaderboard import leaderboard
from raytrack.results.pairs import find_trial
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.scheduling.interventions import ORIGIN_GONE
from raytrack.steering.changes import combinations, leaves, values_by_path
from raytrack.steering.stopping import ANSWER_SECONDS, not_taken, require_tracked
from raytrack.store.lease import is_held
from raytrack.store.requests import ADDED_ID, Requests

MOST_TRIALS = 100  # Of one command.
_CHECKPOINT = re.compile(r"(?:.*/)?([^/]+)/(checkpoint_[0-9]+)/?(?:\?.*)?", re.DOTALL)
_LETTERS = "bcdfghjkmnpqrstvwxz"


@dataclass
class UnmadeTrial:
    """A request that has made no trial."""

    request: Added
    refusal: str | None  # The driver's reason, if it refused.


def additions(sweep: StoredSweep, words: Sequence[str], like: str | None, fork: str | None) -> list[Added]:
    """Make the requests that the command's arguments ask for. Nothing is stored yet.

    Where the same request still waits, that one is given in place of a new one.
    """
    require_tracked(sweep)
    if not (words or like or fork):
        raise ValueError("give NAME=VALUE, --like or --from")
    source = None
    if fork is not None:
        base, checkpoint = _checkpoint(sweep, fork)
        config = checkpoint.config
        source = {"trial": base.folder.name, "name": checkpoint.name, "metrics": checkpoint.metrics}
        spent = _at_max_t(sweep, source)
        if spent and not sweep.finished:
            raise ValueError(f"{spent}, so a fork would have nothing left to train")
    if like is not None:
        base = find_trial(sweep, like)
        config = base.state.config
    elif fork is None:
        base = _leader(sweep, words)
        config = base.state.config
    if base.state.state == "replaced":
        raise ValueError(f"trial {base.state.trial_id} was started afresh under another id. Name that one.")

    values = values_by_path(config, words, base.state.trial_id)
    count = math.prod(map(len, values.values()))
    if count > MOST_TRIALS:
        raise ValueError(f"these values make {count:,} trials, and one command adds up to {MOST_TRIALS}")

    stored = Requests(sweep.folder).look()
    waiting = _waiting(sweep, stored)
    now = time.time()
    requests = []
    for number, changes in enumerate(combinations(values)):
        # The id follows from the words alone, as the leader and a trial's newest checkpoint change with time.
        ids = _trial_ids(repr([sweep.folder.name, like, fork, sorted(flatten(changes).items())]))
        trial_id = next(name for name in ids if name in waiting or name not in stored.asked)
        asked_at = now + number * 1e-6  # This keeps them in order.
        request = Added(trial_id, base.state.trial_id, merged(config, changes), changes, asked_at, source)
        twins = [other for other in waiting.values() if other.trial_id == trial_id or _is_same(other, request)]
        if twins:
            request = twins[0]
        requests.append(request)
    return requests


def _waiting(sweep: StoredSweep, requests: Requests) -> dict[str, Added]:
    """Find the requests whose trials have yet to start, and still will."""
    over = set(requests.stops)
    for trial in sweep.trials:
        state = trial.state
        if state.added and (state.started_at or state.stop or state.state in ENDED):
            over.add(state.added.trial_id)
    return {request.trial_id: request for request in requests.additions if request.trial_id not in over}


def _trial_ids(command: str) -> Iterator[str]:
    """Generate the ids of the first trial that a command adds, of the second, and so on."""
    for repeat in itertools.count():
        digest = hashlib.sha256(ascii((command, repeat)).encode()).digest()
        yield "added_" + "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:6])


def _is_same(first: Added, second: Added) -> bool:
    sources = [request.source and place_of(request.source) for request in (first, second)]
    configs = [repr(sorted(flatten(request.config).items())) for request in (first, second)]
    return sources[0] == sources[1] and configs[0] == configs[1]


def add(sweep: StoredSweep, wanted: list[Added], clock: Clock = time) -> Iterator[str]:
    """Store the requests, and yield the lines that say what becomes of them.

    It is an error if a driver refuses one, or runs and does not take it.
    """
    requests = Requests(sweep.folder).look()
    for request in wanted:
        if request.trial_id in requests.asked:
            yield f"Trial {request.trial_id} is waiting already, and is not added twice: {origin(sweep, request)}."
        else:
            requests.add(request)
            yield f"Trial {request.trial_id}: {origin(sweep, request)}."
    source = wanted[0].source
    if source:
        spent = _at_max_t(sweep, source)
        if spent:
            yield f"{spent}, so resume with a larger one."
    if "budget" in sweep.session.scheduler:
        yield "An added trial is outside the plan's budget, and can cost up to one whole training more."
    yield _await_driver(sweep, requests, wanted, clock)


def _await_driver(sweep: StoredSweep, requests: Requests, wanted: list[Added], clock: Clock) -> str:
    """Wait until the driver has answered each request, or is found not to run, and say which."""
    them = "it"
    if len(wanted) > 1:
        them = "them"
    deadline = clock.monotonic() + ANSWER_SECONDS
    problems = []
    for request in wanted:
        folder = sweep.folder / request.trial_id
        state = StoredTrial(folder).state
        while not state.added:
            refusal = requests.refusal(request.trial_id)
            if refusal:
                problems.append(f"trial {request.trial_id} cannot be added: {refusal}")
                break
            if not is_held(sweep.folder):
                return f"No driver is running. The next resume adds {them}."
            if clock.monotonic() >= deadline:
                raise not_taken()
            clock.sleep(0.5)
            state = StoredTrial(folder).state
        if state.stop and state.stop.reason == ORIGIN_GONE:
            problems.append(f"trial {request.trial_id} will not run: {ORIGIN_GONE}")
    if problems:
        raise ValueError("; ".join(problems))
    return f"The driver has taken the request, and starts {them} when there is room."


def unmade(sweep: StoredSweep, trial_id: str) -> UnmadeTrial | None:
    """Find the request of this id, if it has made no trial."""
    if not ADDED_ID.fullmatch(trial_id) or any(trial.state.trial_id == trial_id for trial in sweep.trials):
        return None
    requests = Requests(sweep.folder).look()
    if trial_id not in requests.asked:
        return None
    return UnmadeTrial(requests.asked[trial_id], requests.refusal(trial_id))


def origin(sweep: StoredSweep, added: Added) -> str:
    """Say where an added trial came from, as the end of a sentence."""
    parts = []
    source = added.source
    if source:
        parent_id = sweep.name_of(source).rpartition("/")[0]
        step = global_step_of(source["metrics"])
        if step is None:
            step = source["metrics"].get("training_iteration")
        parts.append(f"forked from step {step} of trial {parent_id} ({source['name']})")
        if parent_id != added.like:
            parts.append(f"on the config of trial {added.like}")
    else:
        parts.append(f"the config of trial {added.like}")
    changes = ", ".join(f"{name}={value!r:.60}" for name, value in flatten(added.changes).items())
    if changes:
        parts.append(f"with {changes}")
    return ", ".join(parts)


def _leader(sweep: StoredSweep, words: Sequence[str]) -> StoredTrial:
    """Find the leading trial. Without a score, any will do if they differ only in what is to be changed."""
    metric = sweep.objectives.choose().metric
    if metric:
        for entry in leaderboard(sweep).trials:
            if entry.best and entry.state != "replaced":
                return find_trial(sweep, entry.trial_id)
    started = [trial for trial in sweep.trials if trial.state.started_at and trial.state.state != "replaced"]
    if started and _share_the_rest(started, words):
        return started[0]

    why = "this sweep names no metric"
    if metric:
        why = f"no trial has a {metric!r} yet"
    advice = "Wait for one to start."
    if started:
        advice = "Give --like TRIAL."
    raise ValueError(f"{why}, so there is no leader. {advice}")


def _share_the_rest(trials: list[StoredTrial], words: Sequence[str]) -> bool:
    """Tell whether the trials' configs are the same, apart from what the words change."""
    first = trials[0].state
    changed = values_by_path(first.config, words, first.trial_id)
    rests = set()
    for trial in trials:
        rest = [(path, value) for path, value in leaves(trial.state.config) if path not in changed]
        rests.add(repr(rest))
    return len(rests) == 1


def _checkpoint(sweep: StoredSweep, wanted: str) -> tuple[StoredTrial, Checkpoint]:
    """Find what ``--from`` names: a path, a trial and a checkpoint's name, or a trial for its newest."""
    match = _CHECKPOINT.fullmatch(wanted)
    if match:
        trial_name, name = match.groups()
    else:
        trial_name = wanted.rstrip("/").rpartition("/")[2]
        name = None
    try:
        trial = find_trial(sweep, trial_name)
    except ValueError as error:
        raise ValueError(f"--from takes a checkpoint of this sweep, or a trial for its newest: {error}") from None

    state = trial.state
    checkpoint = state.latest
    if name:
        checkpoint = state.checkpoints.get(name)
    if checkpoint is None:
        kept = ", ".join(usable.name for usable in state.usable[-5:]) or "none"
        raise ValueError(f"trial {state.trial_id} has no {name or 'checkpoint'}. It keeps: {kept}.")
    if trial.is_whole(checkpoint):
        return trial, checkpoint
    subject = f"{checkpoint.name} of trial {state.trial_id}"
    if checkpoint.name in trial.evicted:
        raise ValueError(f"{subject} has just been deleted")
    raise ValueError(f"{subject} is not whole: {checkpoint.damage or checkpoint.doubt}")


def _at_max_t(sweep: StoredSweep, source: Row) -> str | None:
    """Say that a fork's checkpoint is at the end of training, if it is."""
    max_t = sweep.session.scheduler.get("max_t")
    time_attr = sweep.session.scheduler.get("time_attr", "training_iteration")
    reached = score(time_attr, source["metrics"]) or 0
    if time_attr == "training_iteration":
        # After a validation before training, Ray's count is one ahead. The scheduler then goes by the loop's.
        global_step = global_step_of(source["metrics"])
        if global_step is not None:
            reached = min(global_step, reached)
    if not max_t or reached < max_t:
        return None
    if sweep.by_command:
        return f"{source['name']} is at --max-steps {max_t:g}"
    return f"{source['name']} is at max_t={max_t:g}"
