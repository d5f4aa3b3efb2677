"""A ``transformers.Trainer``'s place in its data, with the random state that goes with it.

The trainer works its place out from the step, which fails for a stream. It also restores the random state only after
it has fetched the next batches, and its loader has always fetched one more than it has given out. So a resume takes the
epoch's batches again from the random state of the epoch's start, and the last of them from the state that it had.
"""

from collections.abc import Iterator, Sized
from contextlib import ExitStack
from functools import partial
from typing import Any

from raytrack.integrations.common.unsaved import EpochSettings, Randomness, parts_of
from raytrack.integrations.common.wrapping import wrap

HOOKS = ["_init_training_state", "_load_rng_state", "get_batch_samples", "get_resumed_dataloader"]


def randomness_of(trainer: Any) -> Randomness:
    rewards = {f"reward{at}": one for at, one in enumerate(getattr(trainer, "reward_funcs", ()))}
    roots = {"collator": trainer.data_collator, "dataset": trainer.train_dataset, **rewards}
    return Randomness(
        lambda: trainer.args.device,
        lambda: {**roots, "loader": trainer.callback_handler.train_dataloader},
        partial(_parts, trainer),
    )


def _parts(trainer: Any) -> dict[str, Any]:
    return parts_of(trainer, trainer.model, trainer.callback_handler.callbacks) | {"args": trainer.args}


class Place:
    def __init__(self, trainer: Any, random: Randomness, saved: dict[str, Any] | None, undo: ExitStack) -> None:
        self._trainer, self._random, self._saved = trainer, random, saved
        self._settings = EpochSettings(partial(_parts, trainer))
        self._epoch = self._batches = 0
        self._at_start: Any = None
        self._before_fetch: Any = None
        self._iterator: Iterator[Any] | None = None  # For the rest of the epoch that was resumed.
        self._random_owed: Any = None
        self.is_exact = False  # Whether it, and not the trainer, finds the place of this resume.
        handler = trainer.callback_handler
        wrap(undo, trainer, "_init_training_state", self._start_at)
        wrap(undo, trainer, "_load_rng_state", lambda load, folder: None if self.is_exact else load(folder))
        wrap(undo, trainer, "get_batch_samples", self._fetch)
        wrap(undo, handler, "on_epoch_begin", self._begin_epoch)
        wrap(undo, handler, "on_epoch_end", self._end_epoch)

    def get(self) -> dict[str, Any]:
        return {
            "sizes": self._sizes(),
            "epoch": self._epoch,
            "batches": self._batches,
            "random": (self._at_start, self._before_fetch, self._random.get()),
            "settings": self._settings.get(),
        }

    def _sizes(self) -> tuple[int, int, int]:
        args = self._trainer.args
        return args.world_size, args.train_batch_size, args.gradient_accumulation_steps

    def _start_at(self, start: Any, *arguments: Any, **options: Any) -> tuple[int, int]:
        self._epoch, self._batches = start(*arguments, **options)
        if (saved := self._saved) and not self._trainer.args.ignore_data_skip:
            world, size, accumulated = self._sizes()
            self.is_exact = saved["sizes"] == self._sizes()
            if self.is_exact:
                self._epoch, self._batches = saved["epoch"], saved["batches"]
            elif not isinstance(self._trainer.train_dataset, Sized):
                rows = saved["batches"] * saved["sizes"][0] * saved["sizes"][1]
                self._epoch, self._batches = saved["epoch"], rows // (world * size * accumulated) * accumulated
        return self._epoch, self._batches

    def _begin_epoch(self, hook: Any, *arguments: Any) -> Any:
        saved, self._saved = self._saved, None
        self._random.look()
        if saved:
            self._settings.set(saved["settings"])
        if saved and self.is_exact and not self._batches:
            self._random.set(saved["random"][2])
        groups = [dict(group) for group in self._trainer.optimizer.param_groups]
        control = self._settings.watch(hook, *arguments)
        self._at_start = self._random.get()
        if saved and self._batches:
            # The trainer begins this epoch a second time, and the hooks' work must not count twice.
            self._settings.set(saved["settings"])
            for group, before in zip(self._trainer.optimizer.param_groups, groups, strict=False):
                group.update(before)
            if self.is_exact:
                self._at_start, self._before_fetch, self._random_owed = saved["random"]
                self._iterator = self._take_again(self._trainer.callback_handler.train_dataloader)
        return control

    def _take_again(self, loader: Any) -> Iterator[Any]:
        self._random.set(self._at_start)
        for one in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
            if one is not None and hasattr(one, "set_epoch"):
                one.set_epoch(self._epoch)
        # Only a stream, and workers' own generators, need every batch to be loaded.
        skips = (
            hasattr(loader, "base_dataloader")
            and isinstance(loader.dataset, Sized)
            and not loader.base_dataloader.num_workers
        )
        skipped = max(self._batches - 2, 0) if skips else 0
        iterator = iter(self._trainer.get_resumed_dataloader(loader, skipped) if skipped else loader)
        for _ in range(self._batches - skipped - 1):
            next(iterator, None)
        self._random.set(self._before_fetch)
        next(iterator, None)
        return iterator

    def _settle_random(self) -> None:
        """It waits until the trainer has made its own iterator, which may draw a seed."""
        if self._random_owed:
            self._random.set(self._random_owed)
            self._random_owed = None

    def _fetch(self, fetch: Any, iterator: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        self._settle_random()
        return fetch(self._counted(self._iterator or iterator), *arguments, **options)

    def _counted(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while True:
            before = self._random.get()
            try:
                batch = next(iterator)
            except StopIteration:
                return
            self._before_fetch, self._batches = before, self._batches + 1
            yield batch

    def _end_epoch(self, hook: Any, args: Any, state: Any, control: Any) -> Any:
        self._settle_random()
        if state.global_step < state.max_steps:  # Else the epoch may be cut short, and max_steps raised later.
            self._epoch, self._batches, self._iterator = self._epoch + 1, 0, None
        return self._settings.watch(hook, args, state, control)
