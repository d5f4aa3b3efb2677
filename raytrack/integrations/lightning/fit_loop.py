"""Lightning's place in its data, with the random state that goes with it. Lightning has no hook for this."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from raytrack._log import Once
from raytrack.integrations.common.unsaved import PERSISTENT_WORKERS, EpochSettings, Randomness, parts_of
from raytrack.integrations.common.wrapping import wrap


def randomness_of(trainer: Any) -> Randomness:
    """It has no lambda, as a trainer that spawns its workers is pickled."""
    return Randomness(partial(_device, trainer), partial(_loaders, trainer), partial(_parts, trainer))


def _parts(trainer: Any) -> dict[str, Any]:
    data = {"datamodule": trainer.datamodule} if trainer.datamodule else {}
    # A progress bar's numbers, such as the ids of its tasks, mean nothing in another process.
    callbacks = [callback for callback in trainer.callbacks if callback is not trainer.progress_bar_callback]
    return parts_of(trainer, trainer.lightning_module, callbacks) | data


def _device(trainer: Any) -> Any:
    return trainer.strategy.root_device


def _loaders(trainer: Any) -> dict[str, Any]:
    fetcher = trainer.fit_loop._data_fetcher  # The sanity check comes before there is one.
    loaders = fetcher.combined_loader.flattened if fetcher is not None else []
    return {f"loader{at}": one for at, one in enumerate(loaders)}


class LoopPlace:
    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer, self._loop, self._random = trainer, trainer.fit_loop, randomness_of(trainer)
        self._settings = EpochSettings(partial(_parts, trainer))
        self._at_start: Any = None
        self._cycles: dict[int, tuple[int, Any]] = {}  # The batch and the random state at which each loader last began.
        self._before_fetch: Any = None
        self._is_mid_epoch, self._once = False, Once()
        self._modes: list[bool] | None = None  # Of the modules, while a validation has them all in eval().
        wrap(undo, self._loop, "on_advance_start", self._settings.watch)
        wrap(undo, self._loop, "on_advance_end", self._settings.watch)
        wrap(undo, self._loop.epoch_loop, "run", self._run_epoch)
        wrap(undo, self._loop.epoch_loop, "advance", self._advance)
        wrap(undo, self._loop.epoch_loop.val_loop, "run", self._validate)

    def get(self) -> dict[str, Any]:
        self._note_cycles()  # A save may come before the end of advance.
        loaders = list(_loaders(self._trainer).values())
        is_stateful = all(hasattr(one, "state_dict") for one in loaders)
        return {
            "random": (self._at_start, self._random.of_training()),
            "settings": self._settings.get(),
            "cycles": self._cycles,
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
            self._end_epoch(saved.get("loaders") if same_workers else None)
        else:
            self._is_mid_epoch = True
            for one in self._trainer.callbacks:
                if any(kind.__name__ == "StochasticWeightAveraging" for kind in type(one).__mro__):
                    # It has taken the scheduler away, and puts its own in only here. It averages no epoch twice.
                    one.on_train_epoch_start(self._trainer, self._trainer.lightning_module)
            self._wind_forward(saved if same_workers else {})
        self._random.set(now)

    def _end_epoch(self, states: list[Any] | None) -> None:
        loop = self._loop
        for loader, state in zip(_loaders(self._trainer).values(), states or (), strict=False):
            loader.load_state_dict(state)
            if hasattr(loader, "next_iter_state"):  # torchdata's next iterator is for the rest of the saved epoch.
                iter(loader)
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
            fetched, self._cycles = fetcher.fetched, saved.get("cycles", {})
            cycles = dict(self._cycles.values())
            for batch in range(self._loop.epoch_loop.batch_progress.current.processed):
                if batch in cycles:
                    self._random.set(cycles[batch])
                next(fetcher)
            fetcher.fetched = fetched
        elif saved:
            for loader, state in zip(loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            fetcher.iterator, fetcher.done = iter(fetcher.combined_loader), False
        if saved.get("ahead"):
            fetcher.batches = saved["ahead"]

    def _modes_now(self) -> list[bool]:
        return [one.training for one in self._trainer.lightning_module.modules()]

    def _run_epoch(self, run: Any, fetcher: Any) -> None:
        self._random.look()
        if not self._is_mid_epoch:
            self._at_start, self._cycles = self._random.get(), {}
        if any(getattr(one, "persistent_workers", False) for one in _loaders(self._trainer).values()):
            self._once.warn("persistent", PERSISTENT_WORKERS)
        self._is_mid_epoch = False
        run(fetcher)

    def _advance(self, advance: Any, fetcher: Any) -> None:
        """Of several loaders, a shorter one begins again within the epoch, and shuffles by the state then."""
        iterators = getattr(getattr(fetcher.combined_loader, "_iterator", None), "iterators", ())
        if len(iterators) > 1:
            self._before_fetch = (
                list(iterators),
                self._loop.epoch_loop.batch_progress.current.processed,
                self._random.get(),
            )
        advance(fetcher)
        self._note_cycles()

    def _note_cycles(self) -> None:
        if self._before_fetch:
            (before, batch, random), self._before_fetch = self._before_fetch, None
            now = self._loop._data_fetcher.combined_loader._iterator.iterators
            self._cycles |= {at: (batch, random) for at, one in enumerate(now) if one is not before[at]}

    def _validate(self, run: Any) -> Any:
        self._modes = self._modes_now()
        try:
            return self._random.left_alone(run)
        finally:
            self._modes = None
