"""A ``transformers.Trainer``'s place in its data, with the random state that goes with it.

The trainer works its place out from the step, which fails for a stream. It also restores the random state only after
it has fetched the next batches, and its loader has always fetched one more than it has given out. So a resume takes the
epoch's batches again from the random state of the epoch's start, and the last of them from the state that it had.
"""

from collections.abc import Iterator, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from raytrack.integrations.common.epoch_settings import EpochSettings
from raytrack.integrations.common.parts import parts_of
from raytrack.integrations.common.randomness import Randomness, RandomState
from raytrack.integrations.common.wrapping import wrap

HOOKS = ["_init_training_state", "_load_rng_state", "get_batch_samples", "get_resumed_dataloader"]


def randomness_of(trainer: Any) -> Randomness:
    rewards = {f"reward{index}": function for index, function in enumerate(getattr(trainer, "reward_funcs", ()))}
    roots = {"collator": trainer.data_collator, "dataset": trainer.train_dataset, **rewards}
    return Randomness(
        lambda: trainer.args.device,
        lambda: {**roots, "loader": trainer.callback_handler.train_dataloader},
        partial(_parts, trainer),
    )


def _parts(trainer: Any) -> dict[str, Any]:
    return parts_of(trainer, trainer.model, trainer.callback_handler.callbacks) | {"args": trainer.args}


class Place:
    """Follows the trainer through its batches until ``undo`` closes. ``saved`` is what ``get`` gave a checkpoint."""

    def __init__(self, trainer: Any, random: Randomness, saved: dict[str, Any] | None, undo: ExitStack) -> None:
        self._trainer = trainer
        self._random = random
        self._saved = saved
        self._settings = EpochSettings(partial(_parts, trainer))
        self._epoch = 0
        self._batches = 0  # Taken in this epoch.
        self._at_epoch_start: RandomState | None = None
        self._before_fetch: RandomState | None = None  # Of the last batch.
        self._random_owed: RandomState | None = None  # What a resume must go on with.
        self._iterator: Iterator[Any] | None = None  # For the rest of the epoch that was resumed.
        self.is_exact = False  # Whether it, and not the trainer, finds the place of this resume.
        handler = trainer.callback_handler
        wrap(undo, trainer, "_init_training_state", self._start_at)
        wrap(undo, trainer, "_load_rng_state", self._load_trainers_random_state)
        wrap(undo, trainer, "get_batch_samples", self._fetch)
        wrap(undo, handler, "on_epoch_begin", self._begin_epoch)
        wrap(undo, handler, "on_epoch_end", self._end_epoch)

    def get(self) -> dict[str, Any]:
        """Return the place in the form that checkpoints hold."""
        return {
            "sizes": self._sizes(),
            "epoch": self._epoch,
            "batches": self._batches,
            "random": (self._at_epoch_start, self._before_fetch, self._random.get()),
            "settings": self._settings.get(),
        }

    def _sizes(self) -> tuple[int, int, int]:
        args = self._trainer.args
        return args.world_size, args.train_batch_size, args.gradient_accumulation_steps

    def _start_at(self, start: Any, *arguments: Any, **options: Any) -> tuple[int, int]:
        """Return the epoch that training starts in, and how many of its batches are done."""
        self._epoch, self._batches = start(*arguments, **options)
        saved = self._saved
        if saved and not self._trainer.args.ignore_data_skip:
            self.is_exact = saved["sizes"] == self._sizes()
            if self.is_exact:
                self._epoch = saved["epoch"]
                self._batches = saved["batches"]
            elif not isinstance(self._trainer.train_dataset, Sized):
                self._epoch = saved["epoch"]
                self._batches = self._batches_at_present_sizes(saved)
        return self._epoch, self._batches

    def _batches_at_present_sizes(self, saved: dict[str, Any]) -> int:
        """Convert the batches that were done at other sizes, rounding down to whole steps."""
        saved_world, saved_batch_size, _ = saved["sizes"]
        rows: int = saved["batches"] * saved_world * saved_batch_size
        world, batch_size, accumulated = self._sizes()
        steps = rows // (world * batch_size * accumulated)
        return steps * accumulated

    def _load_trainers_random_state(self, load: Any, folder: str) -> None:
        if not self.is_exact:
            load(folder)

    def _begin_epoch(self, hook: Any, *arguments: Any) -> Any:
        saved = self._saved
        self._saved = None  # Only the first epoch is resumed.
        self._random.find_objects()
        if saved:
            self._settings.set(saved["settings"])
            if self.is_exact and not self._batches:
                _, _, at_save = saved["random"]
                self._random.set(at_save)
        groups_before = [dict(group) for group in self._trainer.optimizer.param_groups]
        control = self._settings.watch(hook, *arguments)
        self._at_epoch_start = self._random.get()
        if saved and self._batches:
            # The trainer begins this epoch a second time, and the hooks' work must not count twice.
            self._settings.set(saved["settings"])
            for group, before in zip(self._trainer.optimizer.param_groups, groups_before, strict=False):
                group.update(before)
            if self.is_exact:
                self._at_epoch_start, self._before_fetch, self._random_owed = saved["random"]
                self._iterator = self._take_again(self._trainer.callback_handler.train_dataloader)
        return control

    def _take_again(self, loader: Any) -> Iterator[Any]:
        """Take the batches that are done once more, and return the iterator for the rest of the epoch."""
        assert self._at_epoch_start is not None and self._before_fetch is not None
        self._random.set(self._at_epoch_start)
        inner_batch_sampler = getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
        for shuffler in (loader, inner_batch_sampler):
            if shuffler is not None and hasattr(shuffler, "set_epoch"):
                shuffler.set_epoch(self._epoch)
        skipped = 0
        if _can_skip_batches(loader) and self._batches > 2:
            skipped = self._batches - 2
            loader = self._trainer.get_resumed_dataloader(loader, skipped)
        iterator = iter(loader)
        for _ in range(self._batches - skipped - 1):
            next(iterator, None)
        self._random.set(self._before_fetch)
        next(iterator, None)
        return iterator

    def _restore_owed_random(self) -> None:
        """Restore the state of the save. That waits until the trainer has made its iterator, which may draw a seed."""
        if self._random_owed:
            self._random.set(self._random_owed)
            self._random_owed = None

    def _fetch(self, fetch: Any, iterator: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        self._restore_owed_random()
        return fetch(self._counted(self._iterator or iterator), *arguments, **options)

    def _counted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = self._random.get()
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self._before_fetch = before
            self._batches += 1
            yield batch

    def _end_epoch(self, hook: Any, args: Any, state: Any, control: Any) -> Any:
        self._restore_owed_random()
        if state.global_step < state.max_steps:  # Else the epoch may be cut short, and max_steps raised later.
            self._epoch += 1
            self._batches = 0
            self._iterator = None
        return self._settings.watch(hook, args, state, control)


def _can_skip_batches(loader: Any) -> bool:
    """Whether batches can be passed over unloaded. A stream, and workers' own generators, need each to be loaded."""
    if not hasattr(loader, "base_dataloader"):
        return False
    return isinstance(loader.dataset, Sized) and not loader.base_dataloader.num_workers
