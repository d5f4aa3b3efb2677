"""Find why an attempt failed, in a program's output or in Ray's account, and say it in one line.

The last error that was printed is often not the cause. When one rank fails, the others say that they have lost it, and
then the launcher says that a child has failed. So each error gets a ``Weight``, and the last of the heaviest is taken.
An error after which the training visibly went on was handled, and is set aside.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import IntEnum

from raytrack._masking import masked

_MOST_CHARACTERS = 500
_MOST_IN_A_CHAIN = 240  # Of each of its two errors.
_PROGRESS_LINES = 3  # So many after an error show that the training went on.
_SHELL_LINES = 5  # A shell goes on after an error, so one counts only among this many last lines.

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# What torch, torchrun, Ray, vLLM and Python's exception groups put before each line of a process.
_PREFIX = re.compile(
    r"(?:\[(?:rank|default)\d+\]: ?|\([^()]{0,80}pid=\d+[^()]{0,40}\) ?|ERROR [\d :-]+\[[\w./]+:\d+\] ?| +\| )*"
)
_FRAME = re.compile(r'\s*File ".*", line \d+')
_AFTER_FRAMES = re.compile(r"(?:[\w<>]+\.)*_?[A-Z]\w*(?:\(\w+\))?(?::.*)?|[\w.]+\.(?:error|timeout|gaierror):.*")
_NAMED_ERROR = re.compile(r"\s*((?!nccl)[\w.]*(?:Error|Exception): .*)")
_LINKS = {
    "The above exception was the direct cause": "caused by",
    "During handling of the above exception": "while handling",
}
_NOT_FATAL = re.compile(r"Exception ignored|Exception in thread|Error in atexit|--- Logging error")
_USAGE = re.compile(
    r"[\w./ -]{1,80}: error: .+|Error: .+|\S*python[\d.]*: (?:can't open file|No module named|Error while).+"
    r"|Could not (?:override|append to config|find) .+|.{1,200} could not be started: .+"
)
_SHELL = re.compile(
    r"\S+: .{0,300}(?:not found|Permission denied|No such file or directory|unbound variable|[Ss]yntax error.*)"
)
_NATIVE = re.compile(
    r"(?<=what\(\):).+|Watchdog caught collective.+|Fatal Python error.+|(?:CUDA|HIP) (?:out of memory|error).*"
    r"|^.{0,200}(?:[Oo]ut of memory|oom[-_]kill|No space left on device).*"
)
_SIGNAL_BY_LAUNCHER = re.compile(r"Signal \d+ \((SIG\w+)\) received by PID|died with <Signals\.(SIG\w+)")
_SIGNAL_BY_SHELL = re.compile(r"(?:\S+: line \d+: +\d+ )?(Killed|Segmentation fault|Aborted|Bus error)(?: {2}| \(|$)")
_SHELLS_WORDS = {"Killed": "SIGKILL", "Segmentation fault": "SIGSEGV", "Aborted": "SIGABRT", "Bus error": "SIGBUS"}
_KILLED_UNDER_DEEPSPEED = "exits with return code = -9"
_TORCHRUNS_SUMMARY = re.compile(r"Root Cause \(first observed failure\):.{0,400}?rank +: (\d+)", re.DOTALL)
_NEWS_OF_A_FAILURE = re.compile(
    r"torch[./]distributed[./]elastic.*(?:closing signal|failed \(exitcode)|^Traceback \(most|^terminate called"
)
_SAYS_NOTHING = re.compile(r"[\w.]*(?:ChildFailedError|ExceptionGroup|StartTraceback|RayTaskError)\b")
_ECHO = re.compile(
    r"Connection (?:closed|reset) by peer|remote process exited|ncclRemoteError|lost its connection to"
    r"|communicator was aborted|[Ss]ee root cause above|See stack trace|Failed to recv|Broken pipe"
    r"|^[\w.]*(?:CalledProcessError|SignalException|KeyboardInterrupt|EngineDeadError|WorkerGroupError|RanksApart)\b"
)
_PROGRESS = re.compile(r"\d+%\||\d(?:it/s|s/it)|\b(?:step|epoch|iter|iteration|loss)\b['\"]?[ :=]+\d", re.IGNORECASE)
_CLOSING_WORDS = re.compile(r"wandb:|Set the environment variable HYDRA|\[W\d+ |\s|.*Warning: |\W*$")
# The advice and the figures that follow the errors of torch and Ray.
_BOILERPLATE = re.compile(
    r"(?<=\.) (?:GPU \d+ has a total|Memory on the node|There are some potential root causes|Some common causes).*"
    r"| (?:CUDA kernel errors might be|Search for `cuda|Exception raised from).*"
)
_RAYS_FRAME = re.compile(r'^  File ".*", line \d+.*\n(?:    .*\n)*', re.MULTILINE)
_OF_A_PROGRAM = re.compile(r"(output_[\w.-]+\.log) ends with:\n(?:    .*\n)*(.*)")
_PROGRAM_FAILED = re.compile(r"^[\w.]*ProgramFailed: ")
# Sizes, addresses, ids and temporary names differ between attempts that fail for one reason. An exit code does not.
_INCIDENTAL = re.compile(
    r"(?<=/)(?:[^/\s]*\d{3}[^/\s]*|(?:raytrack-|tmp)\w{8})"
    r"|(?<!code )-?\b(?:0x)?[0-9a-f]*\d[0-9a-f._]*(?: ?(?:[kKMGT]i?B|bytes)\b)?"
)

KILLED = "The kernel does that when the machine runs out of memory."


class Weight(IntEnum):
    """How surely a line of output is the cause."""

    NONE = 0
    GUESS = 1  # It is merely the last line.
    ECHO = 2  # It follows from another process's failure.
    SIGNAL = 3
    NATIVE = 4  # From CUDA, NCCL or the interpreter, with no traceback.
    OWN = 5


@dataclass(frozen=True)
class Cause:
    text: str = ""
    weight: Weight = Weight.NONE


@dataclass(frozen=True)
class _Line:
    number: int
    source: str  # Its prefix, which tells the processes apart.
    text: str


@dataclass(frozen=True)
class _Error:
    line: _Line
    text: str
    weight: Weight
    link: str = ""  # How it follows from ``root``.
    root: str = ""  # The first error of its chain.

    def __str__(self) -> str:
        if not self.root or self.root in self.text:
            return _shortened(self.text, _MOST_CHARACTERS)
        return f"{_shortened(self.text, _MOST_IN_A_CHAIN)} ({self.link} {_shortened(self.root, _MOST_IN_A_CHAIN)})"


def in_output(output: str) -> Cause:
    """Find the cause in the end of the output of a program that has failed."""
    lines = _lines_of(output)
    errors = _errors_in(lines)
    went_on_at = _went_on_at(lines)
    summary = _TORCHRUNS_SUMMARY.search(output)
    first_to_fail = None
    if summary:
        first_to_fail = f"[rank{summary[1]}]"

    def is_of_first_to_fail(error: _Error) -> bool:
        return first_to_fail is not None and first_to_fail in error.line.source

    fatal = [error for error in errors if error.line.number >= went_on_at]
    cause = max(fatal, key=lambda error: (error.weight, is_of_first_to_fail(error), error.line.number), default=None)
    if cause and cause.weight > Weight.SIGNAL:
        return Cause(str(cause), cause.weight)
    handled = [error for error in errors if error.weight > Weight.SIGNAL]
    for error in reversed(handled):
        if is_of_first_to_fail(error):  # The others may have gone on for a while without it.
            return Cause(str(error), error.weight)

    last_words = _last_words([line for line in lines if line.number >= went_on_at])
    if cause is None:
        return _guess(last_words, handled)
    if last_words and "SIGABRT" in cause.text:  # A rank that leaves its group without closing it is often aborted.
        return Cause(f"{cause} {last_words}", cause.weight)
    if last_words and first_to_fail and cause.weight is Weight.ECHO and not is_of_first_to_fail(cause):
        return Cause(last_words, cause.weight)
    return Cause(str(cause), cause.weight)


def of_error(text: str) -> str:
    """Say in one line what an error of a trial's is, given Ray's text of it."""
    text = _COLOUR.sub("", text).strip() + "\n"
    of_a_program = _OF_A_PROGRAM.search(text)
    if of_a_program:
        return masked(of_a_program[2])

    frames = list(_RAYS_FRAME.finditer(text))
    message = text
    if frames:
        message = text[frames[-1].end() :]
    # The lines that Ray indents name an actor's process, and would make each trial's error its own.
    lines = [line for line in message.splitlines() if not re.match(r"\t(?:class_name|actor_id|pid|name|ip)", line)]
    whole = _PROGRAM_FAILED.sub("", " ".join(" ".join(lines).split())) or "an error with no message"

    own = [error for error in _errors_in(_lines_of(text)) if error.weight is Weight.OWN]
    if not frames or not own:
        return masked(_shortened(whole, _MOST_CHARACTERS))
    for error in reversed(own):
        if whole.startswith(" ".join(error.line.text.split())):
            return masked(str(replace(error, text=whole)))
    if _ECHO.search(whole):
        return masked(str(own[-1]))
    return masked(_shortened(whole, _MOST_CHARACTERS))


def log_in(text: str) -> str:
    """Find the name of the log that a program's failure quotes. It is empty for any other error."""
    of_a_program = _OF_A_PROGRAM.search(text)
    if of_a_program is None:
        return ""
    return of_a_program[1]


