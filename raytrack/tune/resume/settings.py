"""Apply the arguments of a resumed ``tune.run``. Ray keeps those of the first run, and ignores the new ones.

An argument that is left at its default counts as unchanged, as Ray's docs let a resume leave them all out.
"""

import copy
from typing import Any

from ray.tune import CheckpointConfig
from ray.tune.experiment import Trial
from ray.tune.search.sample import Domain
from ray.tune.stopper import NoopStopper

from raytrack._log import logger
from raytrack._ray import search, trials
from raytrack.engine.events import SessionBegan
from raytrack.engine.rows import Row
from raytrack.metrics.shape import flatten, is_plain
from raytrack.tune.resume import constants, grids, stoppers
from raytrack.tune.run import Restart, TuneRun

_FIXED = ("restore", "export_formats", "log_to_file")


class Settings:
    def __init__(self, run: TuneRun, previous: SessionBegan | None) -> None:
        experiments = run.arguments.get("experiments") or [None]
        if len(experiments) > 1:
            raise ValueError(
                f"TrackingCallback tracks one experiment, and this call runs {len(experiments)} at once. Give each a "
                "call of its own, or pass concurrent=False to run_experiments."
            )
        self._run = run
        self._previous = previous
        self._experiment = experiments[0]
        self.given: Row = {}  # The spec that this call of ``tune.run`` was given.
        if self._experiment:
            self.given = self._experiment.spec
        self.stopper: str | None = None  # The description of the one in force.
        if self._experiment and self._experiment.stopper:
            self.stopper = stoppers.describe(self._experiment.stopper)
        elif previous and run.resume_config:
            self.stopper = previous.stopper
        self._applied = False

    @property
    def in_force(self) -> Row:
        """The spec that the searcher makes trials from."""
        return search.spec_of(self._run.search.inner) or self.given

    @property
    def space(self) -> Row | None:
        """The search space, if it can be stored without pickle."""
        space = self.in_force.get("config")
        if not is_plain(space):
            return None
        return space

    def apply(self, samples: bool = True) -> None:
        """Bring the restored sweep and its trials under the resume's settings, or refuse them.

        Call it once Ray's snapshot is restored. With ``samples=False``, ``num_samples`` is left to the caller.
        """
        run = self._run
        controller = self._run.controller
        old = self.in_force
        new = self.given
        if not new:
            return
        space = grids.grown(old["config"], new["config"])
        self._check_space(space, new["config"])
        if samples:
            self._set_samples(old, new["num_samples"])
        if _shown_space(space) != _shown_space(old["config"]):
            self._grow(old, space)
        for name in _FIXED:
            if new[name] and new[name] != (None, None) and new[name] != old[name]:
                raise refusal(name, old[name], new[name])
        for name in ("max_failures", "stop", "resources_per_trial"):
            if new[name] and new[name] != old[name]:
                logger.info(f"This resume changes {name} from {old[name]!r} to {new[name]!r}.")
                old[name] = new[name]
        complete = isinstance(run.resume_config, Restart)
        old["checkpoint_config"] = _merged(controller.checkpoint_config, new["checkpoint_config"], complete)
        self._set_stopper()

        controller.set_arguments(
            old["checkpoint_config"], run.arguments["fail_fast"], run.arguments["max_concurrent_trials"]
        )
        limit = run.arguments["max_concurrent_trials"]
        if limit:
            limiter = run.search.limiter or run.search.inner
            limiter.max_concurrent = limit
        if not run.halts:
            search.reopen(run.search.inner)
        self._applied = True
        for trial in run.trials.values():
            self.apply_to(trial)

    def apply_to(self, trial: Trial) -> None:
        """Set a trial's own copy of the settings. Ray's generator has the old ones for the rest of a grid, too."""
        if self._applied:
            spec = self.in_force
            trials.set_checkpoint_config(trial, spec["checkpoint_config"])
            trial.max_failures = spec["max_failures"]
            if is_plain(spec["stop"]) and not any("grid_search" in name for name in flatten(spec["stop"])):
                trial.stopping_criterion = spec["stop"]
            trial.invalidate_json_state()

    def apply_to_new(self, trial: Trial) -> None:
        self.apply_to(trial)
        resources = self._run.arguments.get("resources_per_trial")
        if self._applied and resources:
            trial.update_resources(resources)

    def _grow(self, spec: Row, space: Row) -> None:
        obstacle = grids.obstacle(self._run, {**spec, "config": space})
        if obstacle:
            raise ValueError(
                f"a resume cannot change this sweep's grid, as {obstacle}. Resume with the old values, and use "
                "`raytrack add`. Nothing was changed."
            )
        before = self._run.search.total_samples
        spec["config"] = space
        grids.run_the_rest(self._run, spec)
        logger.info(f"This resume grows the grid from {before} to {self._run.search.total_samples} trials.")

    def _check_space(self, old: Row, new: Row) -> None:
        """Refuse any difference between the two search spaces. A changed distribution is named before a constant."""
        if not new:
            return
        before = _shown_space(old)
        now = _shown_space(new)
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        for name in changed:
            is_distribution = any(str(side.get(name)).startswith("tune.") for side in (before, now))
            if is_distribution or name.endswith("grid_search"):
                raise refusal(
                    f"the search space of {name.removesuffix('/grid_search')!r}", before.get(name), now.get(name)
                )
        if changed:
            name = changed[0]
            raise refusal(f"the config's {name!r}", before.get(name, "nothing"), now.get(name, "nothing"))
        change = next(constants.changed_objects(self._run, new), None)
        if change:
            raise refusal(f"the config's {change.name!r}", change.before, change.now)

    def _set_samples(self, old: Row, samples: int) -> None:
        before = old["num_samples"]
        if samples in (1, before):
            return
        if samples < before or not search.set_samples(self._run.search.inner, old, samples):
            raise refusal("num_samples", before, samples)
        logger.info(f"This resume changes num_samples from {before} to {samples}.")

    def _set_stopper(self) -> None:
        """Replace the stopper only if it has changed, so that it keeps what it has seen, or a budget has spent."""
        run = self._run
        stopper = self._experiment.stopper
        stored = run.controller.stopper.inner
        if stopper is None or stopper is stored:
            return
        if self._previous and self._previous.stopper:
            changed = self._previous.stopper != self.stopper
        else:
            changed = isinstance(stored, NoopStopper) or stoppers.limits(stored) != stoppers.limits(stopper)
        if changed:
            logger.info("This resume changes the stopper or time_budget_s. The new one starts afresh.")
            run.wrap_stopper(stopper)


