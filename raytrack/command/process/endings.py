"""Tell from how a program's processes ended whether its trial is finished, whatever a shell around them returned."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from raytrack.inside import ending
from raytrack.inside.notes import Joined


@dataclass
class Member:
    """A process that has worked for the attempt."""

    joined: Joined
    looked: bool = False  # For the checkpoint to resume from.
    reported: bool = False  # By ``session.report``.

    @property
    def script(self) -> str:
        return os.path.basename(self.joined.words[0])


def how_it_exited(code: int) -> str:
    """A shell gives 128 plus the number of the signal that ended its child."""
    for number in signal.Signals:
        if code == 128 + number:
            return f"was ended by {number.name}"
    return f"exited with code {code}"


def hidden_failure(members: list[Member], scratch: Path) -> str | None:
    """Say what went wrong with the first process that did not end well, in a command that returned 0."""
    for member in members:
        end = ending.of(scratch, member.joined.pid)
        if end.is_good or not member.joined.accountable:
            continue
        if end.signal is not None:
            return f"{member.script} ended early, as it got {end.signal.name}."
        what = "was killed" if end.code is None else how_it_exited(end.code)
        return f"{member.script} {what}, though the command around it returned 0."
    return None


def idle_second_run(members: list[Member], scratch: Path) -> str | None:
    """Name a script that was run again after it had ended, found its first run's checkpoint, and trained nothing."""
    runs = [member for member in members if member.looked and member.joined.rank == 0]
    for first in runs:
        ended_at = ending.of(scratch, first.joined.pid).time
        for second in runs:
            is_later = ended_at is not None and second is not first and second.joined.time > ended_at
            if is_later and second.script == first.script and not second.reported:
                return second.script
    return None
