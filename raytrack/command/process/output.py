"""The file that takes a program's output during one attempt, and what its end says of a failure."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrack._log import printable
from raytrack._masking import masked_lines
from raytrack.engine import causes
from raytrack.engine.causes import Cause, Weight
from raytrack.store.folder import Folder
from raytrack.store.logs import LogCopier, Source

_LINES_SHOWN = 60  # torchrun puts 30 lines of its own after a rank's error.
_LONGEST_LINE = 1000
_LAST_BYTES = 256_000  # These are searched for that error, as every other rank may print a traceback after it.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FROM_OUTSIDE = re.compile(r"was ended by SIG(KILL|TERM|INT|HUP)|was killed|as it got SIG|of the trial was lost")
_KILLED = re.compile(r"was ended by SIGKILL")


@dataclass(frozen=True)
class Tail:
    """How one node's output ends."""

    log: str  # Its path in storage.
    lines: list[str]
    cause: Cause


class Output:
    """The program writes to ``path``, which is copied to the trial's log without the secrets that a script may echo.

    ``mask`` takes out those of the command. Each further node of a trial has a ``source``, and the first's ``began``.
    """

    def __init__(
        self,
        folder: Folder,
        scratch: Path,
        mask: Callable[[str], str] | None = None,
        source: str = "",
        began: str | None = None,
    ) -> None:
        self.path = scratch / f"output{source}.log"
        self.path.touch()
        self._copier = LogCopier(folder, [Source(self.path)], mask, source, began)
        self.began = self._copier.began
        self._log = f"{folder.path}/{self._copier.name}"

    def store_if_due(self) -> None:
        self._copier.copy_if_due()

    def store(self) -> None:
        self._copier.copy()

    def tail(self) -> Tail:
        with self.path.open("rb") as file:
            start = max(0, self.path.stat().st_size - _LAST_BYTES)
            file.seek(start)
            text = _COLOUR.sub("", file.read(_LAST_BYTES).decode(errors="replace"))
        if start:  # It may begin in the middle of a secret.
            text = re.sub(r"^\S*", "", text)
        text = masked_lines(self._copier.masked(text))
        lines = [line.rstrip() for line in text.split("\n") if line.strip()]
        # Of a progress bar, only its last state.
        shown = [printable(line.rpartition("\r")[2][:_LONGEST_LINE]) for line in lines[-_LINES_SHOWN:]]
        return Tail(self._log, shown, causes.in_output(text))

    def explain(self, problem: str, others: Sequence[Tail] = ()) -> str:
        """Quote the end of the output, and then say in one line what the ``problem`` is and what caused it.

        Of several nodes, the one that most surely shows the cause is quoted, and of equals the first of ``others``.
        """
        tail = max([*others, self.tail()], key=lambda tail: tail.cause.weight)
        summary = printable(f"{problem.strip()} {_cause_of(problem, tail.cause)}".strip())
        if not tail.lines:
            return summary
        shown = "".join(f"    {line}\n" for line in tail.lines)
        return f"{tail.log} ends with:\n{shown}{summary}"

    def last_error(self) -> str:
        """Find the error that ended the program. It is empty if the output shows none."""
        cause = self.tail().cause
        if cause.weight <= Weight.GUESS:
            return ""
        return cause.text


def _cause_of(problem: str, cause: Cause) -> str:
    """Choose what to add to the problem. What a program printed does not explain a signal from outside."""
    if _KILLED.search(problem):
        return causes.KILLED
    if _FROM_OUTSIDE.search(problem) and cause.weight is not Weight.SIGNAL:
        return ""
    if cause.weight is Weight.GUESS and not re.search(r"exited with code [1-9]", problem):
        return ""
    if cause.weight is Weight.SIGNAL and "was ended by" in problem:
        return ""
    return cause.text
