"""Ask a sweep's driver to add trials, and see whether it has."""

import ast
import hashlib
import itertools
import json
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from raytrack.engine.events import Added
from raytrack.engine.pins import place_of
from raytrack.engine.ports import Clock
from raytrack.engine.rows import Row, global_step_of
from raytrack.engine.trial import ENDED, Checkpoint
from raytrack.metrics.lookup import score, suggest
from raytrack.metrics.shape import flatten, is_plain, merged
from raytrack.results.leaderboard import leaderboard
from raytrack.results.pairs import find_trial
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.scheduling.interventions import ORIGIN_GONE
from raytrack.steering.stopping import ANSWER_SECONDS, not_taken, require_tracked
from raytrack.store.lease import is_held
from raytrack.store.requests import ADDED_ID, Requests

MOST_TRIALS = 100  # Of one command.
_CHECKPOINT = re.compile(r"(?:.*/)?([^/]+)/(checkpoint_[0-9]+)/?(?:\?.*)?", re.DOTALL)
_LETTERS = "bcdfghjkmnpqrstvwxz"
Path = tuple[Any, ...]


def additions(sweep: StoredSweep, words: Sequence[str], like: str | None, fork: str | None) -> list[Added]:
    """The requests that the command's arguments make. Nothing is stored yet.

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
        if (spent := _at_max_t(sweep, source)) and not sweep.finished:
            raise ValueError(f"{spent}, so a fork would have nothing left to train")
    if like is not None or fork is None:
        base = _leader(sweep, words) if like is None else find_trial(sweep, like)
        config = base.state.config
    if base.state.state == "replaced":
        raise ValueError(f"trial {base.state.trial_id} was started afresh under another id. Name that one.")
    values = _values(config, words, base.state.trial_id)
    if (count := math.prod(map(len, values.values()))) > MOST_TRIALS:
        raise ValueError(f"these values make {count:,} trials, and one command adds up to {MOST_TRIALS}")
    stored = Requests(sweep.folder).look()
    waiting = _waiting(sweep, stored)
    now, requests = time.time(), []
    for at, chosen in enumerate(itertools.product(*values.values())):
        changes: Row = {}
        for path, value in zip(values, chosen, strict=True):
            changes = merged(changes, _nested(path, value))
        # The id follows from the words alone, as the leader and a trial's newest checkpoint change with time.
        ids = _trial_ids(repr([sweep.folder.name, like, fork, sorted(flatten(changes).items())]))
        trial_id = next(name for name in ids if name in waiting or name not in stored.asked)
        request = Added(trial_id, base.state.trial_id, merged(config, changes), changes, now + at * 1e-6, source)
        twins = [other for other in waiting.values() if other.trial_id == trial_id or _is_same(other, request)]
        requests.append(twins[0] if twins else request)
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
    """Says what becomes of the requests. An error if a driver refuses one, or runs and does not take it."""
    requests = Requests(sweep.folder).look()
    for request in wanted:
        if request.trial_id in requests.asked:
            yield f"Trial {request.trial_id} is waiting already, and is not added twice: {origin(sweep, request)}."
        else:
            requests.add(request)
            yield f"Trial {request.trial_id}: {origin(sweep, request)}."
    them = "them" if wanted[1:] else "it"
    if (source := wanted[0].source) and (spent := _at_max_t(sweep, source)):
        yield f"{spent}, so resume with a larger one."
    if "budget" in sweep.session.scheduler:
        yield "An added trial is outside the plan's budget, and can cost up to one whole training more."
    deadline, problems = clock.monotonic() + ANSWER_SECONDS, []
    for one in wanted:
        while not (state := StoredTrial(sweep.folder / one.trial_id).state).added:
            if reason := requests.refusal(one.trial_id):
                problems.append(f"trial {one.trial_id} cannot be added: {reason}")
                break
            if not is_held(sweep.folder):
                yield f"No driver is running. The next resume adds {them}."
                return
            if clock.monotonic() >= deadline:
                raise not_taken()
            clock.sleep(0.5)
        if state.stop and state.stop.reason == ORIGIN_GONE:
            problems.append(f"trial {one.trial_id} will not run: {ORIGIN_GONE}")
    if problems:
        raise ValueError("; ".join(problems))
    yield f"The driver has taken the request, and starts {them} when there is room."


def unmade(sweep: StoredSweep, wanted: str) -> tuple[Added, str | None] | None:
    """The request of this id, if it has made no trial, with the driver's reason if it was refused."""
    if not ADDED_ID.fullmatch(wanted) or any(trial.state.trial_id == wanted for trial in sweep.trials):
        return None
    requests = Requests(sweep.folder).look()
    return (requests.asked[wanted], requests.refusal(wanted)) if wanted in requests.asked else None


