"""Lightning's place in its data, with the random state that goes with it. Lightning has no hook for this."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from raytrack._log import Once
from raytrack.integrations.common.classes import is_a
from raytrack.integrations.common.epoch_settings import EpochSettings
from raytrack.integrations.common.parts import parts_of
from raytrack.integrations.common.randomness import PERSISTENT_WORKERS, Randomness, RandomState
from raytrack.integrations.common.wrapping import wrap


def randomness_of(trainer: Any) -> Randomness:
    """Make the trainer's ``Randomness``. It has no lambda, as a trainer that spawns its workers is pickled."""
    return Randomness(partial(_device, trainer), partial(_named_loaders, trainer), partial(_parts, trainer))


def _parts(trainer: Any) -> dict[str, Any]:
    # A progress bar's numbers, such as the ids of its tasks, mean nothing in another process.
    callbacks = [callback for callback in trainer.callbacks if callback is not trainer.progress_bar_callback]
    parts = parts_of(trainer, trainer.lightning_module, callbacks)
    if trainer.datamodule:
        parts["datamodule"] = trainer.datamodule
    return parts


def _device(trainer: Any) -> Any:
    return trainer.strategy.root_device


def _loaders(trainer: Any) -> list[Any]:
    fetcher = trainer.fit_loop._data_fetcher
    if fetcher is None:  # The sanity check comes before there is one.
        return []
    return list(fetcher.combined_loader.flattened)


def _named_loaders(trainer: Any) -> dict[str, Any]:
    return {f"loader{index}": loader for index, loader in enumerate(_loaders(trainer))}


def _are_stateful(loaders: list[Any]) -> bool:
    return all(hasattr(loader, "state_dict") for loader in loaders)


@dataclass(frozen=True)
class _BeforeFetch:
    """How things stood before a batch was fetched from several loaders."""

    iterators: list[Any]
    batch: int
    random: RandomState


