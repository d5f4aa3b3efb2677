"""Whether a failed trial is tried again, and which nodes to avoid. ``ledger.py`` asks, and journals the answer.

Both follow from the journals alone, so they outlast the driver. ``retries`` is Ray's ``max_failures``, where -1 is no
limit. It is the user's budget for the trial's own failures. A stall and a lost node have budgets of their own: Ray's
default is 0, and the first may be healthy work that we killed, while the second says nothing of the trial.

A final failure closes the account. A resume that runs the trial again, perhaps mended, starts it with full budgets.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from raytrack.engine.causes import kind_of
from raytrack.engine.events import ERROR, KILLED, LOST, REFUSAL, STALL, Failed
from raytrack.engine.trial import Stay, TrialState

MOST_STALLS = 3  # At one step.
_LONG_SECOND_STALL = 2 * 3600.0  # Seconds. A third try would get several times that, and is not worth it.
# Of each kind, with no new checkpoint in between.
_MOST_STALLS_ANYWHERE = 8
_MOST_LOST = 30
_MOST_UNLIMITED = 30  # For ``retries=-1``.
# In all. Without ``step=``, a loop that starts afresh each time cannot be told from one that is getting on.
_MOST_WITHOUT_OWN_COUNT = 20
_MOST_EVER = 500

# pyarrow's words for a bucket that is away. That fails every attempt alike, and then passes.
_OUTAGE = re.compile(
    r"AWS Error (?:NETWORK_CONNECTION|SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|THROTTLING)"
    r"|AWS Error UNKNOWN \(HTTP status 5|google::cloud::Status\((?:UNAVAILABLE|DEADLINE_EXCEEDED)"
    r"|Azure Error: .*(?:ServerBusy|Fail to get a new connection)"
)

_ACCUSERS = 2  # So many trials must have failed on a node.
_REST_SECONDS = 900.0  # It is then avoided for this long, and for twice as long with each further trial.
_LONGEST_REST = 86_400.0


@dataclass(frozen=True)
class Suspicion:
    """Why a node is avoided, and until when."""

    trial_ids: list[str]
    until: float


def why_final(
    earlier: Sequence[Failed], failure: Failed, retries: int, bad_nodes: Collection[str] = (), may_be_node: bool = False
) -> str | None:
    """Say why the trial is not to be tried again after ``failure``, or return ``None`` if it is.

    What happened on ``bad_nodes`` is not held against it. If its error ``may_be_node``'s, it gets a try elsewhere.
    """
    if failure.kind == REFUSAL:
        return "raytrack refused it, and would do so again"
    if failure.kind in (ERROR, KILLED) and retries == 0:
        return "it is allowed no retries"
    failures = [*_since_final(earlier), failure]
    if len(failures) >= max(_MOST_EVER, retries + 1):
        return f"it has failed {len(failures)} times"

    recent = _since_progress(failures)
    if _is_excused(failure, bad_nodes):
        excused = sum(_is_excused(other, bad_nodes) for other in recent)
        if excused >= _MOST_LOST:
            return f"its node failed it {excused} times, with no new checkpoint"
        return None
    recent = [other for other in recent if not _is_excused(other, bad_nodes)]
    if failure.kind == STALL:
        return _why_stall_is_final(recent, failure)

    before = [other for other in earlier if not _is_excused(other, bad_nodes)]
    repeats = sum(is_repeat(failure, other) for other in before)
    if repeats > int(may_be_node):
        return "it had the same error at the same step twice"
    return _why_out_of_retries(failures, recent, retries)


def is_repeat(failure: Failed, other: Failed) -> bool:
    """Tell whether two attempts had the same error at the same step. A signal from outside is no error."""
    if not failure.kind == other.kind == ERROR or _OUTAGE.search(failure.error):
        return False
    return failure.shown_step == other.shown_step and kind_of(failure.error) == kind_of(other.error)


def stalls_at(failures: Sequence[Failed], step: float) -> int:
    """Count the stalls that followed the report at Ray's ``step``."""
    return sum(failure.kind == STALL and failure.step == step for failure in failures)


def _why_stall_is_final(recent: list[Failed], failure: Failed) -> str | None:
    stalls = [other for other in recent if other.kind == STALL]
    here = sum(other.shown_step == failure.shown_step for other in stalls)
    has_had_long = here > 1 and (failure.silent or 0) >= _LONG_SECOND_STALL
    if here >= MOST_STALLS or has_had_long:
        return f"it stalled {here} times at the same step"
    if len(stalls) >= _MOST_STALLS_ANYWHERE:
        return f"it stalled {len(stalls)} times, with no new checkpoint"
    return None


def _why_out_of_retries(failures: list[Failed], recent: list[Failed], retries: int) -> str | None:
    limit = retries
    if retries < 0:
        limit = _MOST_UNLIMITED
    in_a_row = sum(other.kind in (ERROR, KILLED) for other in recent)
    if in_a_row > limit:
        return f"it failed {in_a_row} times, with no new checkpoint"
    errors = sum(other.kind == ERROR and other.global_step is None for other in failures)
    if errors > max(limit, _MOST_WITHOUT_OWN_COUNT):
        return f"it has had {errors} errors"
    return None


