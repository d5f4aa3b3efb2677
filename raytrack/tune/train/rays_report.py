"""``ray.train.report``, in terms of ``session.report``. Each worker of ``as_trainable`` is pointed at it."""

from typing import Any

from raytrack import session
from raytrack._log import Once

_once = Once()


def report(
    metrics: dict[str, Any],
    checkpoint: Any = None,
    checkpoint_dir_name: str | None = None,
    checkpoint_upload_mode: Any = None,
    delete_local_checkpoint_after_upload: bool | None = None,
    **others: Any,
) -> None:
    mode = getattr(checkpoint_upload_mode, "name", "SYNC")
    advice = {
        "checkpoint_upload_fn": "raytrack uploads each checkpoint itself, to check that it has arrived",
        "validation": "give TrackingCallback an evaluator, which scores checkpoints while training goes on",
    }
    for name, value in others.items():
        if value:
            instead = advice.get(name, "leave it out")
            raise ValueError(f"as_trainable does not take ray.train.report's {name}: {instead}.")
    if checkpoint is not None and mode == "NO_UPLOAD":
        raise ValueError(
            "as_trainable does not take checkpoint_upload_mode=NO_UPLOAD, as it tracks only what is in the trial's own "
            "folder. With ASYNC, a folder on the same filesystem is renamed and not copied."
        )
    if checkpoint_dir_name is not None:
        _once.warn("name", "Tune names a trial's checkpoint folders, so checkpoint_dir_name is not used.")
    move = checkpoint is not None and bool(delete_local_checkpoint_after_upload)
    if checkpoint is not None and mode == "ASYNC" and not move:
        _once.warn(
            "async",
            "With delete_local_checkpoint_after_upload=False the folder stays yours, so the loop waits for its upload "
            "in spite of checkpoint_upload_mode=ASYNC.",
        )
    session.report(metrics, checkpoint, move=move)
