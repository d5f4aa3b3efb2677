"""Keep a program on its trial's GPUs, whatever it sets ``CUDA_VISIBLE_DEVICES`` to. ``sitecustomize.py`` calls it.

A script that names GPUs was written for a machine of its own. So its GPU 0 becomes the trial's first, and so on.
Like the hook, this file needs only the standard library of any Python 3.
"""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

VISIBLE = "CUDA_VISIBLE_DEVICES"
REFUSAL = "refusal"  # A file in the attempt's scratch folder: why the command cannot be confined.


def listed(devices: str) -> list[str]:
    """Split a value of the variable. CUDA reads no further than an entry that is no device, such as -1."""
    names = []
    for name in devices.replace(" ", "").split(","):
        if not (name.isdigit() or name.startswith(("GPU-", "MIG-"))):
            break
        names.append(name)
    return names


def translated(asked: list[str], own: list[str]) -> list[str] | None:
    """Choose those of a trial's ``own`` GPUs that stand for the ones ``asked`` for, or ``None`` if none can."""
    if not own:
        return []
    if set(asked) <= set(own):
        return asked
    if all(name.isdigit() and int(name) < len(own) for name in asked):
        return [own[int(name)] for name in asked]
    if len(asked) == len(own):
        return own
    return None


def of_trial() -> list[str]:
    return listed(os.environ["RAYTRACK_GPUS"])


def confined(devices: str, setting: str = VISIBLE) -> str:
    """Translate a list of GPUs that the command has given as ``setting``, or refuse it."""
    own = of_trial()
    chosen = translated(listed(devices), own)
    if chosen is None:
        refuse(
            f"The command sets {setting}={devices}, and a trial has {len(own)} GPUs on a node, which count from 0. "
            "Leave that setting out, or change --gpus."
        )
    return ",".join(chosen)


def refuse(reason: str) -> NoReturn:
    """End this process, and leave the reason for the trial, which stops the sweep."""
    with open(os.path.join(os.environ["RAYTRACK_SCRATCH"], REFUSAL), "w") as file:
        file.write(reason)
    print(reason, file=sys.stderr, flush=True)
    os._exit(1)


class _Environment(type(os.environ)):  # type: ignore[misc]
    def __setitem__(self, name: str, value: Any) -> None:
        if name == VISIBLE and isinstance(value, str) and "RAYTRACK_GPUS" in self:
            value = confined(value)
        super().__setitem__(name, value)


def confine_this_process() -> None:
    """Translate the variable as it is now, and whenever this process sets it."""
    if "RAYTRACK_GPUS" not in os.environ:
        return
    os.environ.__class__ = _Environment
    os.environ[VISIBLE] = os.environ.get(VISIBLE, os.environ["RAYTRACK_GPUS"])
