"""The checkpoints that PBT passes from one trial to another. ``Tracker`` pins them, and journals their use."""

from ray.tune.schedulers import PopulationBasedTraining, PopulationBasedTrainingReplay

from raytrack import _ray
from raytrack._ray.manager import TrackedManager
from raytrack._ray.search import offered_by_pbt
from raytrack.engine.bookkeeping import Engine
from raytrack.engine.pins import CLONED, OFFERED, Place
from raytrack.engine.rows import Row
from raytrack.tune.run import TuneRun


class Clones:
    def __init__(self, run: TuneRun) -> None:
        self.are_made = isinstance(run.scheduler, PopulationBasedTraining | PopulationBasedTrainingReplay)
        self._scheduler = run.scheduler
        if self.are_made:
            _ray.require("PBT")
        self.paths: dict[str, str] = {}  # By trial: the checkpoint that it has been given. Its manager writes here.

    def in_use(self) -> dict[Place, str]:
        """Return the checkpoints that PBT may clone or has cloned, each with that reason."""
        reasons: dict[str, str] = {}
        if isinstance(self._scheduler, PopulationBasedTraining):
            reasons |= dict.fromkeys(offered_by_pbt(self._scheduler), OFFERED)
        reasons |= dict.fromkeys(self.paths.values(), CLONED)
        return {_place(path): reason for path, reason in reasons.items()}


def source_of(manager: TrackedManager, engine: Engine) -> Row | None:
    """Describe the other trial's checkpoint that this attempt starts from, if any, and mend its metrics."""
    if manager.foreign is None:
        return None
    path = manager.foreign.checkpoint.path
    key, name = _place(path)
    if key not in engine or name not in engine[key].checkpoints:
        return None
    metrics = engine[key].checkpoints[name].metrics
    manager.resume_from(path, dict(metrics))  # PBT's own copy of them is flattened.
    return {"trial": key, "name": name, "metrics": metrics}


def _place(path: str) -> Place:
    parent, _, name = path.rpartition("/")
    return parent.rpartition("/")[2], name
