"""Make an event of the text that Ray writes to a trial's ``error.txt``, and tell which kind of failure it was."""

import re

from raytrack.engine import causes
from raytrack.engine.events import ERROR, KILLED, REFUSAL, Failed

_ENTRY = re.compile(r"^Failure # \d+ \(occurred at .*\)\n", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# A frame of a traceback, which a program's output may have after a prefix. The group is the last two parts of its path.
_FRAME = re.compile(r'(?<=  File ")(?:.*[/\\](?=.+[/\\].+", line))?(.*)(?=", line \d+)')
_RAYS_FRAME = re.compile(r'^  File ".*", line \d+.*\n(?:    .*\n)*', re.MULTILINE)
_LOGS_FOLDER = re.compile(r"(?<=ProgramFailed: ).*/(?=output_[\w.-]+\.log ends with:)")
_MOST_TRACE = 4000  # Characters.

_ENDED_FROM_OUTSIDE = re.compile(
    r"was ended by SIG(?:KILL|TERM|HUP|INT)|was killed, though|ended early, as it got SIG|A signal cut training short"
    r"|The actor died unexpectedly|The actor is dead|worker died unexpectedly|ActorDiedError|ActorUnavailableError"
    r"|worker health check failed|is temporarily unavailable"
)
# It was given no way to report. Without that advice, a shell has hidden the exit code of an error.
_NEVER_REPORTS = re.compile(r"The program ended without a report\. (?:Give --trainer|raytrack saw no trainer)")
# A ``raise`` of ours that makes its error, and so passes on no other. An OSError or a timeout may not happen again.
_RAISED_BY_US = re.compile(
    r'File "[^"]*raytrack[/\\](?:(?:command|inside|integrations|metrics|passk|policy|session|state|timing|tune)[/\\]'
    r'[^"]+|reduce\.py)", line \d+.*\n.*\braise [\w.]+\(.*\n(?:(?!.*File ").*\n)*?.*?\b'
    r"(?:ValueError|TypeError|NotImplementedError|ReportError|StateMismatchError|ResumeError|NoPassRule|PartialRewards)"
    r": (.+)"
)


def last_failure(text: str, time: float) -> Failed:
    """Describe the file's last failure, as far as its text tells."""
    last_entry = _ENTRY.split(text)[-1]
    text = _COLOUR.sub("", last_entry).strip() + "\n"
    error = causes.of_error(text)
    return Failed(error, time, _trace(text), _kind(text, error), log=causes.log_in(text) or None)


def _kind(text: str, error: str) -> str:
    if _NEVER_REPORTS.search(error):
        return REFUSAL
    for ours in _RAISED_BY_US.finditer(text):
        if " ".join(ours[1].split())[:40] in error:  # Else the program caught it, and failed of something else.
            return REFUSAL
    is_from_setup = "error raised in its creation task" in text
    if _ENDED_FROM_OUTSIDE.search(error) and not is_from_setup:
        return KILLED
    return ERROR


def _trace(text: str) -> str:
    """Shorten a traceback to the part around the start of its message, and a program's output to its end.

    Paths keep their last two parts, so that the journal says nothing of where the code was installed.
    """
    trace = _FRAME.sub(r"\1", _LOGS_FOLDER.sub("", text))
    message_start = 0
    for frame in _RAYS_FRAME.finditer(trace):
        message_start = frame.end()
    trace = trace.rstrip()
    if len(trace) <= _MOST_TRACE:
        return trace
    if causes.log_in(text):
        return f"…{trace[-_MOST_TRACE:]}"
    start = max(0, message_start - _MOST_TRACE // 2)
    return f"…{trace[start : start + _MOST_TRACE]}…"
