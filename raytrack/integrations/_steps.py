"""What every trainer's callback does: gather an optimizer step's logs, timings and checkpoint into one report."""

import os
import secrets
import sys
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from raytrack import session
from raytrack._ranks import gather
from raytrack.session import loop
from raytrack.session.prompts import check_period
from raytrack.session.trial_loop import TrialLoop
from raytrack.timing.timer import Timer

DATA = "data"


def in_ray(save_every: float | str | None) -> bool:
    """Whether there is a trial or a Ray trainer to report to. A bad period is refused either way."""
    check_period("save_every", save_every)
    return loop.current().in_ray


def require(owner: object, names: Iterable[str], library: str, tested: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        kind = owner if isinstance(owner, type) else type(owner)
        raise RuntimeError(
            f"raytrack needs {kind.__name__}.{missing[0]}, which {library} {version(library)} does not have. "
            f"It is tested with {library} {tested}."
        )


def refuse_other_reporters(callbacks: Iterable[object]) -> None:
    for name in {kind.__name__ for callback in callbacks for kind in type(callback).__mro__}:
        if name in ("RayTrainReportCallback", "TuneReportCheckpointCallback"):
            raise ValueError(f"fit reports each step and checkpoint itself; remove {name} from the trainer's callbacks")


def from_all_ranks(own: Any) -> list[Any]:
    return gather(loop.current().ranks(), own)


def active_wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


class Steps:
    """A step's row stays open until the next step begins, as only then is it certain that nothing more will join it."""

    def __init__(self, save_every: float | str | None) -> None:
        own = self._loop = loop.current()
        self.takes_folders = isinstance(own, TrialLoop)  # A plain Ray trainer copies them.
        self.storage = own.link.folder if isinstance(own, TrialLoop) else None
        self.tracked = own.brief is not None
        self.timer = Timer()
        self.step: int | None = None
        self.metrics: dict[str, Any] = {}
        self.folder: str | None = None
        self._plan = own.plan or {}
        self._prompts = own.prompts
        self._span: tuple[float, float] | None = None  # Of the last step, as the scheduler counts.
        self._save_every = save_every
        self._phase = ExitStack()

    def begin(self, total_steps: float, every: Mapping[str, int]) -> None:
        if 0 < total_steps < sys.maxsize:
            self.timer = Timer(int(total_steps), every)
        self.phase(DATA)

    def refuse(self, message: str) -> None:
        self._loop.refuse(message)

    def lacks_validation(self, prefixes: tuple[str, ...], advice: str) -> None:
        """The trainer has no validation data. That is no fault if the score has another source."""
        metric, brief = str(self._plan.get("metric")), self._loop.brief
        if metric.startswith(prefixes) and not (brief and brief.evaluated):
            self.refuse(f"the scheduler ranks by {metric!r}, and the trainer has nothing to validate on. {advice}")

    def finish_at_end(self, run: Any, returns: bool) -> None:
        """A reused process would give this W&B run to the next trial. If ``fit`` returns, the script may log more."""
        if run is not None and isinstance(self._loop, TrialLoop):
            self._loop.closing.callback(run.finish) if returns else run.finish()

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
        step, metrics, folder = self.step, self.metrics, self.folder
        self.step, self.metrics, self.folder = None, {}, None
        # A rank on another node may have written nothing.
        folder = folder if folder and os.path.isdir(folder) else None
        if final:
            self._loop.last_step()
        waits = final or not self.takes_folders
        session.report(metrics, folder, self.timer, move=bool(folder) and self.takes_folders, step=step, wait=waits)
