"""Lightning's place in its data, with the random state that goes with it. Lightning has no hook for this."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from raytrack.integrations._unsaved import EpochSettings, Randomness, by_type
from raytrack.integrations._wrapping import wrap


def randomness_of(trainer: Any) -> Randomness:
    """It has no lambda, as a trainer that spawns its workers is pickled."""
    return Randomness(partial(_device, trainer), partial(_loaders, trainer))


def _device(trainer: Any) -> Any:
    return trainer.strategy.root_device


def _loaders(trainer: Any) -> dict[str, Any]:
    fetcher = trainer.fit_loop._data_fetcher  # The sanity check comes before there is one.
    loaders = fetcher.combined_loader.flattened if fetcher is not None else []
    return {f"loader{at}": one for at, one in enumerate(loaders)}


class LoopPlace:
    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer, self._loop, self._random = trainer, trainer.fit_loop, randomness_of(trainer)
        self._settings = EpochSettings(lambda: trainer.lightning_module, self._others)
        self._at_start: Any = None
        self._is_mid_epoch = False
        self._modes: list[bool] | None = None  # Of the modules, while a validation has them all in eval().
        wrap(undo, self._loop, "on_advance_start", self._settings.watch)
        wrap(undo, self._loop, "on_advance_end", self._settings.watch)
        wrap(undo, self._loop.epoch_loop, "run", self._run_epoch)
        wrap(undo, self._loop.epoch_loop.val_loop, "run", self._validate)

    def get(self) -> dict[str, Any]:
        loaders = list(_loaders(self._trainer).values())
        is_stateful = all(hasattr(one, "state_dict") for one in loaders)
        return {
            "random": (self._at_start, self._random.of_training()),
            "settings": self._settings.get(),
            "modes": self._modes or self._modes_now(),
            # Lightning's own checkpoint has only rank 0's.
            "loaders": [one.state_dict() for one in loaders] if is_stateful else None,
            # A loader without a length is read one batch ahead.
            "ahead": getattr(self._loop._data_fetcher, "batches", []),
        }

    def set(self, saved: dict[str, Any], same_workers: bool) -> None:
        loop, (self._at_start, now) = self._loop, saved["random"]
        self._random.look()
        self._settings.set(saved.get("settings", {}))
        modules = list(self._trainer.lightning_module.modules())
        for module, mode in (
            zip(modules, saved["modes"], strict=True) if len(saved.get("modes", ())) == len(modules) else ()
        ):
            module.training = mode
        if loop.epoch_loop.batch_progress.is_last_batch:
            self._end_epoch()
        else:
            self._is_mid_epoch = True
            self._wind_forward(saved if same_workers else {})
        self._random.set(now)

    def _end_epoch(self) -> None:
        loop = self._loop
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)  # That follows the save.
        # Left alone, it keeps an iterator from before the random state, and with max_steps adds a batch to the epoch.
        loop.epoch_progress.current.completed = loop.epoch_progress.current.processed
        loop.epoch_progress.total.completed = loop.epoch_progress.total.processed
        for one in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            one.on_iteration_done()

    def _wind_forward(self, saved: dict[str, Any]) -> None:
        trainer, fetcher = self._trainer, self._loop._data_fetcher
        loaders = list(_loaders(trainer).values())
        self._random.set(self._at_start)
        for sampler in (getattr(one, "sampler", None) for one in loaders):
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(trainer.current_epoch)
        if not all(hasattr(one, "state_dict") for one in loaders):
            if trainer.current_epoch:  # The first epoch's iterator is made before that epoch starts.
                iter(fetcher)
            fetched = fetcher.fetched
            for _ in range(self._loop.epoch_loop.batch_progress.current.processed):
                next(fetcher)
            fetcher.fetched = fetched
        elif saved:
            for loader, state in zip(loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            fetcher.iterator, fetcher.done = iter(fetcher.combined_loader), False
        if saved.get("ahead"):
            fetcher.batches = saved["ahead"]

    def _others(self) -> dict[str, Any]:
        callbacks = [one for one in self._trainer.callbacks if type(one).__name__ != "Reporting"]
        return {"trainer": self._trainer, **by_type(callbacks)}

    def _modes_now(self) -> list[bool]:
        return [one.training for one in self._trainer.lightning_module.modules()]

    def _run_epoch(self, run: Any, fetcher: Any) -> None:
        self._random.look()
        if not self._is_mid_epoch:
            self._at_start = self._random.get()
        self._is_mid_epoch = False
        run(fetcher)

    def _validate(self, run: Any) -> Any:
        self._modes = self._modes_now()
        try:
            return self._random.left_alone(run)
        finally:
            self._modes = None
