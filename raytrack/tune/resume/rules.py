"""What a resume of a ``Tuner`` or of ``tune.run`` may change. ``settings.py`` applies what these rules answer.

An argument that is left at its default counts as unchanged, as Ray's docs let a resume leave them all out.

    The search space          A grid may gain values, and a constant may become a grid that has it. Nothing else.
    num_samples               May grow. A plan's may also shrink, to what its budget pays for.
    The checkpoint config     What is given is laid over the old one. Under ``fit_or_resume`` it replaces that.
    The stopper               One that differs replaces the old one, and starts afresh.
    ``REPLACED``              The new value counts. Under ``fit_or_resume``, so does a ``max_failures`` of 0.
    ``FIXED``                 Never.
    raytrack's halving        Anything until a rung is judged. Then neither the rungs nor what they go by.
                              A sweep that is over takes a larger ``max_t`` only if some trial can go on.
    ASHA's or HyperBand's     ``max_t`` may grow until a trial has ended at it.

Each rule is a function of the old and the new values, and changes nothing. A ``check`` raises ``ValueError``.
"""

import copy
from dataclasses import dataclass

from ray.tune import CheckpointConfig, Stopper
from ray.tune.stopper import NoopStopper

from raytrack.engine.events import SessionBegan
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.metrics import codec
from raytrack.metrics.lookup import score
from raytrack.metrics.shape import flatten
from raytrack.tune.resume import comparing, grids

# Of the spec that Ray makes trials from.
FIXED = ("restore", "export_formats", "log_to_file")
REPLACED = ("max_failures", "stop", "resources_per_trial")
_NO_SAMPLES = 1  # Ray's default for ``num_samples``.


def refusal(name: str, old: object, new: object) -> ValueError:
    return ValueError(
        f"a resume cannot change {name} from {old!s:.200} to {new!s:.200}. Resume with the old value, or start an "
        "experiment of another name. Nothing was changed."
    )


def space(old: Row, new: Row) -> Row:
    """Return the search space to go on with, or raise. A changed distribution is named before a constant."""
    grown: Row = grids.grown(old, new)
    if not new:
        return grown
    before = comparing.describe_space(grown)
    now = comparing.describe_space(new)
    changed = [name for name in before | now if before.get(name) != now.get(name)]
    for name in changed:
        is_distribution = any(side.get(name, "").startswith("tune.") for side in (before, now))
        if is_distribution or name.endswith("grid_search"):
            raise refusal(f"the search space of {name.removesuffix('/grid_search')!r}", before.get(name), now.get(name))
    if changed:
        name = changed[0]
        raise refusal(f"the config's {name!r}", before.get(name, "nothing"), now.get(name, "nothing"))
    return grown


def check_objects(names: list[str], first: Row, latest: Row, current: Row) -> None:
    """Compare the objects in one trial's config at its first start, at its latest, and as this resume has made it.

    Ray keeps the first run's numbers and text, but gives every trial the resume's own objects. Only the journals still
    show the old ones, as their ``repr``.
    """
    first = flatten(first)
    latest = flatten(latest)
    current = flatten(current)
    for name in names:
        if name not in latest or not comparing.repr_shows_all(current.get(name)):
            continue
        before = repr(latest[name])
        now = repr(codec.loads(codec.dumps(current[name])))
        # A value that has changed between attempts is no constant: PBT mutates it.
        if before != now and before == repr(first.get(name)):
            raise refusal(f"the config's {name!r}", before, now)


def check_growth(obstacle: str | None) -> None:
    """Refuse a larger grid whose trials cannot be matched by their values. ``grids.obstacle`` says why."""
    if obstacle:
        raise ValueError(
            f"a resume cannot change this sweep's grid, as {obstacle}. Resume with the old values, and use "
            "`raytrack add`. Nothing was changed."
        )


def samples(old: int, new: int) -> int:
    """Return the ``num_samples`` to go on with, or raise."""
    if new == _NO_SAMPLES:
        return old
    if new < old:
        raise refusal("num_samples", old, new)
    return new


def samples_of_plan(old: int, new: int, paid_for: int) -> int | None:
    """Return the most trials that a plan may go on to, if the resume says, or raise. The plan checks its own budget."""
    if new == _NO_SAMPLES:
        return None
    if _NO_SAMPLES < new < min(paid_for, old):
        raise refusal("num_samples", old, new)
    return new


