"""What the experiment's storage remembers of W&B: where a sweep logs to, and what each trial's run has."""

import json
import secrets
import threading
from collections.abc import Iterable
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
class RunRecord:
    """A trial's run in one project. Its id is ``None`` until it is known that no other sweep's run has the trial's."""

    folder: Folder
    project: str
    run_id: str | None = None
    entity: str | None = None  # As the server named it. ``project`` has none where the default was used.
    rows: int = 0
    finished: bool = False  # The server has confirmed those rows and all uploads.
    uploaded: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, trial: Folder, options: dict[str, Any], earlier_id: str | None = None) -> "RunRecord":
        """Read the trial's record for these options of ``wandb.init``, or begin one.

        ``earlier_id`` is that of a run which the trial may have from before it had any record.
        """
        stored = _read(trial)
        project = f"{options.get('entity') or ''}/{options['project']}"
        with_default_entity = f"/{options['project']}"
        if project not in stored and stored.get(with_default_entity, {}).get("entity") == options.get("entity"):
            project = with_default_entity
        if not stored:
            return cls(trial, project, run_id=earlier_id)
        return cls(trial, project, **stored.get(project, {}))

    def has_all(self, rows: int, checkpoint_names: Iterable[str]) -> bool:
        """Whether the server has confirmed this many rows, and these checkpoints."""
        return self.finished and self.rows >= rows and set(checkpoint_names) <= set(self.uploaded)

    def take_another_id(self, trial_id: str) -> None:
        self.run_id = _new_id(trial_id)
        logger.info(f"W&B has a run {trial_id} already, so this trial's run is {self.run_id}.")

    def start_over(self, trial_id: str) -> None:
        """Forget a run that was deleted in W&B, and choose the id of the next."""
        deleted = self.run_id or trial_id
        self.run_id = _new_id(trial_id)
        self.rows = 0
        self.finished = False
        self.uploaded = []
        logger.warning(f"The run {deleted} was deleted in W&B, so its trial gets the new run {self.run_id}.")
        self.store()

    def store(self) -> None:
        with _one_writer:
            record = {name: getattr(self, name) for name in ("run_id", "entity", "rows", "finished", "uploaded")}
            self.folder.create()
            self.folder.write(_FILE, json.dumps(_read(self.folder) | {self.project: record}).encode())


def _new_id(trial_id: str) -> str:
    return f"{trial_id}-{secrets.token_hex(4)}"


def awaiting_upload(trial: Folder, names: Iterable[str]) -> set[str]:
    """Return those of these checkpoints that an online run of the trial has yet to get."""
    records = _read(trial).values()
    if not records:
        return set()
    awaiting = set(names)
    for record in records:
        awaiting.difference_update(record.get("uploaded", ()))
    return awaiting


def _read(trial: Folder) -> dict[str, Any]:
    """Return the trial's stored records, by project."""
    try:
        return dict(json.loads(trial.read(_FILE)))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        logger.warning(f"{trial.path}/{_FILE} is damaged, so the trial may get a second run in W&B.")
        return {"": {}}  # It did have a record, of an unknown project.


@dataclass(frozen=True)
class SweepSettings:
    """How a sweep logs, so that ``raytrack sync`` can do the same."""

    init: dict[str, Any]  # Arguments of ``wandb.init``.
    shown: Shown
    uploads: bool  # Whether checkpoints are uploaded.


def store_settings(experiment: Folder, options: dict[str, Any], shown: Shown, uploads: bool) -> None:
    init = {name: options[name] for name in _REMEMBERED if name in options}
    server = options["settings"].get("base_url")
    if server:
        init["settings"] = {"base_url": server}
    settings = {"init": init, "left_out": sorted(shown.left_out), "config": shown.config_of({}, {}), "uploads": uploads}
    (experiment / SWEEP).create()
    (experiment / SWEEP).write(_FILE, codec.dumps(settings))


def stored_settings(experiment: Folder) -> SweepSettings | None:
    try:
        settings = codec.loads((experiment / SWEEP).read(_FILE))
        shown = Shown(frozenset(settings["left_out"]), settings["config"])
        return SweepSettings(settings["init"], shown, settings["uploads"])
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(
            f"{experiment.path}/{SWEEP}/{_FILE} is damaged, so the sweep's excludes are unknown"
        ) from error