def kind_of(error: str) -> str:
    """Reduce a cause to what is the same each time that it happens. Errors of one kind are "the same error"."""
    return _INCIDENTAL.sub("", error)


def _lines_of(output: str) -> list[_Line]:
    """Split output into lines. Each state of a progress bar is one, as an error may be printed between two."""
    lines = []
    for number, line in enumerate(re.split(r"[\r\n]+", _COLOUR.sub("", output))):
        prefix = _PREFIX.match(line)
        assert prefix is not None
        source = re.sub(r"ERROR [\d :-]+", "", prefix[0]).strip()
        text = line[prefix.end() :].rstrip()[: 4 * _MOST_CHARACTERS]
        if text:
            lines.append(_Line(number, source, text))
    return lines


def _went_on_at(lines: list[_Line]) -> int:
    """Find the last line after which the training visibly went on. Ray and W&B print some lines late."""
    progress = []
    for line in lines:
        is_part_of_an_error = line.text.startswith(" " * 4) or _NAMED_ERROR.match(line.text)
        is_printed_late = "pid=" in line.source or line.text.startswith("wandb:")
        if _PROGRESS.search(line.text) and not (is_part_of_an_error or is_printed_late):
            progress.append(line.number)
    if len(progress) < _PROGRESS_LINES:
        return 0
    return progress[-_PROGRESS_LINES]


