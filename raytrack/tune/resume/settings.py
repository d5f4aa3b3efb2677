"""Apply the arguments of a resumed ``tune.run``. Ray keeps those of the first run, and ignores the new ones.

``rules.py`` says what may change. ``open_session`` applies it before it stores anything, so a refusal changes nothing.
"""

from dataclasses import asdict

from ray.tune.experiment import Trial

from raytrack._log import logger
from raytrack._ray import search, trials
from raytrack.engine.events import SessionBegan, Started
from raytrack.engine.rows import Row
from raytrack.engine.trial import TrialState
from raytrack.metrics.shape import flatten, is_plain
from raytrack.results.stored_sweep import is_by_command
from raytrack.results.stored_trial import StoredTrial
from raytrack.tune.resume import comparing, grids, rules
from raytrack.tune.run import Restart, TuneRun
from raytrack.tune.schedulers.halving import PassKHalvingScheduler, PlannedScheduler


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
        self._is_restart = isinstance(run.resume_config, Restart)
        self._experiment = experiments[0]
        self.given: Row = {}  # The spec that this call of ``tune.run`` was given.
        if self._experiment:
            self.given = self._experiment.spec
        self.stopper: str | None = None  # The description of the one in force.
        if self._experiment and self._experiment.stopper:
            self.stopper = comparing.describe_stopper(self._experiment.stopper)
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

    def apply(self, sessions: list[SessionBegan]) -> None:
        """Bring the restored sweep and its trials under the resume's settings, or refuse them.

        Call it once Ray's snapshot is restored.
        """
        scheduler = self._run.scheduler
        before = _last_scheduler(sessions)
        if before is not None and "budget" in before and isinstance(scheduler, PlannedScheduler):
            self._apply_arguments(with_samples=False)
            self._extend_plan(scheduler, before)
        else:
            self._apply_arguments(with_samples=True)

        now = comparing.describe_scheduler(scheduler)
        if before is None or "max_t" not in now:
            return
        if isinstance(scheduler, PassKHalvingScheduler):
            self._check_halving(scheduler, before, now)
        else:
            ended = [trial for trial in self._run.trials.values() if trial.is_finished()]
            rules.check_rays_max_t(before, now, [trial.last_result for trial in ended])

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

    def _apply_arguments(self, with_samples: bool) -> None:
        run = self._run
        spec = self.in_force
        if not self.given:
            return
        space = rules.space(spec["config"], self.given["config"])
        self._check_objects()
        if with_samples:
            self._set_samples(spec)
        if comparing.describe_space(space) != comparing.describe_space(spec["config"]):
            self._grow(spec, space)
        for name, value in rules.replacements(spec, self.given, self._is_restart).items():
            _say_changed(name, spec[name], value)
            spec[name] = value
        self._set_checkpoint_config(spec)
        if rules.replaces_stopper(run.controller.stopper.inner, self._experiment.stopper, self._previous):
            logger.info("This resume changes the stopper or time_budget_s. The new one starts afresh.")
            run.wrap_stopper(self._experiment.stopper)

        limit = run.arguments["max_concurrent_trials"]
        run.controller.set_arguments(spec["checkpoint_config"], run.arguments["fail_fast"], limit)
        if limit:
            limiter = run.search.limiter or run.search.inner
            limiter.max_concurrent = limit
        if not run.halts:
            search.reopen(run.search.inner)
        self._applied = True
        for trial in run.trials.values():
            self.apply_to(trial)

    def _check_objects(self) -> None:
        """Compare the constant objects of the first trial that has begun with what they were then."""
        names = comparing.objects_in(self.given["config"])
        if not names:
            return
        for trial in self._run.search.made.values():
            events = StoredTrial(trials.folder_of(trial)).all_events()
            starts = [event for event in events if isinstance(event, Started)]
            if starts:
                rules.check_objects(names, starts[0].config, starts[-1].config, trial.config)
                return

    def _set_samples(self, spec: Row) -> None:
        before = spec["num_samples"]
        samples = rules.samples(before, self.given["num_samples"])
        if samples == before:
            return
        if not search.set_samples(self._run.search.inner, spec, samples):
            raise rules.refusal("num_samples", before, samples)
        _say_changed("num_samples", before, samples)

    def _grow(self, spec: Row, space: Row) -> None:
        rules.check_growth(grids.obstacle(self._run, {**spec, "config": space}))
        before = self._run.search.total_samples
        spec["config"] = space
        grids.run_the_rest(self._run, spec)
        logger.info(f"This resume grows the grid from {before} to {self._run.search.total_samples} trials.")

    def _set_checkpoint_config(self, spec: Row) -> None:
        old = self._run.controller.checkpoint_config
        given = self.given["checkpoint_config"]
        config = rules.checkpoint_config(old, given, self._is_restart)
        if config.num_to_keep and not given.num_to_keep:
            logger.info(f"num_to_keep={config.num_to_keep} of the earlier run stays in force.")
        for name, value in vars(config).items():
            if value != vars(old).get(name, value):
                _say_changed(name, vars(old)[name], value)
        spec["checkpoint_config"] = config

    def _extend_plan(self, scheduler: PlannedScheduler, before: Row) -> None:
        """Have ``plan_sweep``'s scheduler go on from the stored plan. It then says how many trials there are."""
        samples = rules.samples_of_plan(before["trials"], self.given.get("num_samples", 1), scheduler.trials)
        scheduler.continue_from(before, samples)
        search.set_samples(self._run.search.inner, self.in_force, scheduler.trials)
        for trial in self._run.trials.values():
            trials.send_plan(trial, asdict(scheduler.plan()))

    def _check_halving(self, scheduler: PassKHalvingScheduler, before: Row, now: Row) -> None:
        run = self._run
        changed = rules.changed_settings(before, now)
        if not changed:
            return
        words = rules.OF_A_TUNER
        if is_by_command(run.folder):
            words = rules.OF_THE_COMMAND
        folders = [trials.folder_of(trial) for trial in run.trials.values()]
        states = [stored.state for stored in run.folder.each(StoredTrial, folders)]

        rules.check_rungs(before, now, states, words)
        if now["max_t"] > before["max_t"]:
            leaders = [state for state in states if scheduler.outgrows(state)]
            if self._is_over(states):
                rules.check_some_go_on(before, now, leaders, words)
            for state in leaders:
                if state.latest is None:
                    logger.warning(
                        f"Trial {state.trial_id} has no checkpoint, so it cannot go on to the new {words.max_t}."
                    )
        for name in changed:
            _say_changed(f"the scheduler's {name}", before[name], now[name])

    def _is_over(self, states: list[TrialState]) -> bool:
        """Whether every trial has been made, and has finished."""
        if self._run.search.total_samples > len(self._run.search.made):
            return False
        return all(state.state == "finished" for state in states)


def _last_scheduler(sessions: list[SessionBegan]) -> Row | None:
    """Find the newest scheduler with a ``max_t``, since the sweep's last fresh start."""
    for session in reversed(sessions):
        if "max_t" in session.scheduler:
            return session.scheduler
        if not session.resumed:
            break
    return None


def _say_changed(name: str, old: object, new: object) -> None:
    logger.info(f"This resume changes {name} from {old!r} to {new!r}.")
