"""Saves and restores a training state as a ``torch.distributed.checkpoint`` (DCP) folder.

A save has two halves. ``staging.Stager.stage`` copies the state to host memory while the loop waits. ``Staged.write``
stores that copy, from any thread, while the loop goes on. Neither uses a process group, and nor does ``loading.load``.

Those modules import torch. A program that has no need of it saves its state through ``without_torch.py``.
"""