def _errors_in(lines: list[_Line]) -> list[_Error]:
    by_source = defaultdict(list)
    for line in lines:
        by_source[line.source].append(line)
    errors = []
    for own_lines in by_source.values():
        errors += _errors_of_one_process(own_lines)
    for line in lines[-_SHELL_LINES:]:
        if _SHELL.fullmatch(line.text) and not any(error.line is line for error in errors):
            errors.append(_Error(line, line.text, Weight.OWN))
    return sorted(errors, key=lambda error: error.line.number)


def _errors_of_one_process(lines: list[_Line]) -> list[_Error]:
    errors: list[_Error] = []
    in_traceback = False
    is_fatal = True
    link = ""
    for place, line in enumerate(lines):
        text = line.text
        named = _NAMED_ERROR.fullmatch(text)
        if _FRAME.match(text):
            in_traceback = True
        elif _NOT_FATAL.match(text):
            is_fatal = False
        elif text.startswith(tuple(_LINKS)):
            link = next(words for start, words in _LINKS.items() if text.startswith(start))
        elif named or (in_traceback and _AFTER_FRAMES.fullmatch(text)):
            error = _raised(line, lines[place + 1 : place + 5], is_fatal)
            if link and errors:
                error = _chained(errors.pop(), link, error)
            errors.append(error)
            in_traceback, is_fatal, link = False, True, ""
        elif not (in_traceback and text.startswith(" " * 4)):
            errors += _without_traceback(line)
    return [error for error in errors if error.weight is not Weight.NONE]


