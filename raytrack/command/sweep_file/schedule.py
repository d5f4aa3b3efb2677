"""Which trials a sweep file asks for, and the searcher and scheduler that run them."""

import itertools
from typing import Any

import raytrack
from raytrack.command.sweep_file import search
from raytrack.command.sweep_file.parameters import MOST_IN_A_GRID
from raytrack.command.sweep_file.reading import SweepFile
from raytrack.scheduling.ladder import NO_END
from raytrack.tune.schedulers.halving import CountedScheduler

_USUAL_TRIALS = 20  # W&B would go on for ever.
_RUNGS_SHOWN = 4


class Schedule:
    """``search`` has the arguments for ``TuneConfig``, and ``callbacks`` go in the ``RunConfig``."""

    def __init__(self, file: SweepFile) -> None:
        self.file, self.remarks = file, list(file.remarks)
        self.callbacks: list[Any] = []
        self._seed, self.search = search.seed_of(file.name), dict[str, Any]()
        metric, mode = str(file.objective.metric), file.objective.mode
        # A loss of 0 is no collapse.
        rule: dict[str, Any] = {"mode": mode, "target": file.target, "stop_experiment": file.target is not None}
        rule |= {} if mode == "max" and "pass" in metric else {"collapse": None}
        if file.flags.budget is not None and file.max_steps:
            # Finalists need a function that draws fresh rollouts, and a command has none.
            plan = raytrack.plan_sweep(file.flags.budget, file.max_steps, metric, finalists=0, seed=self._seed, **rule)
            self.trials = min(plan.num_samples, file.run_cap or plan.num_samples)
            self.search = {**plan, "num_samples": self.trials}
            self.remarks += str(plan).splitlines()
        else:
            self.trials = self._count()
            self.search = {"scheduler": self._scheduler(metric, rule)}
        self.search["scheduler"].metric_need = file.metric_need
        self.whole_grid = file.method == "grid" and self.trials == search.grid_size(file.parameters)
        if file.method != "plan" and not self.whole_grid:
            searcher = search.FileSearcher(file.parameters, file.method, self._seed, metric, mode)
            self.search |= {"search_alg": searcher, "num_samples": self.trials}

    def configs(self) -> list[dict[str, Any]]:
        if self.trials > MOST_IN_A_GRID:
            raise ValueError(f"--dry-run lists at most {MOST_IN_A_GRID:,} trials, and this sweep has {self.trials:,}")
        return list(itertools.islice(search.configs(self.file.parameters, self.file.method, self._seed), self.trials))

    def _count(self) -> int:
        file = self.file
        if file.method == "grid":
            return min(size := search.grid_size(file.parameters), file.run_cap or size)
        if file.run_cap is None:
            self.remarks.append(f"The file has no run_cap, so the sweep ends after {_USUAL_TRIALS} trials.")
        return file.run_cap or _USUAL_TRIALS

    def _scheduler(self, metric: str, rule: dict[str, Any]) -> Any:
        rungs, max_t = self.file.halving, self.file.max_steps or NO_END
        if rungs is None and max_t == NO_END:
            return raytrack.PassKScheduler(metric, **rule)
        if rungs is None:
            return raytrack.PassKHalvingScheduler(metric, max_t=max_t, grace_period=max_t, **rule)

        rule = rule | {"max_t": max_t, "reduction_factor": rungs.eta}
        share = f"1 in {rungs.eta:g} goes on, and at least two"
        if rungs.first_step is None:
            shown = ", ".join(map(str, rungs.validations[:_RUNGS_SHOWN]))
            if len(rungs.validations) > _RUNGS_SHOWN:
                shown += ", ..."
            self.remarks.append(f"Trials are compared at validation {shown} of {metric}, where {share}.")
            return CountedScheduler(metric, list(rungs.validations), **rule)
        self.remarks.append(f"Trials are first compared at step {rungs.first_step:g}, where {share}.")
        scheduler = raytrack.PassKHalvingScheduler(metric, grace_period=rungs.first_step, **rule)
        scheduler.expects_checkpoints = False
        return scheduler
