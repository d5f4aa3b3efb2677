"""Make an event of the text that Ray writes to a trial's ``error.txt``."""

import re

from raytrack.engine.events import Failed

_ENTRY = re.compile(r"^Failure # \d+ \(occurred at .*\)\n", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_FRAME = re.compile(r'^  File "(?:.*[/\\](?=.+[/\\].+", line))?(.*)", line \d+.*\n(?:    .*\n)*', re.MULTILINE)
_MOST_ERROR, _MOST_TRACE = 500, 4000


def last_failure(text: str, time: float) -> Failed:
    """The error is what follows the last frame. A worker that died has no frames, and Ray's account of it is used."""
    text = _COLOUR.sub("", _ENTRY.split(text)[-1]).strip() + "\n"
    frames = list(_FRAME.finditer(text))
    said = text[frames[-1].end() :] if frames else text
    # Those lines of a death that name the actor's process would make each trial's error its own.
    lines = [line for line in said.splitlines() if line.strip() and (frames or not line.startswith("\t"))]
    error = " ".join(" ".join(lines).split()) or "an error with no message"
    # A frame keeps the last two parts of its path, so that the journal says nothing of where the code was installed.
    trace = _FRAME.sub(lambda frame: f'  File "{frame[1]}{text[frame.end(1) : frame.end()]}', text).rstrip()
    if len(trace) > _MOST_TRACE:
        start = max(0, len(trace) - len(said.rstrip()) - _MOST_TRACE // 2)
        trace = f"…{trace[start : start + _MOST_TRACE]}…"
    return Failed(error if len(error) <= _MOST_ERROR else f"{error[:_MOST_ERROR]}…", time, trace)
