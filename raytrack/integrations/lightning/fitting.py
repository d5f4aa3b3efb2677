"""``fit`` for Lightning's ``Trainer``, of the package ``lightning`` or ``pytorch_lightning``."""

from contextlib import ExitStack
from importlib import import_module
from typing import Any

from raytrack._log import logger
from raytrack.integrations.common.surroundings import in_ray, require, without_other_reporters
from raytrack.integrations.common.wrapping import override, wrap
from raytrack.integrations.lightning import preparing
from raytrack.integrations.lightning.fit_loop import randomness_of
from raytrack.integrations.lightning.lightning_reporting import LightningReporting

__all__ = ["fit"]

_TRAINERS_MODULE = ".trainer.trainer"


def fit(trainer: Any, module: Any, *arguments: Any, save_every: float | str | None = None, **options: Any) -> None:
    """In place of ``trainer.fit(module, ...)``: it resumes, reports each optimizer step, and saves for the sweep.

    Outside Ray it only trains, to the same weights.

    It takes the place of ``ModelCheckpoint``, and keeps its periods. Without one, it saves after each validation, or
    each epoch if there are none. A step whose score the sweep would keep is saved too. The file is ``checkpoint.ckpt``.
    Afterwards, ``ckpt_path="best"`` and ``best_model_path`` give the best of the trial's checkpoints that the sweep has
    kept.

    A validation between two optimizer steps belongs to the earlier one. What a callback changes after the last save, as
    ``StochasticWeightAveraging`` does, is in no checkpoint. To draw the rollouts that the scheduler asks for, call
    ``session.validation_rollouts(self.global_step, usual, every=1)`` in the module.

    A resume in the middle of an epoch is exact if the script sets its seed, so Lightning's warning about it can be
    ignored. Under ``as_trainable`` with several workers, give the trainer ``strategy=RayDDPStrategy()`` and
    ``plugins=[RayLightningEnvironment()]``.

    Args:
        trainer: A ``Trainer`` of ``lightning`` or ``pytorch_lightning``.
        module: The ``LightningModule``.
        save_every: Seconds, or ``"auto"``, as for ``session.should_save``. It adds to the saves after validations.
        arguments: For ``Trainer.fit``, such as the data loaders.
        options: For ``Trainer.fit``. A ``ckpt_path`` is used until the trial has a checkpoint of its own, with the
            config's learning rate and schedule.
    """
    package = _package_of(trainer)
    if not in_ray(save_every):
        with ExitStack() as undo:
            wrap(undo, trainer.fit_loop.epoch_loop.val_loop, "run", randomness_of(trainer).left_alone)
            trainer.fit(module, *arguments, **options)
        return
    require(trainer.fit_loop, ["_data_fetcher", "on_iteration_done"], package.partition(".")[0], "2.6")
    preparing.start_processes(trainer)
    trainer.callbacks = without_other_reporters(trainer.callbacks)
    callbacks = import_module(f"{package}.callbacks")
    exceptions = import_module(f"{package}.utilities.exceptions")
    savers = [callback for callback in trainer.callbacks if isinstance(callback, callbacks.ModelCheckpoint)]
    others = [callback for callback in trainer.callbacks if callback not in savers]
    if savers and trainer.is_global_zero:
        logger.info("The sweep saves and keeps this trial's checkpoints, in place of ModelCheckpoint.")
    # As a Checkpoint it comes last, after all that could change what it saves.
    reporting_class = type("Reporting", (LightningReporting, callbacks.Checkpoint), {})
    reporting = reporting_class(trainer, save_every, savers)
    with ExitStack() as undo:
        reporting.attach(trainer, undo)
        override(undo, trainer, "callbacks", [*others, reporting])
        options |= reporting.start.choose(options.get("ckpt_path"))
        try:
            trainer.fit(module, *arguments, **options)
        except exceptions.SIGTERMException as signalled:
            raise reporting.cut_short(trainer) from signalled  # Lightning's own would exit with 0.
    reporting.hand_back_best(trainer)


def _package_of(trainer: object) -> str:
    """Return the package that the trainer is from: ``lightning.pytorch`` or ``pytorch_lightning``."""
    modules = [kind.__module__ for kind in type(trainer).__mro__ if kind.__module__.endswith(_TRAINERS_MODULE)]
    if not modules or "lightning" not in modules[-1]:
        raise TypeError(f"trainer must be Lightning's Trainer, got a {type(trainer).__name__}")
    return modules[-1].removesuffix(_TRAINERS_MODULE)
