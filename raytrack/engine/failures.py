"""Make an event of the text that Ray writes to a trial's ``error.txt``."""

import re

from raytrack.engine.events import Failed

_ENTRY = re.compile(r"^Failure # \d+ \(occurred at .*\)\n", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A frame of a traceback, with its source lines. The group is the last two parts of its path.
_FRAME = re.compile(r'^  File "(?:.*[/\\](?=.+[/\\].+", line))?(.*)", line \d+.*\n(?:    .*\n)*', re.MULTILINE)
_MOST_ERROR = 500  # Characters.
_MOST_TRACE = 4000


def last_failure(text: str, time: float) -> Failed:
    """Describe the file's last failure. The error is what follows its last frame."""
    last_entry = _ENTRY.split(text)[-1]
    text = _COLOUR.sub("", last_entry).strip() + "\n"
    frames = list(_FRAME.finditer(text))
    if frames:
        message = text[frames[-1].end() :]
        lines = message.splitlines()
    else:
        # A worker that died has no frames, and Ray's account of it is used. Its indented lines name the actor's
        # process, and would make each trial's error its own.
        message = text
        lines = [line for line in message.splitlines() if not line.startswith("\t")]
    return Failed(_on_one_line(lines), time, _trace(text, message))


def _on_one_line(lines: list[str]) -> str:
    words = " ".join(lines).split()
    error = " ".join(words) or "an error with no message"
    if len(error) > _MOST_ERROR:
        return f"{error[:_MOST_ERROR]}…"
    return error


def _trace(text: str, message: str) -> str:
    """Shorten a traceback to the part around the start of its ``message``."""
    trace = _FRAME.sub(_with_short_path, text).rstrip()
    if len(trace) <= _MOST_TRACE:
        return trace
    message_start = len(trace) - len(message.rstrip())
    start = max(0, message_start - _MOST_TRACE // 2)
    return f"…{trace[start : start + _MOST_TRACE]}…"


def _with_short_path(frame: re.Match[str]) -> str:
    """Keep the last two parts of a frame's path, so that the journal says nothing of where the code was installed."""
    after_path = frame.string[frame.end(1) : frame.end()]
    return f'  File "{frame[1]}{after_path}'
