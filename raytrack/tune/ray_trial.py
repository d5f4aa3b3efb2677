"""Show one of Tune's trials to the driver, as a ``ports.Trial``. ``TuneRun`` makes one for each trial."""

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from raytrack._ray import trials
from raytrack._ray.controller import Controller
from raytrack.engine.attempt import Order
from raytrack.engine.rows import Row
from raytrack.results.listed import RAY_STATES
from raytrack.store.requests import ADDED_ID

ACTIONS = {Order.CONTINUE: TrialScheduler.CONTINUE, Order.PAUSE: TrialScheduler.PAUSE, Order.STOP: TrialScheduler.STOP}
_STATUS = {state: status for status, state in RAY_STATES.items()}


class RayTrial:
    """A trial as the driver sees it. ``ports.Trial`` says what each member means."""

    def __init__(self, trial: Trial, controller: Controller) -> None:
        self.ray = trial
        self.id = trial.trial_id
        self._controller = controller
        self.is_class = not trials.is_function(trial)
        self.request: str | None = None
        if ADDED_ID.fullmatch(trial.experiment_tag or ""):
            self.request = trial.experiment_tag

    @property
    def key(self) -> str:
        return trials.key_of(self.ray)

    @property
    def state(self) -> str:
        return RAY_STATES[self.ray.status]

    @property
    def last(self) -> Row:
        return self.ray.run_metadata.last_result

    @property
    def saving(self) -> bool:
        return self._controller.is_saving(self.ray)

    @property
    def saved(self) -> bool:
        return trials.is_saved(self.ray)

    def save(self) -> None:
        self._controller.save(self.ray)

    def carry_out(self, order: Order) -> None:
        self._controller.carry_out(self.ray, ACTIONS[order])

    def has_workers(self) -> bool:
        return self._controller.has_workers(self.ray)

    def put_in(self, state: str) -> None:
        tune = self._controller.tune
        if state in ("finished", "failed"):  # ``stop_trial`` would call callbacks that are not yet set up.
            tune.scheduler_alg.on_trial_remove(tune, self.ray)
            tune.search_alg.restored.add(self.id)
            tune.search_alg.on_trial_complete(self.id, error=state == "failed")
        self._controller.set_status(self.ray, _STATUS[state])

    def number_saves(self, last_index: int) -> None:
        if trials.manager_of(self.ray).names_are_rays:
            trials.set_checkpoint_index(self.ray, last_index)
