"""What the experiment's storage remembers of W&B: where a sweep logs to, and what each trial's run has."""

import json
import secrets
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from raytrack._log import logger
from raytrack.integrations.wandb.rows import Shown
from raytrack.metrics import codec
from raytrack.store.folder import Folder
from raytrack.store.location import SWEEP

_FILE = "wandb.json"
_REMEMBERED = ("project", "entity", "group", "name", "tags", "notes", "job_type")  # Never the API key.
_one_writer = threading.Lock()


@dataclass
class Receipt:
    """A trial's run in one project. Its id is ``None`` until it is known that no other sweep's run has the trial's."""

    folder: Folder
    project: str
    run_id: str | None = None
    entity: str | None = None  # As the server named it. ``project`` has none where the default was used.
    rows: int = 0
    finished: bool = False  # The server has confirmed those rows and all uploads.
    uploaded: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, trial: Folder, options: dict[str, Any], earlier_id: str | None = None) -> "Receipt":
        project = f"{options.get('entity') or ''}/{options['project']}"
        stored, by_default = _read(trial), f"/{options['project']}"
        if project not in stored and stored.get(by_default, {}).get("entity") == options.get("entity"):
            project = by_default
        return cls(trial, project, **stored.get(project, {"run_id": None if stored else earlier_id}))

    def take_another_id(self, trial_id: str) -> None:
        self.run_id = f"{trial_id}-{secrets.token_hex(4)}"
        logger.info(f"W&B has a run {trial_id} already, so this trial's run is {self.run_id}.")

    def start_over(self, trial_id: str) -> None:
        deleted, self.run_id = self.run_id or trial_id, f"{trial_id}-{secrets.token_hex(4)}"
        self.rows, self.finished, self.uploaded = 0, False, []
        logger.warning(f"The run {deleted} was deleted in W&B, so its trial gets the new run {self.run_id}.")
        self.store()

    def store(self) -> None:
        with _one_writer:
            own = {name: getattr(self, name) for name in ("run_id", "entity", "rows", "finished", "uploaded")}
            self.folder.create()
            self.folder.write(_FILE, json.dumps(_read(self.folder) | {self.project: own}).encode())


def awaiting_upload(trial: Folder, names: Iterable[str]) -> set[str]:
    """Those of its checkpoints that an online run of the trial has yet to get."""
    receipts = _read(trial).values()
    return {name for name in names if receipts and not any(name in one.get("uploaded", ()) for one in receipts)}


def _read(trial: Folder) -> dict[str, Any]:
    with suppress(FileNotFoundError):
        try:
            return dict(json.loads(trial.read(_FILE)))
        except (ValueError, TypeError):
            logger.warning(f"{trial.path}/{_FILE} is damaged, so the trial may get a second run in W&B.")
            return {"": {}}
    return {}


def store_settings(experiment: Folder, options: dict[str, Any], shown: Shown, uploads: bool) -> None:
    init = {name: options[name] for name in _REMEMBERED if name in options}
    if server := options["settings"].get("base_url"):
        init["settings"] = {"base_url": server}
    settings = {"init": init, "left_out": sorted(shown.left_out), "config": shown.config_of({}, {}), "uploads": uploads}
    (experiment / SWEEP).create()
    (experiment / SWEEP).write(_FILE, codec.dumps(settings))


def stored_settings(experiment: Folder) -> tuple[dict[str, Any], Shown, bool] | None:
    """The arguments of ``wandb.init``, what is shown, and whether checkpoints are uploaded."""
    try:
        settings = codec.loads((experiment / SWEEP).read(_FILE))
        return settings["init"], Shown(frozenset(settings["left_out"]), settings["config"]), settings["uploads"]
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{experiment.path}/{SWEEP}/{_FILE} is damaged, so the sweep's excludes are unknown"
        ) from error
