"""Gather an optimizer step's logs, timings and checkpoint into one report. Every trainer's callback uses it."""

import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrack import session
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.inside import signs
from raytrack.integrations.common import weights
from raytrack.integrations.common.ranking import Ranking
from raytrack.integrations.common.surroundings import active_wandb_run, from_all_ranks, from_rank_zero, is_command
from raytrack.integrations.common.validation_terms import Agreement, Terms
from raytrack.session import loop
from raytrack.session.trial_loop import TrialLoop
from raytrack.store.folder import Folder
from raytrack.timing.timer import Timer

DATA = "data"
_GROUPS = ("train", "val")  # Of the scores of rollouts.
_ATTEMPT_FOLDERS = "raytrack-" + "[0-9a-f]" * 8


class CutShort(RuntimeError):
    """Fails the attempt of a trainer that a signal has stopped, so that its trial is resumed."""

    def __init__(self, step: int) -> None:
        super().__init__(f"A signal cut training short at step {step}, so the trial is not finished")


@dataclass(frozen=True)
class _Span:
    """The scheduler's time before and after a step."""

    before: float
    after: float


class Steps:
    """Holds the open row, and reports it.

    A step's row stays open until the next step begins, as only then is it certain that nothing more will join it.
    """

    def __init__(self, save_every: float | str | None, has_rollouts: bool = False) -> None:
        self._loop = loop.current()
        self._loop.trainer_begins()
        ranks = self._loop.ranks()
        self.leads = ranks is None or ranks.rank == 0
        self.ranking = Ranking(self._loop, has_rollouts)
        self.tracked = self._loop.brief is not None
        self.storage: Folder | None = None  # The trial's folder. A plain Ray trainer has none.
        if isinstance(self._loop, TrialLoop):
            self.storage = self._loop.link.folder
        self.timer = Timer()
        self.model: Any = None  # The trainer's, if its weights are in this process.
        self.is_cut_short = False  # By a signal. All ranks agree on it.
        self.has_logged_training = False  # Whether the trainer has shown every name that it logs while it trains.

        # The open row. There is none while ``step`` is None.
        self.step: int | None = None
        self.metrics: dict[str, Any] = {}
        self.folder: str | None = None  # Its checkpoint.
        self.validated = False
        self._logged: dict[str, Any] = {}  # What the program gave ``wandb.log``.

        self._has_validated = False  # In any row.
        self._trainers_names = {GLOBAL_STEP}
        self._programs_names: set[str] = set()
        self._unsettled: list[tuple[Agreement, Terms]] = []
        self._plan = self._loop.plan or {}
        self._prompts = self._loop.prompts
        self._span: _Span | None = None  # Of the last step.
        self._save_every = save_every
        self._phase = ExitStack()

    def begin(self, total_steps: float, every: Mapping[str, int]) -> None:
        """Start the clock. A score that the program logged before training opens a row for step 0."""
        if 0 < total_steps < sys.maxsize:
            self.timer = Timer(int(total_steps), every)
        if is_command():
            logged = self._take_logged()
            is_baseline = self._loop.checkpoint() is None and self.ranking.has_score(logged)
            if from_rank_zero(is_baseline):
                self.step = 0
                self._logged = logged
        self.phase(DATA)

    def refuse(self, message: str) -> None:
        self._loop.refuse(message)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        if self.leads:
            self._loop.check_settings(settings)

    def refuse_without_validation(self, prefixes: tuple[str, ...], advice: str, certain: tuple[str, ...] = ()) -> None:
        """Refuse a trainer that has no validation data, unless the score has another source.

        A metric that begins as one of ``certain`` does is never the program's own.
        """
        metric = self.ranking.goes_by(prefixes)
        if metric is None or self._has_evaluators():
            return
        if self._program_may_log() and not metric.startswith(certain):
            return
        if self.leads:
            self.refuse(f"the sweep ranks by {metric!r}, and the trainer has nothing to validate on. {advice}")

    def _has_evaluators(self) -> bool:
        return self._loop.brief is not None and self._loop.brief.evaluated

    def _program_may_log(self) -> bool:
        return is_command() and active_wandb_run() is not None

    def agree(self, proposed: Terms, topic: str = "sampling") -> Terms:
        """Return the terms on which all trials of the sweep validate. Every rank calls it."""
        if self._loop.brief is None or self.storage is None:
            return proposed
        agreed = proposed
        if self.leads:
            agreement = Agreement(self.storage, self._loop.brief.claim, topic)
            agreed = agreement.join(proposed)
            self._unsettled.append((agreement, agreed))
        return from_rank_zero(agreed)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add the trainer's own metrics to the open row."""
        self.metrics |= metrics
        self._trainers_names.update(metrics)

    def _take_logged(self) -> dict[str, Any]:
        """Take what the program gave ``wandb.log``, without the trainer's own metrics.

        The trainer's W&B logger repeats those, at times a step late.
        """
        logged = self._loop.take_logged()
        return {name: value for name, value in logged.items() if name not in self._trainers_names}

    def _row(self) -> dict[str, Any]:
        """Put the open row together.

        A name that the trainer or the program logs, such as ``val/accuracy``, is left out of raytrack's groups.
        """
        self._programs_names.update(self._logged)
        row = self._logged | self.metrics
        for group in _GROUPS:
            if isinstance(row.get(group), dict):
                taken = self._trainers_names | self._programs_names
                row[group] = {name: value for name, value in row[group].items() if f"{group}/{name}" not in taken}
        return row

    def earns_save(self, signalled: bool = False) -> bool:
        """Whether the sweep would keep a checkpoint of the open row. Every rank calls it, and rank 0 decides.

        In the same exchange, a rank that was ``signalled`` sets ``is_cut_short`` on all.
        """
        would_keep = False
        if self.leads and self.step is not None:
            self._logged |= self._take_logged()
            would_keep = self.ranking.would_keep(self._row(), self.validated)
        answers = from_all_ranks((would_keep, signalled))
        if any(was_signalled for _, was_signalled in answers):
            self.is_cut_short = True
        rank_zero_would_keep, _ = answers[0]
        return bool(rank_zero_would_keep)

    def was_signalled(self) -> bool:
        return self._loop.was_signalled()

    def cut_short(self, step: int) -> CutShort:
        """Report the open row and see its checkpoint stored. Every rank calls it, and raises what it returns."""
        self.report()
        self.wait_for_saves()
        return CutShort(step)

    def wait_for_saves(self) -> None:
        if isinstance(self._loop, TrialLoop):
            self._loop.saves.wait()

    def finish_wandb_run(self, run: Any, fit_returns: bool) -> None:
        """Finish a run that the trainer began, which a reused process would give to the next trial.

        If ``fit`` returns, the script may log more, so the run lasts until the attempt ends.
        """
        if run is None or not isinstance(self._loop, TrialLoop):
            return
        if fit_returns:
            self._loop.closing.callback(run.finish)
        else:
            run.finish()

    def trial_folder(self, parent: str) -> str:
        """Name a folder for a command's trial inside the one that its script names, which all trials share."""
        if self._loop.command_trial is None:
            return parent
        return os.path.join(parent, self._loop.command_trial)

    def attempt_folder(self, parent: str) -> str:
        """Name a new folder to save in, as trials that run at once may have the same ``parent``. All ranks call it."""
        token = from_rank_zero(secrets.token_hex(4))
        return os.path.join(os.path.abspath(parent), f"raytrack-{token}")

    def remove_unreported_saves(self, trial_folder: str, pattern: str = "") -> None:
        """Remove the saves that a command's earlier attempts were killed in. Call it before this one has any.

        ``pattern`` matches the saves in an attempt's folder. Without one, that folder is itself the save.
        """
        if self._loop.command_trial is None:  # The folder may be other trials' too.
            return
        for save in Path(trial_folder).glob(os.path.join(_ATTEMPT_FOLDERS, pattern)):
            shutil.rmtree(save, ignore_errors=True)

    def phase(self, name: str | None) -> None:
        """Stop timing the present phase, and time this one."""
        self._phase.close()
        if name == DATA:
            self._phase.enter_context(self.timer.wait(name))
        elif name is not None:
            self._phase.enter_context(self.timer(name))

    def sign(self) -> None:
        """Show the watchdog that work goes on within a phase."""
        signs.give()

    def should_save(self) -> bool:
        return session.should_save(self._save_every)

    def open_row(self, step: int) -> None:
        """Open the row of an optimizer step. By default a scheduler counts rows, which need not be the same."""
        self.step = step
        rows = self._prompts.t
        if self._plan.get("time_attr") == "training_iteration" and rows is not None:
            self._span = _Span(rows, rows + 1)
        elif self._span is None:
            self._span = _Span(step - 1, step)
        else:
            self._span = _Span(self._span.after, step)

    def is_last(self) -> bool:
        """Whether the scheduler ends the trial at this step."""
        if self._span is None or not self._plan.get("at"):
            return False
        return bool(self._span.after >= self._plan["at"][-1])

    def is_planned(self, has_own_period: bool) -> bool:
        """Whether the scheduler wants a validation at this step. A trainer's own period replaces the plan's."""
        span = self._span
        if span is None:
            return False
        if any(span.before < time <= span.after for time in self._plan.get("at", ())):
            return True
        period = self._plan.get("every")
        if has_own_period or not period:
            return False
        return bool(span.after // period > span.before // period)

    def report(self, final: bool = False) -> None:
        """Report the open row, if there is one, and close it."""
        self.phase(None)
        if self.step is None:
            return
        for_next_row = self._take_last_logged(final)
        step = self.step
        row = self._row()
        folder = self._written_folder()
        row |= weights.finding(self.model, row, step, saves=folder is not None)
        if self.leads:
            self._check_row(row)
            self._settle_terms()

        self.step = None
        self.metrics = {}
        self.folder = None
        self.validated = False
        self._logged = for_next_row

        if final:
            self._loop.last_step()
        can_move = isinstance(self._loop, TrialLoop)  # A plain Ray trainer copies a folder, while the loop waits.
        moves = can_move and folder is not None
        session.report(row, folder, self.timer, move=moves, step=step, wait=final or not can_move)

    def _take_last_logged(self, final: bool) -> dict[str, Any]:
        """Add what the program has just logged to the open row, or else return it for the next row.

        It is too late to save for a score that was logged as the next step began, so that step gets it.
        """
        logged = self._take_logged()
        if self.folder is None and not final and self.ranking.has_score(logged):
            return logged
        self._logged = self._logged | logged
        return {}

    def _written_folder(self) -> str | None:
        """Return the open row's checkpoint, if it is here. A rank on another node may have written nothing."""
        if self.folder and os.path.isdir(self.folder):
            return self.folder
        return None

    def _check_row(self, row: dict[str, Any]) -> None:
        """Refuse a metric that will never come, before more is trained for nothing."""
        self.ranking.reported(row, saved=self.folder is not None)
        if self.validated:
            self._has_validated = True
        if not self.ranking.unseen or self._has_evaluators() or self._program_may_log():
            return
        # A function that calls ``fit`` may report a metric of any other name itself, afterwards.
        problem = self.ranking.overdue(self._has_validated, self.has_logged_training and is_command())
        if not problem:
            return
        if is_command():
            problem += " Correct the sweep file's metric, and run the same command again."
        self.refuse(problem)

    def _settle_terms(self) -> None:
        """Make the agreed terms last, once a validation has used them."""
        while self.validated and self._unsettled:
            agreement, terms = self._unsettled.pop()
            agreement.settle(terms)
