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
from raytrack.integrations._steps import Steps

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

    def loaded(self) -> None:
        self._download.close()

    def saved(self, step: int) -> str | None:
        """The folder of this step, if verl has saved one."""
        folder = self._folder / f"global_step_{step}"
        if not folder.is_dir():
            return None
        (folder / _FILE).write_text(json.dumps({"step": step, "optim": self._optimizers}))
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
            own.checkpoint.load_contents = [part for part in _STATE if part in own.checkpoint.save_contents]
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


def _problems(roles: dict[str, Any]) -> Iterator[str]:
    for role, own in roles.items():
        key, contents = f"{_ROLES[role]}.checkpoint", own.checkpoint.save_contents
        if own.checkpoint.get("async_save"):
            yield f"With {key}.async_save=True, verl does not say when a checkpoint is whole. Leave it out."
        if "model" not in contents:
            yield f"{key}.save_contents lacks 'model', so a trial could not be resumed. Add it."
        if missing := [part for part in _STATE if part not in contents]:
            logger.warning(f"{key}.save_contents lacks {missing}, so a resumed trial will train differently.")
