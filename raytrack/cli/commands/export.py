"""``raytrack export``: write the winner as a model. ``raytrack/export`` does the work, and this shows its progress."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from raytrack.cli import phrases
from raytrack.cli.commands.options import experiment_argument, ranking_options
from raytrack.cli.terminal import show

_REPRINT_SECONDS = 10.0


@click.command()
@experiment_argument
@click.argument("folder")
@click.option("--from", "wanted", metavar="TRIAL[/CHECKPOINT]", help="This trial's best, or this checkpoint.")
@click.option("--adapter", is_flag=True, help="Keep a LoRA adapter apart from its base model.")
@click.option("--base", metavar="MODEL", help="The base model's folder or NAME[@REVISION], if it has moved.")
@ranking_options
def export(
    path: str, folder: str, wanted: str | None, adapter: bool, base: str | None, metric: str | None, mode: str | None
) -> None:
    """Write the winner to FOLDER, as a model that transformers and vLLM load."""
    from raytrack.export import exporting

    request = exporting.Request(path, folder, wanted, metric, mode, adapter, base)
    with _cleaning_up_on_signals(), _Steps().shown() as steps:
        exported = exporting.export(request, steps)

    result = exported.result
    origin = exported.choice.name
    if result.point is not None:
        origin += f", with {result.metric} {phrases.point(result.point)} at step {result.point.shown_step}"
    show(f"Exported {exported.made.what} to {exported.folder}.", f"It is {origin}.", *exported.made.remarks)
    if result.is_winner and not result.is_finished:
        show("The sweep has not finished, so a later checkpoint may still win.")


@contextmanager
def _cleaning_up_on_signals() -> Iterator[None]:
    """Let SIGTERM and a closed terminal unwind the export, as Ctrl-C does, so that it removes what it has written."""
    before = {}
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup has it ignored.
            before[number] = signal.signal(number, lambda received, frame: sys.exit(128 + received))
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class _Steps:
    """Shows each step on stderr: as a bar in a terminal, and as a line now and then in a log."""

    def __init__(self) -> None:
        self._console = Console(stderr=True)
        columns = [TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()]
        self._bars = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bars.add_task("Reading the sweep", total=None)
        self._printed_at = 0.0

    @contextmanager
    def shown(self) -> Iterator["_Steps"]:
        if not self._console.is_terminal:
            yield self
            return
        with self._bars:
            yield self

    def step(self, doing: str, total_bytes: int = 0) -> None:
        if total_bytes:
            doing += f" ({phrases.size(total_bytes)})"
        self._bars.remove_task(self._task)
        self._task = self._bars.add_task(doing, total=total_bytes or None)
        self._print(doing)

    def advance(self, byte_count: int) -> None:
        self._bars.advance(self._task, byte_count)
        if time.monotonic() - self._printed_at > _REPRINT_SECONDS:
            (task,) = self._bars.tasks
            self._print(f"{task.description}: {task.percentage:.0f}%")

    def _print(self, text: str) -> None:
        self._printed_at = time.monotonic()
        if not self._console.is_terminal:
            click.echo(text, err=True)