def _merged(old: CheckpointConfig, new: CheckpointConfig, complete: bool) -> CheckpointConfig:
    """Return the checkpoint config of a resume, and log what changes. A ``complete`` one takes nothing of the old."""
    config = copy.copy(new)
    if not complete:
        config = _laid_over(old, new)
    for name, value in vars(config).items():
        if value != vars(old).get(name, value):
            logger.info(f"This resume changes {name} from {vars(old)[name]!r} to {value!r}.")
    return config


def _laid_over(old: CheckpointConfig, new: CheckpointConfig) -> CheckpointConfig:
    """Lay what ``new`` sets over ``old``. A score with no limit lifts the limit; a limit alone keeps the score."""
    config = copy.copy(old)
    if new.checkpoint_score_attribute or new.checkpoint_score_order == "min":
        config.checkpoint_score_order = new.checkpoint_score_order
    if new.checkpoint_score_attribute or new.num_to_keep:
        config.num_to_keep = new.num_to_keep
    elif old.num_to_keep:
        logger.info(f"num_to_keep={old.num_to_keep} of the earlier run stays in force.")
    for name in ("checkpoint_score_attribute", "checkpoint_frequency", "checkpoint_at_end"):
        setattr(config, name, getattr(new, name) or getattr(old, name))
    return config


def refusal(name: str, old: object, new: object) -> ValueError:
    return ValueError(
        f"a resume cannot change {name} from {old!s:.200} to {new!s:.200}. Resume with the old value, or start an "
        "experiment of another name. Nothing was changed."
    )


def _shown_space(space: Row) -> dict[str, str]:
    return {name: _shown(value) for name, value in flatten(space).items()}


def _shown(value: Any) -> str:
    if isinstance(value, Domain):
        return f"tune.{type(value).__name__}{value.domain_str}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, dict):
        return str(sorted(_shown_space(value).items()))
    return constants.shown(value)
