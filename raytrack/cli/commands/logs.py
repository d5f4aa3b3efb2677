"""``raytrack logs``: what one trial printed."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timezone

import click

from raytrack import _masking
from raytrack._log import printable
from raytrack.cli import phrases
from raytrack.cli.commands.options import experiment_argument
from raytrack.engine.events import STALL, Failed
from raytrack.results.experiment import open_sweep
from raytrack.results.logs import Printed, TrialOutput, Unattended
from raytrack.steering.stopping import locate_trial
from raytrack.store.logs import BLOCK_BYTES

_BAR_SECONDS = 10.0  # A progress bar that is being followed gets a new line this often.
_COLOUR_OR_CURSOR = re.compile(r"\x1b\[(?:[\d;]*m|\d*[AK]|\?25[hl])")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@click.command()
@experiment_argument
@click.argument("trial")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the trial ends.")
def logs(path: str, trial: str, follow: bool) -> None:
    """Print the output of TRIAL (an id, or the end of one), over all its attempts."""
    sweep = open_sweep(path)
    trial_id, folder = locate_trial(sweep, trial)
    output = TrialOutput(folder)
    pieces: Iterator[Printed | Failed | Unattended] = output.so_far()
    if follow:
        pieces = output.follow()
    printer = _Printer()
    for piece in pieces:
        if isinstance(piece, Printed):
            printer.output(piece)
        elif isinstance(piece, Failed):
            printer.failure(piece)
        elif isinstance(piece, Unattended):
            printer.end_bars()
            click.echo(f"No driver is running the sweep. {phrases.how_to_resume(sweep.by_command)}", err=True)
    printer.end_bars()
    if not printer.has_printed:
        remark = f"No output of trial {trial_id} is stored."
        if not sweep.tracked:
            remark += " It takes TrackingCallback to keep it."
        click.echo(printable(remark), err=True)
    if output.stop:
        click.echo(printable(f"==> Stopped: {output.stop.reason}."))


class _Printer:
    """Prints a program's output as plain text: no secret, no control code, and of a progress bar its last state."""

    def __init__(self) -> None:
        self.has_printed = False
        self._secrets = _masking.secrets_among(os.environ)
        self._heading = ""
        self._bars: dict[str, str] = defaultdict(str)  # By heading: the state of a line that has yet to end.
        self._bar_due = time.monotonic() + _BAR_SECONDS

    def output(self, piece: Printed) -> None:
        self.has_printed = True
        heading = _heading_of(piece)
        if heading != self._heading:
            self.end_bars()
        text = self._bars.pop(heading, "") + piece.data.decode(errors="backslashreplace")
        lines, newline, unended = text.rpartition("\n")
        if newline:
            self._under(heading, lines)
        bar = _last_state(unended)
        if not bar:
            return
        if unended.endswith("\r") and len(bar) < BLOCK_BYTES and time.monotonic() < self._bar_due:
            self._heading_once(heading)
            self._bars[heading] = f"{bar}\r"
        else:
            self._bar_due = time.monotonic() + _BAR_SECONDS
            self._under(heading, bar)

    def failure(self, failure: Failed) -> None:
        """Print a failure. Ray hands a function's traceback to the driver, so only the journal has that."""
        self.end_bars()
        self._heading = ""
        what = "Failed"
        if failure.kind == STALL:
            what = "Stalled"
        self._print(f"==> {what}{phrases.after_steps([failure.shown_step])}: {phrases.cause(failure.error)}")
        if failure.trace and failure.kind != STALL and "ProgramFailed" not in failure.trace and not failure.log:
            self._print(failure.trace)

    def end_bars(self) -> None:
        for heading in list(self._bars):
            self._under(heading, self._bars.pop(heading))

    def _under(self, heading: str, text: str) -> None:
        self._heading_once(heading)
        self._print(text)

    def _heading_once(self, heading: str) -> None:
        if heading != self._heading:
            self._heading = heading
            self._print(heading)

    def _print(self, text: str) -> None:
        text = _COLOUR_OR_CURSOR.sub("", text)
        if "\r" in text:
            text = "\n".join(map(_last_state, text.split("\n")))
        text = _masking.masked_lines(_masking.without(self._secrets, text))
        text = _CONTROL.sub(lambda control: printable(control[0]), text)
        click.echo(text.encode(errors="backslashreplace"))


def _heading_of(piece: Printed) -> str:
    began = datetime.fromtimestamp(piece.log.began, timezone.utc)
    name = f"Attempt {piece.attempt}"
    if piece.log.source:
        name += f", {piece.log.source}"
    return f"==> {name} ({began:%Y-%m-%d %H:%M:%S} UTC)"


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