def _is_excused(failure: Failed, bad_nodes: Collection[str]) -> bool:
    return failure.kind == LOST or any(node in bad_nodes for node in failure.nodes)


def _since_final(failures: Sequence[Failed]) -> list[Failed]:
    """Leave out the failures whose account is closed, and those of older formats, which have no step."""
    open_failures: list[Failed] = []
    for failure in failures:
        if failure.final or failure.step is None:
            open_failures = []
        else:
            open_failures.append(failure)
    return open_failures


def _since_progress(failures: list[Failed]) -> list[Failed]:
    """Keep the failures since the trial last saved a further step."""
    furthest = None
    recent: list[Failed] = []
    for failure in failures:
        if failure.saved is not None and (furthest is None or failure.saved > furthest):
            furthest = failure.saved
            recent = []
        recent.append(failure)
    return recent


# Nodes.


def suspects(
    trials: Collection[TrialState], alive: Collection[str], newest: tuple[TrialState, Failed] | None = None
) -> dict[str, Suspicion]:
    """Find the nodes on which different trials have failed, while others got further on other nodes that are ``alive``.

    Doomed configs fail fast, and so follow each other onto one free node. So a trial that has had the same error on
    another node accuses none, and a suspect is only rested: a trial that then gets further there clears it.
    ``newest`` is a failure that its trial's journal does not have yet.
    """
    if len(alive) < 2:
        return {}
    sound = _sound_stays(trials)
    accusations: dict[str, dict[str, Failed]] = defaultdict(dict)
    for trial in trials:
        failures = trial.failures
        if newest and newest[0] is trial:
            failures = [*failures, newest[1]]
        for failure in failures:
            if not _may_accuse(failure, failures):
                continue
            for node in failure.nodes:
                if node in alive and _stands(failure, node, sound, alive):
                    accusations[node][trial.trial_id] = failure

    found = {}
    for node, by_trial in accusations.items():
        if len(by_trial) >= _ACCUSERS:
            doublings = min(len(by_trial) - _ACCUSERS, 10)
            rest = min(_REST_SECONDS * 2**doublings, _LONGEST_REST)
            found[node] = Suspicion(sorted(by_trial), max(failure.time for failure in by_trial.values()) + rest)
    return found


def may_be_node(trial: TrialState, failure: Failed, trials: Collection[TrialState], alive: Collection[str]) -> bool:
    """Tell whether a trial that has failed alike twice in a row on the same nodes deserves a try on others.

    It does if other nodes are doing better, and either these have yet to get any trial that far, or the trial
    could not even start there from a checkpoint that it has made.
    """
    if not (trial.failures and failure.nodes):
        return False
    before = trial.failures[-1]
    if set(before.nodes) != set(failure.nodes) or not is_repeat(failure, before):
        return False
    if not _may_accuse(failure, trial.failures):
        return False
    further = [stay for stay in _sound_stays(trials) if _passes(stay, failure)]
    if not any(_is_elsewhere(stay, failure.nodes, alive) for stay in further):
        return False
    is_unproven = not any(set(failure.nodes) <= set(stay.nodes) for stay in further)
    cannot_start = failure.saved is not None and not failure.reports
    return is_unproven or cannot_start


def nodes_to_leave(failures: Sequence[Failed]) -> list[str]:
    """Return the nodes that a trial's next attempt must not use, as it is that try on others."""
    if len(failures) > 1 and not failures[-1].final and is_repeat(failures[-1], failures[-2]):
        return failures[-1].nodes
    return []


def _may_accuse(failure: Failed, failures: Sequence[Failed]) -> bool:
    if failure.kind in (LOST, REFUSAL):
        return False
    for other in failures:
        is_elsewhere = other.nodes and set(other.nodes).isdisjoint(failure.nodes)
        if is_elsewhere and kind_of(other.error) == kind_of(failure.error):
            return False
    return True


def _stands(failure: Failed, node: str, sound: list[Stay], alive: Collection[str]) -> bool:
    """Tell whether attempts get further on other nodes, and none has on this one since."""
    further = [stay for stay in sound if _passes(stay, failure)]
    if any(node in stay.nodes and stay.last_seen > failure.time for stay in further):
        return False
    return any(_is_elsewhere(stay, [node], alive) for stay in further)


def _sound_stays(trials: Collection[TrialState]) -> list[Stay]:
    return [stay for trial in trials for stay in trial.stays if stay.reports and not stay.failed]


def _passes(stay: Stay, failure: Failed) -> bool:
    """Tell whether an attempt has made more reports than the failed one did."""
    return stay.reports > failure.reports


def _is_elsewhere(stay: Stay, nodes: Collection[str], alive: Collection[str]) -> bool:
    return bool(stay.nodes) and all(node in alive and node not in nodes for node in stay.nodes)
