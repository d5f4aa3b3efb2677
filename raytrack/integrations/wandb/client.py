"""W&B's client, set up for many runs in one driver, and the private names of it that raytrack needs."""

import glob
import os
import re
from contextlib import suppress
from typing import Any

import numpy as np
import wandb
from wandb.sdk.data_types.base_types.wb_value import WBValue
from wandb.sdk.lib import wbauth

SETTINGS = {
    # The driver's console, machine and code say nothing of a trial, and watching them is most of a run's cost.
    "console": "off",
    "silent": True,
    "x_disable_stats": True,
    "x_disable_meta": True,
    "disable_git": True,
    "x_save_requirements": False,
    # After wandb.init has given up on a server, it refuses that id as in use. So it never gives up.
    "init_timeout": 1e6,
    "x_graphql_retry_max": 10**6,
    "x_graphql_retry_wait_max_seconds": 10,
    "x_file_stream_retry_wait_max_seconds": 10,
}
_REFUSED = re.compile(r'"status":(409|410)\b|\b(409 Conflict|410 Gone)')


def mode_of(options: dict[str, Any]) -> str:
    """Return ``online``, ``offline`` or ``disabled``, for these arguments of ``wandb.init``."""
    mode = options.get("mode") or options["settings"].get("mode") or os.environ.get("WANDB_MODE")
    mode = mode or wandb.setup().settings.mode
    if mode in ("offline", "dryrun"):
        return "offline"
    if mode == "disabled":
        return "disabled"
    return "online"


def has_key(options: dict[str, Any]) -> bool:
    """Whether there is an API key. It asks no server, which may be down."""
    if options["settings"].get("api_key"):
        return True
    return bool(wbauth.authenticate_session(host=_host_of(options), source="raytrack", prompt=False))


def _host_of(options: dict[str, Any]) -> str:
    return str(options["settings"].get("base_url") or wandb.setup().settings.base_url)


def require_key(options: dict[str, Any]) -> None:
    if not has_key(options):
        host = _host_of(options)
        raise ValueError(
            f"there is no W&B API key for {host}. Run `wandb login`, set WANDB_API_KEY, or give WandbCallback an "
            "api_key. Or log with mode='offline', and send the runs later with `raytrack sync`."
        )


def is_taken(error: Exception) -> bool:
    """Whether ``wandb.init(resume="never")`` failed because a run of that id exists."""
    return "already exists" in str(error) or "is in use" in str(error)


def says_deleted(text: str) -> bool:
    return "deleted" in text and bool(_REFUSED.search(text) or "previously created" in text)


def is_deleted(folder: str, run_id: str) -> bool:
    """Whether the server refuses the run for good. The client retries that for ever, and says so only in its log."""
    lines = _last_log_lines(folder, run_id)
    refusals = [line for line in lines if _REFUSED.search(line)]
    # One conflict can also be two writes that met.
    lasting = len(lines) >= 3 and refusals[-3:] == lines[-3:]
    return lasting or any(says_deleted(line) or "fatal error" in line for line in refusals)


def _last_log_lines(folder: str, run_id: str) -> list[str]:
    """Read the end of the client's newest log of a run."""
    logs = glob.glob(f"{glob.escape(str(folder))}/*wandb/run-*-{glob.escape(run_id)}/logs/debug-internal.log")
    with suppress(OSError, ValueError), open(max(logs), "rb") as log:
        size = log.seek(0, os.SEEK_END)
        log.seek(max(0, size - 2**16))
        return log.read().decode(errors="replace").splitlines()
    return []


def wait_until_stored(artifact: Any) -> None:
    """Wait for an artifact's upload. ``artifact.wait()`` would also fetch the artifact back."""
    answer = artifact._save_handle.wait_or(timeout=None)
    problem = answer.response.log_artifact_response.error_message
    if problem:
        raise OSError(problem)


def uploaded_bytes(run: Any) -> int | None:
    with suppress(Exception):  # The run may have just finished.
        answer = run._interface.deliver_poll_exit().wait_or(timeout=1)
        return int(answer.response.poll_exit_response.pusher_stats.uploaded_bytes)
    return None


def kill_service() -> None:
    """End the client's service process. W&B's own exit handler waits for ever on a run that is still connecting."""
    connection = wandb.sdk.wandb_setup.singleton()._connection
    # A run of the user's own, or a service that another process started, is not ours to cut short.
    if wandb.run is None and connection and connection._proc and connection._cleanup:
        connection._cleanup()
        connection._proc._process.kill()


def loggable(value: Any, image: dict[str, Any], video: dict[str, Any]) -> Any:
    """Turn a value into one that W&B takes. ``image`` and ``video`` are the options for arrays that become media."""
    if isinstance(value, float | int | str | None | WBValue):
        return value
    if isinstance(value, np.ndarray) and 3 <= value.ndim <= 5:
        return _media(value, image, video)
    if isinstance(value, dict):
        return {str(key): loggable(item, image, video) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [loggable(item, image, video) for item in value]
    if hasattr(value, "tolist"):
        return loggable(value.tolist(), image, video)
    return str(value)


def _media(array: np.ndarray, image: dict[str, Any], video: dict[str, Any]) -> Any:
    """Three dimensions are an image, four a batch of images, and five a batch of videos."""
    if array.ndim == 3:
        return wandb.Image(array, **image)
    if array.ndim == 4:
        media = [wandb.Image(pixels, **image) for pixels in array]
    else:
        media = [wandb.Video(frames, **video) for frames in array]
    if len(media) > 1:
        return media
    return media[0]
