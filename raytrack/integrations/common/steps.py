"""What every trainer's callback does: gather an optimizer step's logs, timings and checkpoint into one report."""

import os
import secrets
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from raytrack import session
from raytrack._log import logger
from raytrack._ranks import gather
from raytrack.engine.rows import GLOBAL_STEP
from raytrack.integrations.common.ranking import Ranking
from raytrack.integrations.common.validation_terms import Agreement, Terms
from raytrack.session import loop
from raytrack.session.prompts import check_period
from raytrack.session.trial_loop import TrialLoop
from raytrack.timing.timer import Timer

DATA = "data"
_GROUPS = ("train", "val")  # Of the scores of rollouts.
_RAYS_REPORTERS = ("RayTrainReportCallback", "TuneReportCheckpointCallback")


class CutShort(RuntimeError):
    """Fails the attempt of a trainer that a signal has stopped, so that its trial is resumed."""

    def __init__(self, step: int) -> None:
        super().__init__(f"A signal cut training short at step {step}, so the trial is not finished")


def in_ray(save_every: float | str | None) -> bool:
    """Whether there is a trial or a Ray trainer to report to. A bad period is refused either way."""
    check_period("save_every", save_every)
    return loop.current().in_ray


def require(owner: object, names: Iterable[str], library: str, tested: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        problem = (
            f"raytrack needs {kind.__name__}.{missing[0]}, which {library} {version(library)} does not have. "
            f"It is tested with {library} {tested}."
        )
        if is_command():
            loop.current().refuse(problem)
        raise RuntimeError(problem)


def is_command() -> bool:
    return loop.current().command_trial is not None


def option(name: str, value: object) -> str:
    """Spell an option of ``fit`` as this user gives it: as an argument, or as a flag of ``raytrack sweep``."""
    if is_command():
        return f"--{name} {value}"
    return f"{name}={value!r}"


def set_aside(setting: str, why: str) -> None:
    ranks = loop.current().ranks()
    if ranks is None or ranks.rank == 0:
        logger.info(f"{setting} is set aside in a trial, as {why}.")


def without_other_reporters(callbacks: Iterable[Any]) -> list[Any]:
    """Ray's own callbacks would report each step again. A command's script cannot drop them, so this does."""
    kept = []
    for callback in callbacks:
        name = next((kind.__name__ for kind in type(callback).__mro__ if kind.__name__ in _RAYS_REPORTERS), None)
        if name is None:
            kept.append(callback)
        elif is_command():
            set_aside(name, "raytrack reports each step and checkpoint")
        else:
            loop.current().refuse(
                f"fit reports each step and checkpoint itself; remove {name} from the trainer's callbacks"
            )
    return kept


def from_all_ranks(own: Any) -> list[Any]:
    return gather(loop.current().ranks(), own)


def active_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


class Steps:
    """A step's row stays open until the next step begins, as only then is it certain that nothing more will join it."""

    def __init__(self, save_every: float | str | None, has_rollouts: bool = False) -> None:
        own = self._loop = loop.current()
        own.trainer_begins()
        ranks = own.ranks()
        self.leads = ranks is None or ranks.rank == 0
        self.ranking = Ranking(own, has_rollouts)
        self.takes_folders = isinstance(own, TrialLoop)  # A plain Ray trainer copies them.
        self.storage = own.link.folder if isinstance(own, TrialLoop) else None
        self.tracked = own.brief is not None
        self.timer = Timer()
        self.step: int | None = None
        self.metrics: dict[str, Any] = {}
        self.folder: str | None = None
        self.validated = False  # Whether the open row has a validation.
        self.has_validated = False
        self.has_logged_training = False  # Whether the trainer has shown every name that it logs while it trains.
        self.is_cut_short = False  # By a signal. All ranks agree on it.
        self._trainers_names = {GLOBAL_STEP}
        self._programs_names: set[str] = set()
        self._logged: dict[str, Any] = {}  # What the program gave ``wandb.log`` for the open row.
        self._unsettled: list[tuple[Agreement, Terms]] = []
        self._plan = own.plan or {}
        self._prompts = own.prompts
        self._span: tuple[float, float] | None = None  # Of the last step, as the scheduler counts.
        self._save_every = save_every
        self._phase = ExitStack()

    def begin(self, total_steps: float, every: Mapping[str, int]) -> None:
        """Start the clock. A score that the program logged before training opens a row for step 0."""
        if 0 < total_steps < sys.maxsize:
            self.timer = Timer(int(total_steps), every)
        if is_command():
            logged = self._take_logged()
            is_baseline = self._loop.checkpoint() is None and self.ranking.has_score(logged)
            if from_all_ranks(is_baseline)[0]:
                self.step, self._logged = 0, logged
        self.phase(DATA)

    def refuse(self, message: str) -> None:
        self._loop.refuse(message)

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        if self.leads:
            self._loop.check_settings(settings)

    def lacks_validation(self, prefixes: tuple[str, ...], advice: str, certain: tuple[str, ...] = ()) -> None:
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
        agreed = from_all_ranks(agreed)[0]
        return agreed

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add the trainer's own metrics to the open row."""
        self.metrics |= metrics
        self._trainers_names.update(metrics)

    def _take_logged(self) -> dict[str, Any]:
        """The trainer's W&B logger repeats its metrics, at times a step late. Those copies are left out."""
        logged = self._loop.take_logged()
        return {name: value for name, value in logged.items() if name not in self._trainers_names}

    def _row(self) -> dict[str, Any]:
        """A name that the trainer or the program logs, such as ``val/accuracy``, is left out of raytrack's groups."""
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
        self.is_cut_short |= any(was_signalled for _, was_signalled in answers)
        return bool(answers[0][0])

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

    def finish_at_end(self, run: Any, returns: bool) -> None:
        """A reused process would give this W&B run to the next trial. If ``fit`` returns, the script may log more."""
        if run is not None and isinstance(self._loop, TrialLoop):
            self._loop.closing.callback(run.finish) if returns else run.finish()

    def trial_folder(self, parent: str) -> str:
        """A command's trials all run in one folder, so each gets its own inside the one that the script names."""
        if self._loop.command_trial is None:
            return parent
        return os.path.join(parent, self._loop.command_trial)

    def own_folder(self, parent: str) -> str:
        """Trials that run at once may have been given the same folder to save in."""
        return os.path.join(os.path.abspath(parent), f"raytrack-{from_all_ranks(secrets.token_hex(4))[0]}")

    def phase(self, name: str | None) -> None:
        self._phase.close()
        if name is not None:
            self._phase.enter_context(self.timer.wait(name) if name == DATA else self.timer(name))

    def should_save(self) -> bool:
        return session.should_save(self._save_every)

    def took(self, step: int) -> None:
        """Open the row of an optimizer step. By default a scheduler counts rows, which need not be the same."""
        self.step, rows = step, self._prompts.t if self._plan.get("time_attr") == "training_iteration" else None
        before = step - 1 if self._span is None else self._span[1]
        self._span = (before, step) if rows is None else (rows, rows + 1)

    def is_last(self) -> bool:
        """Whether the scheduler ends the trial at this step."""
        return bool(self._span and self._plan.get("at") and self._span[1] >= self._plan["at"][-1])

    def is_planned(self, has_own_period: bool) -> bool:
        """Whether the scheduler wants a validation at this step. A trainer's own period replaces the plan's."""
        before, now = self._span or (0, 0)
        every = None if has_own_period else self._plan.get("every")
        return any(before < t <= now for t in self._plan.get("at", ())) or bool(
            every and now // every > before // every
        )

    def report(self, final: bool = False) -> None:
        self.phase(None)
        if self.step is None:
            return
        late = self._take_logged()
        # It is too late to save for a score that was logged as the next step began, so that step gets it.
        belongs_to_next = self.folder is None and not final and self.ranking.has_score(late)
        if not belongs_to_next:
            self._logged, late = self._logged | late, {}
        step, metrics, folder = self.step, self._row(), self.folder
        if self.leads:
            self._check_row(metrics)
        self.step, self.metrics, self.folder, self.validated, self._logged = None, {}, None, False, late
        # A rank on another node may have written nothing.
        folder = folder if folder and os.path.isdir(folder) else None
        if final:
            self._loop.last_step()
        waits = final or not self.takes_folders
        session.report(metrics, folder, self.timer, move=bool(folder) and self.takes_folders, step=step, wait=waits)

    def _check_row(self, row: dict[str, Any]) -> None:
        """Refuse a metric that will never come, before more is trained for nothing."""
        self.ranking.reported(row, saved=self.folder is not None)
        self.has_validated |= self.validated
        if self.ranking.unseen and not (self._has_evaluators() or self._program_may_log()):
            # A function that calls ``fit`` may report a metric of any other name itself, afterwards.
            problem = self.ranking.overdue(self.has_validated, self.has_logged_training and is_command())
            if problem and is_command():
                self.refuse(f"{problem} Correct the sweep file's metric, and run the same command again.")
            elif problem:
                self.refuse(problem)
        while self.validated and self._unsettled:
            agreement, terms = self._unsettled.pop()
            agreement.settle(terms)