def _raised(line: _Line, following: list[_Line], is_fatal: bool) -> _Error:
    """Make the error that a traceback ends in. Some messages say what matters only on a later line."""
    text = line.text.strip()
    after = [later.text.strip() for later in following]
    if _SAYS_NOTHING.match(text):
        return _Error(line, text, Weight.NONE)
    if "NCCL error" in text and "Last error:" in after[:-1]:
        text += f". {after[after.index('Last error:') + 1]}"
    elif after and (text.endswith(":") or "validation error" in text):
        text += f" {after[0]}"
    signal = _SIGNAL_BY_LAUNCHER.search(text)
    if signal:
        return _signalled(line, signal[2] or signal[1])
    if _ECHO.search(text) or not is_fatal:
        return _Error(line, text, Weight.ECHO)
    return _Error(line, text, Weight.OWN)


def _chained(earlier: _Error, link: str, error: _Error) -> _Error:
    """Join an error to the one that it was raised from. One that only passes the news on gives way to that."""
    if error.weight < earlier.weight:
        return replace(earlier, line=error.line)
    if earlier.weight is Weight.NONE:
        return error
    return replace(error, link=earlier.link or link, root=earlier.root or earlier.text)


def _without_traceback(line: _Line) -> list[_Error]:
    """Read a line that a parser of arguments, a native library, a launcher or a shell may have printed."""
    text = line.text.strip()
    if _USAGE.fullmatch(text):
        return [_Error(line, text, Weight.OWN)]
    if native := _NATIVE.search(text):
        if _ECHO.search(text):
            return [_Error(line, native[0].strip(), Weight.ECHO)]
        return [_Error(line, native[0].strip(), Weight.NATIVE)]
    if by_launcher := _SIGNAL_BY_LAUNCHER.search(text):
        return [_signalled(line, by_launcher[1] or by_launcher[2])]
    if by_shell := _SIGNAL_BY_SHELL.match(text):
        return [_signalled(line, _SHELLS_WORDS[by_shell[1]])]
    if text.endswith(_KILLED_UNDER_DEEPSPEED):
        return [_signalled(line, "SIGKILL")]
    return []


def _signalled(line: _Line, signal: str) -> _Error:
    text = f"One of its processes was ended by {signal}."
    if signal == "SIGTERM":  # That is how a launcher ends the ranks that are left.
        return _Error(line, text, Weight.NONE)
    if signal == "SIGKILL":
        text += f" {KILLED}"
    return _Error(line, text, Weight.SIGNAL)


def _last_words(lines: list[_Line]) -> str:
    """Quote the last line before others told of the failure. That is all that ``sys.exit("...")`` leaves."""
    last = ""
    for line in lines:
        if _NEWS_OF_A_FAILURE.search(line.text):
            break
        if not _CLOSING_WORDS.match(line.text):
            last = line.text
    if not last or _PROGRESS.search(last):
        return ""
    return f"Its last line: {_shortened(last, _MOST_IN_A_CHAIN)}"


def _guess(last_words: str, handled: list[_Error]) -> Cause:
    parts = []
    if last_words:
        parts.append(last_words)
    if handled:
        parts.append(f"An earlier error: {_shortened(handled[-1].text, _MOST_IN_A_CHAIN)}")
    if not parts:
        return Cause()
    return Cause(". ".join(parts), Weight.GUESS)


def _shortened(text: str, most: int) -> str:
    text = _BOILERPLATE.sub("", text)
    if len(text) > most:
        return f"{text[:most]}…"
    return text
