"""Saves and restores a training state as a ``torch.distributed.checkpoint`` (DCP) folder. Importing this loads torch.

A save has two halves. ``Stager.stage`` copies the state to host memory while the loop waits. ``Staged.write`` stores
that copy, from any thread, while the loop goes on. Neither uses a process group, and nor does ``load``.
"""

from raytrack.state.loading import StateMismatchError, load, note_config
from raytrack.state.staging import Staged, Stager
from raytrack.state.writing import OtherRankError

__all__ = ["OtherRankError", "Staged", "Stager", "StateMismatchError", "load", "note_config"]
