"""Give a Lightning script its best checkpoint back after ``fit``, though the sweep has taken the files.

``trainer.test(ckpt_path="best")`` and ``best_model_path`` then work as they do with a ``ModelCheckpoint`` that saves.
"""

import json
import os
import shutil
import tempfile
import weakref
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pyarrow.fs import copy_files

from raytrack.engine.rows import CHECKPOINT_NAME
from raytrack.integrations.common.wrapping import wrap
from raytrack.metrics.lookup import as_score
from raytrack.policy.objective import rank
from raytrack.store.folder import Folder

FILE = "checkpoint.ckpt"
_RECORD = "monitored.json"


@dataclass(frozen=True)
class _Monitored:
    """The values that the ``ModelCheckpoint`` callbacks go by, at one checkpoint."""

    step: int
    scores: dict[str, float | None]


def record(folder: str, step: int, metrics: dict[str, Any], savers: list[Any]) -> None:
    """Write into a checkpoint's folder the values that the ``savers`` monitor."""
    scores = {saver.monitor: as_score(metrics.get(saver.monitor)) for saver in savers if saver.monitor}
    Path(folder, _RECORD).write_text(json.dumps(asdict(_Monitored(step, scores))))


def hand_back(trainer: Any, savers: list[Any], trial: Folder) -> None:
    """Point each saver at its best stored checkpoint. Call it once every save is stored.

    If no saver monitors a value or saves the last, a download waits until the script asks for a checkpoint.
    """
    if trial.is_local or any(saver.monitor or saver.save_last for saver in savers):
        _point_at_stored(savers, trial)
    else:
        wrap(ExitStack(), trainer._checkpoint_connector, "_parse_ckpt_path", partial(_on_demand, savers, trial))


def _on_demand(savers: list[Any], trial: Folder, parse: Any, *arguments: Any, **options: Any) -> Any:
    if not savers[0].best_model_path:
        _point_at_stored(savers, trial)
    return parse(*arguments, **options)


def _point_at_stored(savers: list[Any], trial: Folder) -> None:
    stored = _stored(trial)
    local = tempfile.mkdtemp(prefix="raytrack-best-")
    weakref.finalize(savers[0], shutil.rmtree, local, ignore_errors=True)
    newest_first = sorted(stored, key=lambda name: (stored[name].step, name), reverse=True)
    for saver in savers:
        ranks = {name: rank(stored[name].scores.get(saver.monitor), saver.mode) for name in newest_first}
        best_first = sorted(newest_first, key=ranks.__getitem__, reverse=True)
        best = _fetch_first(best_first, trial, local)
        if best:
            saver.best_model_path = os.path.join(local, best, FILE)
            score = stored[best].scores.get(saver.monitor)
            if score is not None:
                saver.best_model_score = torch.tensor(score)
        if not saver.save_last:
            continue
        last = _fetch_first(newest_first, trial, local)
        if last:
            saver.last_model_path = os.path.join(local, last, FILE)
            saver._find_last_checkpoints = partial(_only, saver.last_model_path)


def _only(path: str, trainer: Any) -> set[str]:
    return {path}


def _stored(trial: Folder) -> dict[str, _Monitored]:
    stored = {}
    for name in filter(CHECKPOINT_NAME.fullmatch, trial.folders()):
        try:
            stored[name] = _Monitored(**json.loads((trial / name).read(_RECORD)))
        except FileNotFoundError:
            continue  # The sweep has just deleted it, or it is from before such records.
    return stored


def _fetch_first(names: list[str], trial: Folder, local: str) -> str | None:
    """Fetch the first that is still there, as the sweep deletes checkpoints meanwhile."""
    for name in names:
        target = Path(local, name, FILE)
        target.parent.mkdir(exist_ok=True)
        try:
            if not target.exists():
                _fetch(trial / name / FILE, target)
        except FileNotFoundError:
            continue
        return name
    return None


def _fetch(source: Folder, target: Path) -> None:
    """Download a checkpoint, or link to a local one.

    A hard link costs nothing, and outlasts the sweep's deletion. A sharded checkpoint is a folder, which has none.
    """
    if not source.is_local:
        copy_files(source.path, str(target), source_filesystem=source.filesystem)
        return
    try:
        os.link(source.path, target)
    except FileNotFoundError:
        raise
    except OSError:
        target.symlink_to(os.path.abspath(source.path))
