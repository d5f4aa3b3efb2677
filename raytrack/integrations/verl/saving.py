"""Where verl saves, and what it resumes from."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from raytrack import session
from raytrack._log import logger
from raytrack.integrations.common.steps import Steps, set_aside

_FILE = "raytrack.json"
_STATE = ["model", "optimizer", "extra"]  # The last has the schedule and the random state.
_ROLES = {"actor": "actor_rollout_ref.actor", "critic": "critic"}
_DELETING = "max_actor_ckpt_to_keep max_critic_ckpt_to_keep remove_previous_ckpt_in_save del_local_ckpt_after_load"
_SHARED_FOLDERS = ("validation_data_dir", "rollout_data_dir", "default_hdfs_dir")


class Saving:
    """It changes the config before verl's trainer reads it."""

    def __init__(self, config: Any, steps: Steps, has_critic: bool) -> None:
        self._trainer, self._download = config.trainer, ExitStack()
        roles = {role: OmegaConf.select(config, key) for role, key in _ROLES.items() if has_critic or role == "actor"}
        if problem := next(_problems(roles), None):
            steps.refuse(problem)
        self._asked_for = {}  # All that a checkpoint holds if it does not list its contents.
        for role, settings in roles.items():
            self._asked_for[role] = [part for part in _STATE if part in settings.checkpoint.save_contents]
            _save_whole_state(role, settings.checkpoint)
        self._optimizers = {role: OmegaConf.to_container(one.optim, resolve=True) for role, one in roles.items()}
        assert steps.storage is not None
        trial = steps.storage.name
        self._folder = Path(steps.own_folder(os.path.join(self._trainer.default_local_dir, trial)))
        for earlier in self._folder.parent.glob("raytrack-*"):  # Of an attempt that was killed.
            _clear(earlier)
        self._trainer.default_local_dir = str(self._folder)
        for name in _DELETING.split():
            if self._trainer.get(name):
                logger.warning(f"trainer.{name} is turned off, as the sweep chooses which checkpoints to keep.")
                self._trainer[name] = None
        for name in _SHARED_FOLDERS:
            if self._trainer.get(name):
                self._trainer[name] = os.path.join(self._trainer[name], trial)
        if checkpoint := session.get_checkpoint():
            self._resume(Path(self._download.enter_context(checkpoint.as_directory())), roles)
        elif self._trainer.resume_mode == "resume_path":
            set_aside("The optimizer in trainer.resume_from_path", "it would bring back that run's learning rate")
            for settings in roles.values():
                settings.checkpoint.load_contents = ["model"]

    def loaded(self) -> None:
        self._download.close()

    def saved(self, step: int) -> str | None:
        """The folder of this step, if verl has saved one."""
        folder = self._folder / f"global_step_{step}"
        if not folder.is_dir():
            return None
        (folder / _FILE).write_text(json.dumps({"step": step, "optim": self._optimizers, "contents": _STATE}))
        return str(folder)

    def close(self) -> None:
        self.loaded()
        _clear(self._folder)

    def _resume(self, folder: Path, roles: dict[str, Any]) -> None:
        saved = json.loads((folder / _FILE).read_text())
        link = self._folder / f"global_step_{saved['step']}"  # verl reads the step from the name.
        self._folder.mkdir(parents=True)
        link.symlink_to(folder.absolute())
        self._download.callback(link.unlink)
        self._trainer.update(resume_mode="resume_path", resume_from_path=str(link), val_before_train=False)
        for role, own in roles.items():
            own.checkpoint.load_contents = saved.get("contents", self._asked_for[role])
            if saved["optim"].get(role) != self._optimizers[role]:  # verl would load the old learning rate.
                logger.warning(f"{_ROLES[role]}.optim has changed, so that optimizer and its schedule start afresh.")
                own.checkpoint.load_contents = ["model"]


def _clear(folder: Path) -> None:
    """Remove the saves that were never reported. The files of an upload have another name, and stay."""
    for one in folder.glob("global_step_*"):
        one.unlink() if one.is_symlink() else shutil.rmtree(one, ignore_errors=True)
    (folder / "latest_checkpointed_iteration.txt").unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
        folder.parent.rmdir()


def _save_whole_state(role: str, checkpoint: Any) -> None:
    if missing := [part for part in _STATE if part not in checkpoint.save_contents]:
        logger.info(f"{_ROLES[role]}.checkpoint.save_contents gains {missing}, which a trial needs to resume.")
        checkpoint.save_contents = [*checkpoint.save_contents, *missing]


def _problems(roles: dict[str, Any]) -> Iterator[str]:
    for role, settings in roles.items():
        if settings.checkpoint.get("async_save"):
            key = f"{_ROLES[role]}.checkpoint.async_save"
            yield f"With {key}=True, verl does not say when a checkpoint is whole. Leave it out."