class LoopPlace:
    """Follows the trainer through its batches until ``undo`` closes. ``set`` takes it back to what ``get`` gave."""

    def __init__(self, trainer: Any, undo: ExitStack) -> None:
        self._trainer = trainer
        self._loop = trainer.fit_loop
        self._random = randomness_of(trainer)
        self._settings = EpochSettings(partial(_parts, trainer))
        self._at_epoch_start: RandomState | None = None
        # By loader: the batch and the random state at which it last began again. Checkpoints hold these pairs.
        self._cycles: dict[int, tuple[int, RandomState]] = {}
        self._before_fetch: _BeforeFetch | None = None
        self._resumes_mid_epoch = False
        self._modes: list[bool] | None = None  # Of the modules, while a validation has them all in eval().
        self._once = Once()
        wrap(undo, self._loop, "on_advance_start", self._settings.watch)
        wrap(undo, self._loop, "on_advance_end", self._settings.watch)
        wrap(undo, self._loop.epoch_loop, "run", self._run_epoch)
        wrap(undo, self._loop.epoch_loop, "advance", self._advance)
        wrap(undo, self._loop.epoch_loop.val_loop, "run", self._validate)

    def get(self) -> dict[str, Any]:
        """Return the place in the form that checkpoints hold."""
        self._note_cycles()  # A save may come before the end of advance.
        return {
            "random": (self._at_epoch_start, self._random.of_training()),
            "settings": self._settings.get(),
            "cycles": self._cycles,
            "modes": self._modes or self._modes_now(),
            # Lightning's own checkpoint has only rank 0's.
            "loaders": self._loader_states(),
            # A loader without a length is read one batch ahead.
            "ahead": getattr(self._loop._data_fetcher, "batches", []),
        }

    def _loader_states(self) -> list[Any] | None:
        loaders = _loaders(self._trainer)
        if not _are_stateful(loaders):
            return None
        return [loader.state_dict() for loader in loaders]

    def set(self, saved: dict[str, Any], same_workers: bool) -> None:
        """Go back to a saved place. What it has of the loaders holds only for the same number of workers."""
        self._at_epoch_start, at_save = saved["random"]
        self._random.find_objects()
        self._settings.set(saved.get("settings", {}))
        self._set_modes(saved.get("modes", []))
        of_loaders = {}
        if same_workers:
            of_loaders = saved
        if self._loop.epoch_loop.batch_progress.is_last_batch:
            self._end_epoch(of_loaders.get("loaders"))
        else:
            self._resumes_mid_epoch = True
            self._restart_weight_averaging()
            self._wind_forward(of_loaders)
        self._random.set(at_save)

    def _set_modes(self, modes: list[bool]) -> None:
        modules = list(self._trainer.lightning_module.modules())
        if len(modes) == len(modules):
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode

    def _restart_weight_averaging(self) -> None:
        for callback in self._trainer.callbacks:
            if is_a(callback, "StochasticWeightAveraging"):
                # It has taken the scheduler away, and puts its own in only here. It averages no epoch twice.
                callback.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _end_epoch(self, states: list[Any] | None) -> None:
        """Do what was left of an epoch that was saved after its last batch."""
        loop = self._loop
        for loader, state in zip(_loaders(self._trainer), states or (), strict=False):
            loader.load_state_dict(state)
            if hasattr(loader, "next_iter_state"):  # torchdata's next iterator is for the rest of the saved epoch.
                iter(loader)
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)  # That follows the save.
        # Left alone, it keeps an iterator from before the random state, and with max_steps adds a batch to the epoch.
        loop.epoch_progress.current.completed = loop.epoch_progress.current.processed
        loop.epoch_progress.total.completed = loop.epoch_progress.total.processed
        loop.on_iteration_done()
        loop.epoch_loop.on_iteration_done()
        loop.epoch_loop.val_loop.on_iteration_done()

    def _wind_forward(self, saved: dict[str, Any]) -> None:
        """Bring the loaders to the batch at which the epoch was saved."""
        fetcher = self._loop._data_fetcher
        loaders = _loaders(self._trainer)
        assert self._at_epoch_start is not None
        self._random.set(self._at_epoch_start)
        for loader in loaders:
            sampler = getattr(loader, "sampler", None)
            if sampler is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(self._trainer.current_epoch)
        if not _are_stateful(loaders):
            self._cycles = saved.get("cycles", {})
            self._take_again(fetcher)
        elif saved:
            for loader, state in zip(loaders, saved["loaders"], strict=True):
                loader.load_state_dict(state)
            fetcher.iterator = iter(fetcher.combined_loader)
            fetcher.done = False
        if saved.get("ahead"):
            fetcher.batches = saved["ahead"]

    def _take_again(self, fetcher: Any) -> None:
        """Fetch and drop the epoch's batches that are done."""
        if self._trainer.current_epoch:  # The first epoch's iterator is made before that epoch starts.
            iter(fetcher)
        fetched = fetcher.fetched
        random_by_batch = dict(self._cycles.values())
        for batch in range(self._batches_done()):
            if batch in random_by_batch:
                self._random.set(random_by_batch[batch])
            next(fetcher)
        fetcher.fetched = fetched

    def _batches_done(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.current.processed)

    def _modes_now(self) -> list[bool]:
        return [module.training for module in self._trainer.lightning_module.modules()]

    def _run_epoch(self, run: Any, fetcher: Any) -> None:
        self._random.find_objects()
        if not self._resumes_mid_epoch:
            self._at_epoch_start = self._random.get()
            self._cycles = {}
        if any(getattr(loader, "persistent_workers", False) for loader in _loaders(self._trainer)):
            self._once.warn("persistent", PERSISTENT_WORKERS)
        self._resumes_mid_epoch = False
        run(fetcher)

    def _advance(self, advance: Any, fetcher: Any) -> None:
        """Train on a batch, and note if one of several loaders began again, as it shuffles by the state then."""
        combined_iterator = getattr(fetcher.combined_loader, "_iterator", None)
        iterators = getattr(combined_iterator, "iterators", ())
        if len(iterators) > 1:
            self._before_fetch = _BeforeFetch(list(iterators), self._batches_done(), self._random.get())
        advance(fetcher)
        self._note_cycles()

    def _note_cycles(self) -> None:
        before = self._before_fetch
        if before is None:
            return
        self._before_fetch = None
        for index, iterator in enumerate(self._loop._data_fetcher.combined_loader._iterator.iterators):
            if iterator is not before.iterators[index]:
                self._cycles[index] = (before.batch, before.random)

    def _validate(self, run: Any) -> Any:
        self._modes = self._modes_now()
        try:
            return self._random.left_alone(run)
        finally:
            self._modes = None
