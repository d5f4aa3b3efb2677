"""What the driver does to trials' actors beyond Tune's own decisions."""

import time
from collections.abc import Callable
from typing import Any

import ray
from ray._private.state import state as cluster_state
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

_HELD = object()


def hold(controller: Any, trial: Trial, decide: Callable[[str], str | None]) -> None:
    """Put off the decision on the result being processed, until ``decide`` returns the one to carry out.

    Tune keeps a decision back while a trial is saving. It learns of a dead actor only through a task, so one is
    always under way.
    """

    def ping(trainable: Any) -> bool:
        time.sleep(0.02)
        return bool(getattr(trainable, "has_workers", True))

    def ask() -> None:
        controller._schedule_trial_task(
            trial, "execute", (ping,), on_result=answered, on_error=controller._trial_task_failure
        )

    def answered(trial: Trial, has_workers: bool) -> None:
        # The next step of a trial whose workers have failed raises their error.
        decision = (
            decide(controller._cached_trial_decisions[trial.trial_id]) if has_workers else TrialScheduler.CONTINUE
        )
        if decision is None:
            return ask()
        trial.temporary_state.saving_to = None
        del controller._cached_trial_decisions[trial.trial_id]
        controller._execute_action(trial, decision, after_save=True)

    trial.temporary_state.saving_to = _HELD
    controller._cached_trial_decisions.pop(trial.trial_id, None)
    ask()


def holders(controller: Any) -> dict[Trial, Any]:
    """The trials that hold their resources, each with its placement group. Some have yet to start."""
    live = controller._actor_manager._live_actors_to_ray_actors_resources
    trials = controller._actor_to_trial
    return {trials[actor]: resources.placement_group for actor, (_, resources) in live.items() if actor in trials}


def on_draining_nodes(controller: Any) -> list[Trial]:
    """``ray.nodes()`` does not show a drain."""
    if not (draining := cluster_state.get_draining_nodes()):
        return []
    tables = {trial: ray.util.placement_group_table(group) for trial, group in holders(controller).items()}
    return [
        trial for trial, table in tables.items() if draining.keys() & {*table.get("bundles_to_node_id", {}).values()}
    ]


def requeue(controller: Any, trial: Trial) -> None:
    """As for a retry. A scheduler that did not pause a trial would not know to start it again."""
    controller._set_trial_status(trial, Trial.PENDING)


def drop_idle(controller: Any) -> None:
    """End the actors that ``reuse_actors`` has kept for the next trial."""
    controller._cleanup_cached_actors(force_all=True)


def kill_all(controller: Any) -> None:
    """Tune gives an actor that is in the middle of a step 15 s to end."""
    for actor, _ in controller._actor_manager._live_actors_to_ray_actors_resources.values():
        ray.kill(actor)


def add_last_callback(controller: Any, callback: Any) -> None:
    controller._callbacks._callbacks.append(callback)


def unplaced(controller: Any) -> bool:
    """Whether a pending trial has no resources yet."""
    return bool(controller._pending_trials) and not controller._pending_trials <= holders(controller).keys()


def look_past_starting(controller: Any) -> None:
    """With a searcher Ray allows one pending trial. Let those whose actors are starting not count."""
    controller.update_max_pending_trials()
    controller._max_pending_trials += len(controller._pending_trials & holders(controller).keys())


def are_reused(controller: Any) -> bool:
    return bool(getattr(controller, "_reuse_actors", False))


def has_idle(controller: Any) -> bool:
    return bool(controller._actor_cache.num_cached_objects)


def save(controller: Any, trial: Trial) -> None:
    controller._schedule_trial_save(trial)


def carry_out(controller: Any, trial: Trial, action: str) -> None:
    """For a trial whose last result Tune was told to do nothing about, and which has saved since."""
    if action == TrialScheduler.STOP:
        trial.run_metadata.last_result["done"] = True
    controller._execute_action(trial, action, after_save=True)
