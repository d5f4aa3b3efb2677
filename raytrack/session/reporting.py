"""The functions of ``session``. They check their arguments, and pass them to the loop that is calling."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from raytrack.metrics.checks import whole_number
from raytrack.session import checkpoints, loop
from raytrack.session.links import in_a_thread
from raytrack.timing.timer import Timer


def report(
    metrics: Mapping[str, Any],
    checkpoint: Any = None,
    timer: Timer | None = None,
    *,
    state: dict[str, Any] | None = None,
    move: bool = False,
    step: int | None = None,
    scored_later: bool = False,
    wait: bool = True,
    final: bool = False,
    timeout: float | None = None,
) -> dict[str, Any] | None:
    """Report one step, and return the metrics as they were sent. Every rank must call it equally often.

    ``state`` is stored as a ``torch.distributed.checkpoint`` folder, which ``dcp.load`` reads without raytrack, apart
    from values that hold a numpy array of 1 MiB or more. A process that has not imported torch stores one pickle
    instead, unless the state nests an object with ``state_dict`` or has a part that cannot be restored in place.

    Two saves can be in flight, and a third waits. A stop, a pause or the loop's end waits for them, for up to two
    hours. Ctrl-C does not wait. The copy waits for the current CUDA stream only. The loop waits for the upload under
    PBT and HyperBand, in a plain ``TorchTrainer``, and without ``TrackingCallback``.

    If the upload of a moved folder fails, its files stay in a ``.raytrack-upload-*`` folder that the error names. A
    worker that is killed during the upload leaves that folder too.

    With ``wait=False``, a scheduler sees a report as many steps late as the host is ahead of the GPU, and a stopped
    loop may run one more step. Held reports are dropped if the loop raises or is stopped. A bad value in a tensor
    raises from the later call that reads it. The call still waits for the other ranks' hosts.

    raytrack's schedulers do not count ``step=0`` towards a rung or ``max_t``. Ray's own schedulers and ``stop=`` do,
    and they do not see a score that comes later than its checkpoint. After a resume, only the step that the trial
    resumes from can still get such a score.

    A ``DTensor`` becomes its whole value, so every rank must report it. In a plain ``TorchTrainer`` the call blocks for
    Train's poll, and a NaN in a checkpoint's metrics can break Train's own resume.

    Args:
        metrics: Nested as you like. Tensors and numpy values become numbers. ``raytrack.reduce`` marks
            those to combine across ranks.
        checkpoint: Ray's ``Checkpoint`` or a local folder. The files of all ranks form one checkpoint.
        timer: Its spans since the last report are summarised across ranks and added.
        state: A dict of tensors, objects with ``state_dict`` and plain values, given on every rank. It is copied to
            host memory now, and written in the background as this report's checkpoint. ``load_state`` restores it.
        move: Take the ``checkpoint``'s folder over, by a rename or else by an upload in the background.
        step: The training step, recorded as ``global_step``; 0 is before training. Metrics for a step whose
            checkpoint was already reported join that checkpoint and its row.
        scored_later: This checkpoint's score will come in such a report. It is not deleted until then.
        wait: False returns ``None`` without waiting for the GPU or for Tune. The report goes, in order, once its
            tensors and spans are ready. One with a checkpoint on any rank still goes before the call returns.
        final: Send this report and all before it now, even with ``wait=False``.
        timeout: Seconds to wait for the other ranks before failing; 30 minutes unless set.
    """
    if timer is None and final and wait:
        raise ValueError("final is for a timer or for wait=False; pass one of them too")
    if step is not None:
        step = whole_number("step", step, least=0)
    if scored_later and (step is None or (checkpoint is None and state is None)):
        raise ValueError("scored_later is for a report with a checkpoint and a step=, by which its score finds it")
    if not isinstance(wait, bool):
        raise TypeError(f"wait must be True or False, got {wait!r}")
    current = loop.current()
    checkpoints.check_arguments(checkpoint, state, move)
    checkpoint = checkpoints.as_checkpoint(checkpoint, current.checkpoint_at)
    is_state = state is not None
    save = None
    if is_state or checkpoint:
        save = checkpoints.Save(checkpoint, move, is_state, scored_later, state)
    sent = current.report(metrics, step, save, timer, wait or final, timeout)
    if not wait:
        return None
    return sent


def should_save(every: float | str | None = None) -> bool:
    """Whether this step's report should have a checkpoint. Every rank calls it, and gets the same answer.

    It is true after a preemption notice, and the attempt then ends at that save. It is also true when the scheduler
    needs a checkpoint to pause on.

    Where a step takes under a second, the ranks confer less often, so the answer can come one report later. ``"auto"``
    saves at a trial's first step to measure the cost, and then follows Young's and Daly's rule. It assumes four hours
    between crashes until the sweep has had one.

    Args:
        every: It is true this many seconds after the last save, too. ``"auto"`` chooses the period from the measured
            cost of a save and the sweep's interruptions so far.
    """
    current = loop.current()
    return current.prompts.ask(every, current.ranks())


def get_checkpoint() -> Any:
    """Ray's ``Checkpoint`` to resume from; ``None`` on a fresh start and outside Ray.

    A command's program gets an object with the same attributes and methods, which spares it importing Ray.
    """
    current = loop.current()
    current.looked = True
    return current.checkpoint()


def load_state(state: dict[str, Any]) -> bool:
    """Fill ``state`` and its objects, in place, from the checkpoint to resume from. Returns whether there was one.

    That checkpoint must have been saved by ``report(state=...)``, on any number of workers. Each mutable value is
    restored in place, and the weights and the optimizer are then compared with a fingerprint from the save.

    Numbers, strings, tuples, frozen dataclasses and iterators are replaced, so read those from the dict. A value that
    differs by rank goes back to its own rank, and a new rank gets rank 0's. An optimizer takes the config's learning
    rate if that has changed since the save.

    DDP's parameters and optimizer state must be equal on all ranks, which rules out local SGD. Optimizer state is
    matched by the order of the parameters. Under FSDP2 it is resharded only where it has the parameter's shape, so not
    Adafactor's. FSDP1 is untested. An object without ``state_dict`` is pickled whole, and each rank copies all of it.
    The files hold pickles, so load only checkpoints that you trust.

    Args:
        state: A dict with the same keys as the one that was saved.
    """
    checkpoints.check_state(state)
    current = loop.current()
    checkpoint = get_checkpoint()
    may_hold_tensors = current.in_ray and "torch" in sys.modules
    if may_hold_tensors:
        from raytrack.state.loading import note_config

        note_config(state)
    if checkpoint is not None:
        rank = None
        if not current.has_ranks:
            rank = 0
        checkpoints.restore(state, checkpoint, rank)
    if may_hold_tensors:
        # The first save may be the one that a notice asks for, which has no time to allocate.
        in_a_thread(partial(checkpoints.stager().prepare, state))
    return checkpoint is not None


def validation_rollouts(step: int, usual: int, *, k: int = 1, every: int | None = None) -> int:
    """How many rollouts of each prompt the scheduler wants at ``step``; 0 if it wants no validation.

    ``PassKHalvingScheduler`` wants one at each rung and at ``max_t``. With a ``validation_share`` below 0.3, it also
    wants one every ``max_t / 10``, with twice the usual rollouts from ``max_t / 5`` on. Otherwise it wants one every
    ``max_t / 5``, with half the usual rollouts. With ``confidence``, a validation near the target makes the next one
    four times the usual size.

    Args:
        step: In the units of the scheduler's ``time_attr``.
        usual: The rollouts a prompt that you would draw without a plan.
        k: The answer is never below it.
        every: Your own period, in place of the plan's. With neither, every step validates.
    """
    whole_number("step", step, least=0)
    if whole_number("usual", usual) < whole_number("k", k):
        raise ValueError(f"usual={usual} rollouts are too few for k={k}")
    if every is not None:
        whole_number("every", every)
    return loop.current().validations.rollouts(step, usual, k, every)
