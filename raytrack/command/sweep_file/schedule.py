"""Choose the scheduler, the searcher and the number of trials that a sweep file asks for. ``tuner.py`` uses them."""

import itertools
from typing import Any

import raytrack
from raytrack.command.sweep_file import search
from raytrack.command.sweep_file.early_terminate import Rungs
from raytrack.command.sweep_file.parameters import MOST_IN_A_GRID
from raytrack.command.sweep_file.reading import SweepFile
from raytrack.scheduling.judge import Judge
from raytrack.scheduling.ladder import NO_END
from raytrack.tune.schedulers.halving import CountedScheduler

_USUAL_TRIALS = 20  # W&B would go on for ever.
_RUNGS_SHOWN = 4


class Schedule:
    """How a sweep file's trials are made and stopped.

    Attributes:
        trials: How many there will be.
        whole_grid: Whether they are all of a grid. Ray's own searcher then makes them.
        tune_arguments: The scheduler, and any searcher with its number of trials, for ``TuneConfig``.
        remarks: What the user should be told before the sweep starts.
    """

    def __init__(self, file: SweepFile) -> None:
        self.file = file
        self.remarks = list(file.remarks)
        self._seed = search.seed_of(file.name)
        self._metric = str(file.objective.metric)
        self.whole_grid = False
        self.tune_arguments: dict[str, Any] = {}
        if file.method == "plan":
            self._follow_plan()
        else:
            self._follow_method()
        self.scheduler.metric_need = file.metric_need

    @property
    def scheduler(self) -> Judge:
        scheduler: Judge = self.tune_arguments["scheduler"]
        return scheduler

    def configs(self) -> list[dict[str, Any]]:
        """List the configs for a dry run."""
        if self.trials > MOST_IN_A_GRID:
            raise ValueError(f"--dry-run lists at most {MOST_IN_A_GRID:,} trials, and this sweep has {self.trials:,}")
        configs = search.configs(self.file.parameters, self.file.method, self._seed)
        return list(itertools.islice(configs, self.trials))

    def _follow_plan(self) -> None:
        file = self.file
        assert file.flags.budget is not None and file.max_steps is not None
        # Finalists need a function that draws fresh rollouts, and a command has none.
        plan = raytrack.plan_sweep(
            file.flags.budget, file.max_steps, self._metric, finalists=0, seed=self._seed, **self._stopping_options()
        )
        self.trials: int = min(plan.num_samples, file.run_cap or plan.num_samples)
        self.tune_arguments = {**plan, "num_samples": self.trials}
        self.remarks += str(plan).splitlines()

    def _follow_method(self) -> None:
        file = self.file
        if file.method == "grid":
            grid_size = search.grid_size(file.parameters)
            self.trials = min(grid_size, file.run_cap or grid_size)
            self.whole_grid = self.trials == grid_size
        elif file.run_cap is None:
            self.trials = _USUAL_TRIALS
            self.remarks.append(f"The file has no run_cap, so the sweep ends after {_USUAL_TRIALS} trials.")
        else:
            self.trials = file.run_cap

        self.tune_arguments["scheduler"] = self._make_scheduler()
        if not self.whole_grid:
            searcher = search.FileSearcher(file.parameters, file.method, self._seed, self._metric, file.objective.mode)
            self.tune_arguments["search_alg"] = searcher
            self.tune_arguments["num_samples"] = self.trials

    def _stopping_options(self) -> dict[str, Any]:
        """Return the options for stopping a trial by its own scores, which every scheduler and the plan take."""
        mode = self.file.objective.mode
        target = self.file.target
        options: dict[str, Any] = {"mode": mode, "target": target, "stop_experiment": target is not None}
        is_pass_rate = mode == "max" and "pass" in self._metric
        if not is_pass_rate:
            options["collapse"] = None  # A loss of 0 is no collapse.
        return options

    def _make_scheduler(self) -> Judge:
        max_t = self.file.max_steps or NO_END
        if self.file.halving is not None:
            return self._make_halving_scheduler(self.file.halving, max_t)
        options = self._stopping_options()
        if max_t == NO_END:
            return raytrack.PassKScheduler(self._metric, **options)
        # With its first rung at the end, it only ends the trials there.
        return raytrack.PassKHalvingScheduler(self._metric, max_t=max_t, grace_period=max_t, **options)

    def _make_halving_scheduler(self, rungs: Rungs, max_t: float) -> Judge:
        options = self._stopping_options()
        options.update(max_t=max_t, reduction_factor=rungs.eta)
        share = f"1 in {rungs.eta:g} goes on, and at least two"
        if rungs.first_step is None:
            shown = ", ".join(map(str, rungs.validations[:_RUNGS_SHOWN]))
            if len(rungs.validations) > _RUNGS_SHOWN:
                shown += ", ..."
            self.remarks.append(f"Trials are compared at validation {shown} of {self._metric}, where {share}.")
            return CountedScheduler(self._metric, list(rungs.validations), **options)

        self.remarks.append(f"Trials are first compared at step {rungs.first_step:g}, where {share}.")
        scheduler = raytrack.PassKHalvingScheduler(self._metric, grace_period=rungs.first_step, **options)
        scheduler.expects_checkpoints = False
        return scheduler
