"""The private state of Tune's two trial generators, and of its stoppers and schedulers."""

from collections.abc import Iterator
from typing import Any

import ray
from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator, SearchGenerator
from ray.tune.search.variant_generator import generate_variants
from ray.tune.stopper import CombinedStopper, ExperimentPlateauStopper, TrialPlateauStopper


def spec_of(search: Any) -> dict[str, Any] | None:
    """Return the spec that a generator makes trials from, as a resume has restored it."""
    if isinstance(search, BasicVariantGenerator) and search._iterators:
        return search._iterators[-1].unresolved_spec
    if isinstance(search, SearchGenerator):
        experiment = search.get_state()["experiment"]
        if experiment:
            return experiment.spec
    return None


def set_samples(search: Any, spec: dict[str, Any], samples: int) -> bool:
    """Change a generator's ``num_samples``. Returns False if that cannot be done."""
    before = spec["num_samples"]
    if isinstance(search, BasicVariantGenerator):
        if search._iterators[-1].num_points_to_evaluate or search._total_samples % before:
            return False
        search._iterators[-1].num_samples_left += samples - before
        search._total_samples = search._total_samples // before * samples
    elif isinstance(search, SearchGenerator):
        _change_state(search, total_samples=samples)
    else:
        return False
    spec["num_samples"] = samples
    return True


def has_points(search: BasicVariantGenerator) -> bool:
    return bool(search._iterators[-1].num_points_to_evaluate)


def variants_of(search: BasicVariantGenerator, spec: dict[str, Any]) -> Iterator[Any]:
    """The chosen values and the spec of each trial, drawn as the generator would."""
    iterator = search._iterators[-1]
    for _ in range(spec["num_samples"]):
        yield from generate_variants(spec, iterator.constant_grid_search, iterator.random_state)


def set_variants(search: BasicVariantGenerator, made: list[Trial], rest: list[Any]) -> None:
    """Have the generator make the variants in ``rest`` and no others, numbered after the trials ``made``."""
    from ray.tune.search.basic_variant import _VariantIterator

    iterator = search._iterators[-1]
    numbers = (trial.experiment_tag.partition("_")[0] for trial in made)
    iterator.variants = _VariantIterator(rest)
    iterator.num_samples_left = 0
    iterator.counter = max((int(number) + 1 for number in numbers if number.isdigit()), default=len(made))
    search._total_samples = len(made) + len(rest)
    search.set_state({})  # A generator that is spent has let go of its iterators, and this gives them back.


def start_over(search: BasicVariantGenerator, experiments: Any) -> None:
    search._iterators = []
    search._trial_generator = []
    search._total_samples = 0
    search.add_configurations(experiments)


def reopen(search: Any) -> None:
    """Undo the mark of being finished by which Ray halts a sweep. A generator that is spent sets it again."""
    if isinstance(search, BasicVariantGenerator):
        search._finished = False
    elif isinstance(search, SearchGenerator):
        _change_state(search, finished=False)


def set_made(search: Any, count: int) -> None:
    if isinstance(search, SearchGenerator):
        _change_state(search, counter=count)


def _change_state(search: SearchGenerator, **changes: Any) -> None:
    search.set_state(search.get_state() | changes)


def counted_by(limiter: Any) -> set[str]:
    """The trials that count against ``max_concurrent_trials``."""
    if isinstance(limiter, BasicVariantGenerator):
        return limiter._live_trials
    return limiter.live_trials


def make_trial(spec: dict[str, Any], trial_id: str, tag: str) -> Trial:
    """Make a trial from an ``Experiment``'s spec, as the generators do."""
    return Trial(
        spec["run"],
        config=spec["config"],
        trial_id=trial_id,
        experiment_tag=tag,
        storage=spec["storage"],
        placement_group_factory=spec["resources_per_trial"] or None,
        stopping_criterion=spec["stop"],
        checkpoint_config=spec["checkpoint_config"],
        export_formats=spec["export_formats"],
        restore_path=spec["restore"],
        trial_name_creator=spec["trial_name_creator"],
        trial_dirname_creator=spec["trial_dirname_creator"],
        log_to_file=spec["log_to_file"],
        max_failures=spec["max_failures"],
    )


def stoppers_in(stopper: Any) -> list[Any]:
    if isinstance(stopper, CombinedStopper):
        return [inner for part in stopper._stoppers for inner in stoppers_in(part)]
    return [stopper]


def metrics_of_stopper(stopper: Any) -> list[str]:
    if isinstance(stopper, TrialPlateauStopper | ExperimentPlateauStopper):
        return [stopper._metric]
    return []


def limit_of(stopper: Any) -> float | None:
    return getattr(stopper, "_timeout_seconds", None)


def base_of(scheduler: Any) -> Any:
    """``ResourceChangingScheduler`` wraps the real one."""
    return getattr(scheduler, "_base_scheduler", scheduler)


def mode_of(owner: Any) -> Any:
    """The mode of one of Ray's schedulers or searchers, if it has one."""
    return getattr(owner, "_mode", None)


def max_t_of(scheduler: Any) -> dict[str, Any]:
    """The ``max_t`` and ``time_attr`` of ASHA or HyperBand."""
    max_t = getattr(scheduler, "_max_t", None) or getattr(scheduler, "_max_t_attr", None)
    if not max_t:
        return {}
    return {"max_t": max_t, "time_attr": getattr(scheduler, "_time_attr", "training_iteration")}


def offered_by_pbt(scheduler: Any) -> set[str]:
    """Collect the paths of the checkpoints that PBT has noted for other trials to clone. It tells no manager."""
    paths = set()
    for trial, state in scheduler._trial_state.items():
        checkpoint = _once_saved(state.last_checkpoint)
        if checkpoint is not None and not trial.is_finished():
            paths.add(checkpoint.path)
    return paths


def _once_saved(noted: Any) -> Any:
    """Return the checkpoint that PBT has noted, which it may hold as the future of a save."""
    future = getattr(noted, "future", None)
    if future is None:
        return noted
    ready, _ = ray.wait([future], timeout=0)
    if not ready:
        return None  # That save is for its trial's newest checkpoint, which stays anyway.
    saved = noted.resolve()
    if not saved:
        return None
    return saved.checkpoint
