"""What ``raytrack sweep`` shows while the sweep runs, and when it has ended."""

import logging
import os
import re
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import click
from rich.console import Console
from rich.live import Live

from raytrack._log import printable
from raytrack.cli import phrases
from raytrack.cli.status_view import error_texts, status_view
from raytrack.cli.terminal import show
from raytrack.engine import causes
from raytrack.integrations.wandb.program_run import ProgramRun
from raytrack.results.activity import activity_of
from raytrack.results.failures import SharedError, shared_errors
from raytrack.results.leaderboard import BoardEntry, Leaderboard, leaderboard
from raytrack.results.seeds import by_config
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.store.folder import Folder
from raytrack.store.location import SHARED_OUTPUT, SWEEP

_TOP = 20
_REDRAW_SECONDS = 5.0
_REPRINT_SECONDS = 60.0
_RAY_PRINTS_ERRORS = "TUNE_PRINT_ALL_TRIAL_ERRORS"
_QUOTED_OUTPUT = re.compile(r"(\S*/.*output_[\w.-]+\.log) ends with:\n((?:    .*\n)*)(.*)")
_QUOTED_LINES = 5


@contextmanager
def showing(folder: Folder) -> Iterator[None]:
    """Show the leaderboard meanwhile. A terminal has one that is redrawn, and a log a new one now and then."""
    console = Console()
    over = threading.Event()
    live = Live(console=console, auto_refresh=False, transient=True)
    told: set[str] = set()  # The kinds of error that a log has had.

    def refresh() -> None:
        period = _REPRINT_SECONDS
        if console.is_terminal:
            period = _REDRAW_SECONDS
        while not over.wait(period):
            with suppress(OSError, ValueError):  # The sweep has yet to store anything, or says itself what is wrong.
                stored = StoredSweep.for_leaderboard(folder, None)
                board = leaderboard(stored)
                if not console.is_terminal:
                    board.errors = [error for error in board.errors if causes.kind_of(error.error) not in told]
                    told.update(causes.kind_of(error.error) for error in board.errors)
                table = status_view(board, by_config(stored, board), _TOP, activity_of(stored))
                if console.is_terminal:
                    live.update(table, refresh=True)
                else:
                    show(table)

    thread = threading.Thread(target=refresh, name="raytrack-leaderboard", daemon=True)
    with live, _without_rays_errors():
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join(_REDRAW_SECONDS)


@contextmanager
def _without_rays_errors() -> Iterator[None]:
    """Keep Ray from printing each attempt's traceback. The leaderboard has a line for each kind of error."""

    def is_news(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Trials did not complete")

    was_set = _RAY_PRINTS_ERRORS in os.environ
    os.environ.setdefault(_RAY_PRINTS_ERRORS, "0")
    logging.getLogger("ray.tune.tune").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("ray.tune.tune").removeFilter(is_news)
        if not was_set:
            del os.environ[_RAY_PRINTS_ERRORS]


def conclude(stored: StoredSweep, scheme: str, errors: list[Exception], needs_winner: bool) -> None:
    """Show the closing lines and write the report. A sweep that has no result to show is an error."""
    from raytrack.cli.report.page import render

    if not stored.finished:
        raise click.ClickException("The sweep was interrupted. The same command resumes it.")
    try:
        board = leaderboard(stored)
        if needs_winner and not board.ranked:
            board = leaderboard(stored, board.metric)  # The file names it, so it should have been reported.
    except ValueError as error:
        raise _no_winner(printable(error), shared_errors(stored), errors) from error
    view = replace(board, expected=None)  # What to expect of the leader comes after the winner's line.
    if not board.states.get("finished"):
        view.errors = []  # They are the command's own error.
    show(status_view(view, by_config(stored, board), _TOP, activity_of(stored)), "")
    if not board.states.get("finished"):
        raise _no_winner("no trial finished.", board.errors, errors)

    if not board.ranked and not needs_winner:
        show("The sweep file names no metric. To rank the trials, give `raytrack status` a --metric.")
    elif board.leader is None:
        raise _no_winner(f"no trial has a finite {board.metric!r}.", [], [])
    else:
        trial = next(trial for trial in stored.trials if trial.state.trial_id == board.leader.trial_id)
        _show_winner(board, board.leader, trial, scheme)
        _show_scripts_files(stored, board.leader, trial)
    stored.folder.write("report.html", render(stored))
    show(f"Report: {scheme}{stored.folder.path}/report.html")


def _show_winner(board: Leaderboard, winner: BoardEntry, trial: StoredTrial, scheme: str) -> None:
    assert winner.best is not None
    config = " ".join(f"{name}={value}" for name, value in winner.config.items())
    score = f"{board.metric} {phrases.point(winner.best)} at step {winner.best.shown_step}"
    show(f"Winner: trial {winner.trial_id}, with {score}. {config}")
    if trial.state.has_diverged:
        show("That trial diverged later, so its config is not safe to train for longer.")
    if board.expected:
        show(str(board.expected))
    if winner.checkpoint:
        show(f"Best checkpoint: {scheme}{winner.checkpoint}")
    else:
        show("There is no best checkpoint, as the sweep holds none with a score.")


def _show_scripts_files(stored: StoredSweep, winner: BoardEntry, trial: StoredTrial) -> None:
    """Say which of the files that the script wrote by itself are the winner's, and which are not."""
    sweep_files = stored.folder / SWEEP
    if sweep_files.has(SHARED_OUTPUT):
        path = os.fsdecode(sweep_files.read(SHARED_OUTPUT))
        show(f"Do not take the model in {path}: each trial saved there, so it is the last trial's.")
    if winner.checkpoint or not stored.by_command:
        return
    run = ProgramRun.of(trial.folder)
    if run is not None:
        show(f"What the winner saved in wandb.run.dir is in {run.files}.")
    show("A file that every trial wrote is the last trial's. To keep each one, put $RAYTRACK_TRIAL_ID in its path.")


def _no_winner(why: str, journalled: list[SharedError], raised: list[Exception]) -> click.ClickException:
    """Say why there is no winner, with a line for each kind of error. Ray's stand in if storage has none."""
    lines = [f"There is no winner: {why}"]
    if journalled:
        lines += error_texts(journalled)
    elif raised:
        lines.append(f"The last failure: {causes.of_error(str(raised[-1]))}")
    return click.ClickException("\n".join(map(printable, lines)))


def error_lines(error: Exception) -> str:
    """Make an error printable. A program's output that it quotes is cut, to nothing if that showed the cause."""
    text = _QUOTED_OUTPUT.sub(_shortened_quote, str(getattr(error, "cause", error)))
    return "\n".join(map(printable, text.splitlines()))


def _shortened_quote(quote: re.Match[str]) -> str:
    log, output, summary = quote.groups()
    if causes.in_output(textwrap.dedent(output)).weight > causes.Weight.GUESS:
        return f"{summary} (log: {log})"
    last_lines = output.splitlines()[-_QUOTED_LINES:]
    return "\n".join([f"{summary} {log} ends with:", *last_lines])
