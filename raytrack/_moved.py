"""Ray pickles a sweep's callbacks, scheduler, searcher and function. A release's pickles name these modules."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "raytrack.command.parameters": "raytrack.command.sweep_file.parameters",
    "raytrack.command.search": "raytrack.command.sweep_file.search",
    "raytrack.policy.budget": "raytrack.scheduling.budget",
    "raytrack.policy.ladder": "raytrack.scheduling.ladder",
    "raytrack.policy.stopping": "raytrack.policy.stop_rule",
    "raytrack.store.checkpoint": "raytrack.results.checkpoint",
    "raytrack.store.comparison": "raytrack.results.comparison",
    "raytrack.store.experiment": "raytrack.results.experiment",
    "raytrack.tune.halving": "raytrack.tune.schedulers.halving",
    "raytrack.tune.planned": "raytrack.tune.schedulers.halving",
    "raytrack.tune.planning": "raytrack.tune.schedulers.planning",
    "raytrack.tune.scheduler": "raytrack.tune.schedulers.passk",
    "raytrack.tune.schedulers.stopping": "raytrack.tune.schedulers.passk",
    "raytrack.tune.searcher": "raytrack.tune.schedulers.searcher",
    "raytrack.tune.waiting": "raytrack.scheduling.pausing",
    "raytrack.tune.wandb_callback": "raytrack.integrations.wandb.callback",
}


class Finder:
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
