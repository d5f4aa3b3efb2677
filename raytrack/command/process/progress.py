"""A program's side of the watchdog: pass its signs of progress on, and tell whether it had finished when it hung."""

import time
from pathlib import Path

from raytrack.command.process.witness import Witness
from raytrack.inside import ending, signs
from raytrack.session.links import Link

_LOOK_SECONDS = 0.25


class Progress:
    """The trial's process calls ``look`` while the program runs. ``stall`` is the driver's verdict, once it has one."""

    def __init__(self, link: Link, witness: Witness, scratch: Path) -> None:
        self.stall: str | None = None
        self.had_finished = False  # When it stalled, it had given its result and only failed to exit.
        self._link = link
        self._witness = witness
        self._scratch = scratch
        self._files = signs.Files(scratch)
        self._last_sign = signs.STEP
        self._doing = signs.STEP
        self._due = 0.0

    def look(self) -> None:
        if self.stall or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + _LOOK_SECONDS
        sign = self._files.news()
        self._last_sign = sign or self._last_sign
        doing = self._after_training() or self._last_sign
        if sign or doing != self._doing:
            self._doing = doing
            signs.give_for(self, doing)

        brief = self._link.news()
        if brief and brief.stall:
            self.stall = brief.stall
            self.had_finished = self._has_finished()

    def _has_finished(self) -> bool:
        if self._has_failed() or not self._witness.has_result():
            return False
        if self._witness.made_last_report or self._doing == signs.EXIT:
            return True
        return self._doing == signs.END and not self._has_later_stage()

    def _has_later_stage(self) -> bool:
        """Tell whether the command has started another Python since those that report ended. It may be to train."""
        ended_at = max(ending.of(self._scratch, pid).time or 0.0 for pid in self._leaders())
        # Each makes its file as it starts, and has yet to write to it.
        return any(path.stat().st_mtime > ended_at for path in (self._scratch / "stacks").glob("*"))

    def _leaders(self) -> list[int]:
        members = list(self._witness.members.values())
        return [member.joined.pid for member in members if member.joined.accountable and member.joined.rank == 0]

    def _after_training(self) -> str | None:
        """Return ``EXIT`` if the processes that report are closing down, and ``END`` if they are gone."""
        leaders = self._leaders()
        if not leaders or self._has_failed():
            return None
        running = [pid for pid in leaders if ending.of(self._scratch, pid).code is None]
        if not running:
            return signs.END
        if all(self._files.doing(pid) == signs.EXIT for pid in running):
            return signs.EXIT
        return None

    def _has_failed(self) -> bool:
        for member in list(self._witness.members.values()):
            end = ending.of(self._scratch, member.joined.pid)
            if member.joined.accountable and (end.code or end.signal):
                return True
        return False