def replacements(old: Row, new: Row, is_restart: bool) -> Row:
    """Return the entries of a spec that take a new value. Raises if one of those that are ``FIXED`` would."""
    for name in FIXED:
        if new[name] and new[name] != (None, None) and new[name] != old[name]:
            raise refusal(name, old[name], new[name])
    given = [name for name in REPLACED if new[name]]
    if is_restart:
        given.append("max_failures")  # Its 0 cannot be told from Ray's default, but the same script has said it.
    return {name: new[name] for name in given if new[name] != old[name]}


def checkpoint_config(old: CheckpointConfig, new: CheckpointConfig, is_restart: bool) -> CheckpointConfig:
    """Lay what ``new`` sets over ``old``. A score with no limit lifts the limit; a limit alone keeps the score."""
    if is_restart:
        return copy.copy(new)
    config = copy.copy(old)
    if new.checkpoint_score_attribute or new.checkpoint_score_order == "min":
        config.checkpoint_score_order = new.checkpoint_score_order
    if new.checkpoint_score_attribute or new.num_to_keep:
        config.num_to_keep = new.num_to_keep
    for name in ("checkpoint_score_attribute", "checkpoint_frequency", "checkpoint_at_end"):
        setattr(config, name, getattr(new, name) or getattr(old, name))
    return config


def replaces_stopper(old: Stopper, new: Stopper | None, previous: SessionBegan | None) -> bool:
    """Whether the stopper has changed. One that has not keeps what it has seen, or what a time budget has spent."""
    if new is None or new is old:
        return False
    if previous and previous.stopper:
        return previous.stopper != comparing.describe_stopper(new)
    return isinstance(old, NoopStopper) or comparing.limits_of_stopper(old) != comparing.limits_of_stopper(new)


def check_rays_max_t(before: Row, now: Row, final_results: list[Row]) -> None:
    """Refuse a larger ``max_t`` for ASHA or HyperBand, once a trial has ended at the old one."""
    if not now["max_t"] > before["max_t"]:
        return
    for result in final_results:
        if (score(now["time_attr"], result) or 0) >= before["max_t"]:
            raise refusal(f"the max_t of {now['name']}", before["max_t"], now["max_t"])


@dataclass(frozen=True)
class Words:
    """What the user calls a halving scheduler's settings."""

    max_t: str
    rungs: str


OF_A_TUNER = Words("max_t", "the rungs, which grace_period and reduction_factor set,")
OF_THE_COMMAND = Words("--max-steps", "the rungs, which --first-rung and --max-steps set,")


def changed_settings(before: Row, now: Row) -> list[str]:
    """Name the settings in which two descriptions of a scheduler differ. One that ``before`` lacks does not count."""
    return [name for name in now if name != "name" and now[name] != before.get(name, now[name])]


def check_rungs(before: Row, now: Row, states: list[TrialState], words: Words) -> None:
    """Refuse a change to where the rungs are, or to what they go by, once a trial has been judged at one."""
    if not any(decision.cause == "rung" for state in states for decision in state.decisions):
        return
    changed = changed_settings(before, now)
    for name in ("metric", "mode", "time_attr"):
        if name in changed:
            raise refusal(f"the scheduler's {name}", before[name], now[name])
    if "validation_rungs" in changed:
        raise refusal("the rungs of early_terminate", before["validation_rungs"][:3], now["validation_rungs"][:3])
    end = min(before["max_t"], now["max_t"])
    old_rungs = [rung for rung in before.get("rungs", ()) if rung < end]
    new_rungs = [rung for rung in now.get("rungs", ()) if rung < end]
    if old_rungs != new_rungs:
        raise refusal(words.rungs, old_rungs, new_rungs)


def check_some_go_on(before: Row, now: Row, leaders: list[TrialState], words: Words) -> None:
    """Refuse a larger ``max_t`` that would train nothing in a sweep that is over. The old one stopped ``leaders``."""
    if any(state.latest for state in leaders):
        return
    why = "no trial was stopped by it"
    if leaders:
        why = "the trials that reached it have no checkpoint"
    raise ValueError(
        f"a resume cannot raise {words.max_t} from {before['max_t']:g} to {now['max_t']:g}, as {why}. Resume with the "
        "old value, or start an experiment of another name. Nothing was changed."
    )