def origin(sweep: StoredSweep, added: Added) -> str:
    """Where an added trial came from, as the end of a sentence."""
    changes = ", ".join(f"{name}={value!r:.60}" for name, value in flatten(added.changes).items())
    text = f"the config of trial {added.like}"
    if source := added.source:
        parent, step = sweep.name_of(source).rpartition("/")[0], global_step_of(source["metrics"])
        step = source["metrics"].get("training_iteration") if step is None else step
        fork = f"forked from step {step} of trial {parent} ({source['name']})"
        text = fork if parent == added.like else f"{fork}, on {text}"
    return text + f", with {changes}" * bool(changes)


def _leader(sweep: StoredSweep, words: Sequence[str]) -> StoredTrial:
    """Without a score, any trial will do if they differ only in what is to be changed."""
    metric = sweep.objectives.choose().metric
    for entry in leaderboard(sweep).trials if metric else ():
        if entry.best and entry.state != "replaced":
            return find_trial(sweep, entry.trial_id)
    started = [one for one in sweep.trials if one.state.started_at and one.state.state != "replaced"]
    changed = _values(started[0].state.config, words, started[0].state.trial_id) if started else {}
    if len({repr([leaf for leaf in _leaves(one.state.config, ()) if leaf[0] not in changed]) for one in started}) == 1:
        return started[0]
    why = f"no trial has a {metric!r} yet" if metric else "this sweep names no metric"
    raise ValueError(
        f"{why}, so there is no leader. " + ("Give --like TRIAL." if started else "Wait for one to start.")
    )


def _checkpoint(sweep: StoredSweep, wanted: str) -> tuple[StoredTrial, Checkpoint]:
    """``wanted`` is a path, a trial and a checkpoint's name, or a trial for its newest."""
    match = _CHECKPOINT.fullmatch(wanted)
    try:
        trial = find_trial(sweep, match[1] if match else wanted.rstrip("/").rpartition("/")[2])
    except ValueError as error:
        raise ValueError(f"--from takes a checkpoint of this sweep, or a trial for its newest: {error}") from None
    state = trial.state
    if (found := state.checkpoints.get(match[2]) if match else state.latest) is None:
        kept = ", ".join(one.name for one in state.usable[-5:]) or "none"
        raise ValueError(f"trial {state.trial_id} has no {match[2] if match else 'checkpoint'}. It keeps: {kept}.")
    if not trial.is_whole(found):
        why = "has just been deleted" if found.name in trial.evicted else f"is not whole: {found.damage or found.doubt}"
        raise ValueError(f"{found.name} of trial {state.trial_id} {why}")
    return trial, found


def _at_max_t(sweep: StoredSweep, source: Row) -> str | None:
    """After a validation before training, Ray's count is one more than the scheduler's, which the loop's is then."""
    max_t, attr = sweep.session.scheduler.get("max_t"), sweep.session.scheduler.get("time_attr", "training_iteration")
    by_loop = global_step_of(source["metrics"]) if attr == "training_iteration" else None
    t = min(math.inf if by_loop is None else by_loop, score(attr, source["metrics"]) or 0)
    if not max_t or t < max_t:
        return None
    if sweep.by_command:
        return f"{source['name']} is at --max-steps {max_t:g}"
    return f"{source['name']} is at max_t={max_t:g}"


def _values(config: Row, words: Sequence[str], trial_id: str) -> dict[Path, list[Any]]:
    leaves = dict(_leaves(config, ()))
    paths = {between.join(map(str, path)): path for between in "./" for path in leaves}
    values: dict[Path, dict[str, Any]] = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise ValueError(f"{word!r} is not NAME=VALUE")
        if name not in paths:
            known = ["/".join(map(str, path)) for path in leaves]
            raise ValueError(f"{name!r} is not in the config of trial {trial_id}. {suggest(name, known)}")
        value = _value(name, text, leaves[paths[name]])
        values.setdefault(paths[name], {})[repr(value)] = value
    return {path: list(own.values()) for path, own in values.items()}


def _leaves(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    else:
        yield path, value


def _nested(path: Path, value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value


def _value(name: str, text: str, present: Any) -> Any:
    """What was typed, as a value of the kind that the config has there."""
    present = present.tolist() if getattr(present, "shape", None) == () else present
    if not is_plain(present):
        raise ValueError(f"{name!r} holds an object, and a request can give only numbers, text and lists")
    if isinstance(present, str):
        return text
    value: Any = text
    for read in (float, ast.literal_eval, json.loads):  # The last that can read it counts.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text)
    if is_plain(value) and not isinstance(value, dict):
        if value is None or present is None or (isinstance(present, bool) and isinstance(value, bool)):
            return value
        if isinstance(present, list | tuple) and isinstance(value, list | tuple):
            return type(present)(value)
        if type(present) in (int, float) and type(value) in (int, float):
            whole = type(present) is int and isinstance(value, float) and value.is_integer() and "." not in text
            with suppress(OverflowError):
                return float(value) if type(present) is float else int(value) if whole else value
    kind = (
        "true or false" if isinstance(present, bool) else "a list" if isinstance(present, list | tuple) else "a number"
    )
    raise ValueError(f"{name!r} is {present!r:.60}, so it takes {kind}, and not {text!r:.60}")
