"""Where verl saves, and what it resumes from. ``VerlTrial`` uses it."""

import json
import os
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from raytrack import session
from raytrack._log import logger
from raytrack.integrations.common.steps import Steps
from raytrack.integrations.common.surroundings import announce_set_aside
from raytrack.integrations.verl import nodes

_FILE = "raytrack.json"
_STATE = ["model", "optimizer", "extra"]  # The last has the schedule and the random state.
_ROLES = {"actor": "actor_rollout_ref.actor", "critic": "critic"}  # Where the config has each.
_DELETING = (
    "max_actor_ckpt_to_keep",
    "max_critic_ckpt_to_keep",
    "remove_previous_ckpt_in_save",
    "del_local_ckpt_after_load",
)
_SHARED_FOLDERS = ("validation_data_dir", "rollout_data_dir", "default_hdfs_dir")


class Saving:
    """Gives an attempt a folder of its own, and points verl at its checkpoint. Make it before verl reads the config."""

    def __init__(self, config: Any, steps: Steps, has_critic: bool) -> None:
        self._trainer = config.trainer
        self._steps = steps
        self._model = str(config.actor_rollout_ref.model.path)  # For an export, as an adapter is saved without it.
        if os.path.isdir(self._model):
            self._model = os.path.abspath(self._model)
        self._download = ExitStack()
        self._roles = {"actor": OmegaConf.select(config, _ROLES["actor"])}
        if has_critic:
            self._roles["critic"] = OmegaConf.select(config, _ROLES["critic"])
        self._refuse_async_saves()
        self._asked_for = {}  # All that a checkpoint holds if it does not list its contents.
        self._optimizers = {}
        for role, settings in self._roles.items():
            self._asked_for[role] = [part for part in _STATE if part in settings.checkpoint.save_contents]
            _save_whole_state(role, settings.checkpoint)
            self._optimizers[role] = OmegaConf.to_container(settings.optim, resolve=True)
        assert steps.storage is not None
        trial_name = steps.storage.name
        self._folder = Path(steps.attempt_folder(os.path.join(self._trainer.default_local_dir, trial_name)))
        for earlier in self._folder.parent.glob("raytrack-*"):  # Of an attempt that was killed.
            _clear(earlier)
        self._trainer.default_local_dir = str(self._folder)
        self._turn_off_deleting()
        self._separate_shared_folders(trial_name)
        self._choose_start()

    def release_download(self) -> None:
        self._download.close()

    def saved(self, step: int) -> str | None:
        """Return the folder of this step, if verl has saved one. It gains what a resume must know."""
        folder = self._folder / f"global_step_{step}"
        if not folder.is_dir():
            return None
        record = {"step": step, "optim": self._optimizers, "contents": _STATE, "model": self._model}
        (folder / _FILE).write_text(json.dumps(record))
        return str(folder)

    def close(self) -> None:
        self.release_download()
        _clear(self._folder)

    def _refuse_async_saves(self) -> None:
        for role, settings in self._roles.items():
            if settings.checkpoint.get("async_save"):
                setting = f"{_ROLES[role]}.checkpoint.async_save"
                self._steps.refuse(f"With {setting}=True, verl does not say when a checkpoint is whole. Leave it out.")

    def _turn_off_deleting(self) -> None:
        for name in _DELETING:
            if self._trainer.get(name):
                logger.warning(f"trainer.{name} is turned off, as the sweep chooses which checkpoints to keep.")
                self._trainer[name] = None

    def _separate_shared_folders(self, trial_name: str) -> None:
        for name in _SHARED_FOLDERS:
            if self._trainer.get(name):
                self._trainer[name] = os.path.join(self._trainer[name], trial_name)

    def _choose_start(self) -> None:
        """Resume from the trial's own checkpoint, or else take only the weights of one that the command names."""
        checkpoint = session.get_checkpoint()
        if checkpoint:
            self._resume(Path(self._download.enter_context(checkpoint.as_directory())))
        elif self._trainer.resume_mode == "resume_path":
            why = "it would bring back that run's learning rate"
            announce_set_aside("The optimizer in trainer.resume_from_path", why)
            for role in self._roles:
                self._load_only_weights(role, "trainer.resume_from_path")

    def _resume(self, folder: Path) -> None:
        saved = json.loads((folder / _FILE).read_text())
        link = self._folder / f"global_step_{saved['step']}"  # verl reads the step from the name.
        self._folder.mkdir(parents=True)
        link.symlink_to(folder.absolute())
        self._download.callback(link.unlink)
        self._download.enter_context(nodes.lent(session.get_checkpoint(), link))
        self._trainer.update(resume_mode="resume_path", resume_from_path=str(link), val_before_train=False)
        for role, settings in self._roles.items():
            settings.checkpoint.load_contents = saved.get("contents", self._asked_for[role])
            if saved["optim"].get(role) != self._optimizers[role]:  # verl would load the old learning rate.
                self._load_only_weights(role, f"a checkpoint with another {_ROLES[role]}.optim")
                logger.warning(f"{_ROLES[role]}.optim has changed, so that optimizer and its schedule start afresh.")
            elif _is_megatron(settings):  # By default its schedule would begin again, with the warm-up.
                settings.optim.use_checkpoint_opt_param_scheduler = True

    def _load_only_weights(self, role: str, source: str) -> None:
        """Have verl leave the optimizer out of its load.

        Megatron's optimizer has its own copy of the weights, made before the load. Its first step would put that back.
        """
        settings = self._roles[role]
        if _is_megatron(settings):
            self._steps.refuse(
                f"With Megatron, a trial cannot start from {source}: verl would load either the old learning rate, or "
                "weights that the first step overwrites. Export that checkpoint, and give the folder as model.path."
            )
        settings.checkpoint.load_contents = ["model"]


def _is_megatron(settings: Any) -> bool:
    return bool(settings.strategy == "megatron")


def _clear(folder: Path) -> None:
    """Remove the saves that were never reported. The files of an upload have another name, and stay."""
    for save in folder.glob("global_step_*"):
        if save.is_symlink():
            save.unlink()
        else:
            shutil.rmtree(save, ignore_errors=True)
    (folder / "latest_checkpointed_iteration.txt").unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
        folder.parent.rmdir()


def _save_whole_state(role: str, checkpoint: Any) -> None:
    missing = [part for part in _STATE if part not in checkpoint.save_contents]
    if missing:
        logger.info(f"{_ROLES[role]}.checkpoint.save_contents gains {missing}, which a trial needs to resume.")
        checkpoint.save_contents = [*checkpoint.save_contents, *missing]
