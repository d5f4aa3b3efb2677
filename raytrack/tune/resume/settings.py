"""Apply the arguments of a resumed ``tune.run``. Ray keeps those of the first run, and ignores the new ones.

An argument that is left at its default counts as unchanged, as Ray's docs let a resume leave them all out.
"""

import copy
import zlib
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.search.sample import Domain
from ray.tune.stopper import FunctionStopper, NoopStopper

from raytrack._log import logger
from raytrack._ray import search, trials
from raytrack.engine.events import SessionBegan
from raytrack.engine.rows import Row
from raytrack.metrics.shape import flatten, is_plain
from raytrack.tune.resume import constants, grids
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
        self.given: Row = experiments[0].spec if experiments[0] else {}
        own = experiments[0] and experiments[0].stopper
        self.stopper = _described(own) if own else previous.stopper if previous and run.resume_config else None
        self._applied = False

    @property
    def in_force(self) -> Row:
        """The spec that the searcher makes trials from."""
        return search.spec_of(self._run.search.inner) or self.given

    @property
    def space(self) -> Row | None:
        """The search space, if it can be stored without pickle."""
        return self.in_force.get("config") if is_plain(self.in_force.get("config")) else None

    def apply(self, samples: bool = True) -> None:
        """Call it once Ray's snapshot is restored. What cannot be applied is refused before anything changes."""
        run, controller, old, new = self._run, self._run.controller, self.in_force, self.given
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
        if limit := run.arguments["max_concurrent_trials"]:
            (run.search.limiter or run.search.inner).max_concurrent = limit
        if not run.halts:
            search.reopen(run.search.inner)
        self._applied = True
        for trial in run.trials.values():
            self.apply_to(trial)

    def apply_to(self, trial: Trial) -> None:
        """Also for each new trial, as Ray's generator has a copy of the old settings for the rest of a grid."""
        if self._applied:
            spec = self.in_force
            trials.set_checkpoint_config(trial, spec["checkpoint_config"])
            trial.max_failures = spec["max_failures"]
            if is_plain(spec["stop"]) and not any("grid_search" in name for name in flatten(spec["stop"])):
                trial.stopping_criterion = spec["stop"]
            trial.invalidate_json_state()

    def apply_to_new(self, trial: Trial) -> None:
        self.apply_to(trial)
        if self._applied and (resources := self._run.arguments.get("resources_per_trial")):
            trial.update_resources(resources)

    def _grow(self, spec: Row, space: Row) -> None:
        if obstacle := grids.obstacle(self._run, {**spec, "config": space}):
            raise ValueError(
                f"a resume cannot change this sweep's grid, as {obstacle}. Resume with the old values, and use "
                "`raytrack add`. Nothing was changed."
            )
        before, spec["config"] = self._run.search.total_samples, space
        grids.run_the_rest(self._run, spec)
        logger.info(f"This resume grows the grid from {before} to {self._run.search.total_samples} trials.")

    def _check_space(self, old: Row, new: Row) -> None:
        if not new:
            return
        before, now = _shown_space(old), _shown_space(new)
        changed = [name for name in {**before, **now} if before.get(name) != now.get(name)]
        for name in changed:
            if any(str(side.get(name)).startswith("tune.") for side in (before, now)) or name.endswith("grid_search"):
                raise refusal(
                    f"the search space of {name.removesuffix('/grid_search')!r}", before.get(name), now.get(name)
                )
        if changed:
            name = changed[0]
            raise refusal(f"the config's {name!r}", before.get(name, "nothing"), now.get(name, "nothing"))
        for change in constants.changed_objects(self._run, new):
            raise refusal(f"the config's {change.name!r}", change.before, change.now)

    def _set_samples(self, old: Row, samples: int) -> None:
        if samples in (1, before := old["num_samples"]):
            return
        if samples < before or not search.set_samples(self._run.search.inner, old, samples):
            raise refusal("num_samples", before, samples)
        logger.info(f"This resume changes num_samples from {before} to {samples}.")

    def _set_stopper(self) -> None:
        """The same stopper keeps what it has seen, and a time budget what it has spent."""
        run, own = self._run, self._experiment.stopper
        stored = run.controller.stopper.inner
        if own is None or own is stored:
            return
        if self._previous and self._previous.stopper:
            changed = self._previous.stopper != self.stopper
        else:
            changed = isinstance(stored, NoopStopper) or _limits(stored) != _limits(own)
        if changed:
            logger.info("This resume changes the stopper or time_budget_s. The new one starts afresh.")
            run.wrap_stopper(own)


def _merged(old: Any, new: Any, complete: bool) -> Any:
    """A config that sets a score but no limit lifts the limit. One that sets a limit but no score keeps the score."""
    config = copy.copy(new if complete else old)
    if not complete:
        if new.checkpoint_score_attribute or new.checkpoint_score_order == "min":
            config.checkpoint_score_order = new.checkpoint_score_order
        if new.checkpoint_score_attribute or new.num_to_keep:
            config.num_to_keep = new.num_to_keep
        elif old.num_to_keep:
            logger.info(f"num_to_keep={old.num_to_keep} of the earlier run stays in force.")
        for name in ("checkpoint_score_attribute", "checkpoint_frequency", "checkpoint_at_end"):
            setattr(config, name, getattr(new, name) or getattr(old, name))
    for name, value in vars(config).items():
        if value != vars(old).get(name, value):
            logger.info(f"This resume changes {name} from {vars(old)[name]!r} to {value!r}.")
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


def _limits(stopper: Any) -> list[tuple[str, object]]:
    return [(type(one).__name__, search.limit_of(one)) for one in search.stoppers_in(stopper)]


def _described(stopper: Any) -> str:
    """What tells a stopper that has seen nothing yet from another: its class, its plain fields and its function."""
    parts = []
    for one in search.stoppers_in(stopper):
        fields = {name: value for name, value in vars(one).items() if isinstance(value, int | float | str)}
        functions = [value for value in vars(one).values() if hasattr(value, "__code__")]
        for function in functions if isinstance(one, FunctionStopper) else ():
            code, held = function.__code__, [cell.cell_contents for cell in function.__closure__ or ()]
            constants = [value for value in (*code.co_consts, *held) if isinstance(value, int | float | str)]
            fields["function"] = zlib.crc32(code.co_code + ascii(constants).encode())
        parts.append(f"{type(one).__name__}{fields}")
    return ", ".join(parts)
