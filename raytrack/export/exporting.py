"""The steps of ``raytrack export``: choose a checkpoint, write its model and its card, and move them into place."""

from dataclasses import dataclass
from pathlib import Path

from raytrack._log import logger
from raytrack.export import bases, destination
from raytrack.export.assembling import Assembly, Made, Wishes
from raytrack.export.card import Result, card
from raytrack.export.choosing import Choice, choose
from raytrack.export.provenance import provenance_of
from raytrack.export.source import Progress, Source
from raytrack.results.curves import point_of
from raytrack.results.experiment import open_sweep
from raytrack.results.leaderboard import leaderboard
from raytrack.store import software

_MOST_TRIES = 3  # A running sweep deletes its leader's checkpoint when it has better ones.
_EXTRAS = {
    "transformers": "transformers",
    "huggingface_hub": "transformers",
    "peft": "peft",
    "accelerate": "accelerate",
}


@dataclass(frozen=True)
class Request:
    """The command's arguments."""

    experiment: str
    folder: str
    wanted: str | None = None
    metric: str | None = None
    mode: str | None = None
    keep_adapter: bool = False
    base: str | None = None


@dataclass(frozen=True)
class Exported:
    folder: Path
    choice: Choice
    made: Made
    result: Result


def export(request: Request, progress: Progress) -> Exported:
    target = destination.checked(request.folder)
    for _ in range(_MOST_TRIES):
        choice = choose(open_sweep(request.experiment), request.wanted, request.metric, request.mode)
        try:
            return _export(request, choice, target, progress)
        except ModuleNotFoundError as error:
            if error.name not in _EXTRAS:
                raise
            raise ValueError(f"this checkpoint needs {error.name}. Run `pip install {_EXTRAS[error.name]}`.") from None
        except Exception:
            # Each library has its own error for a file that is gone, so the journal is asked.
            if not choice.is_evicted():
                raise
        logger.warning(f"The running sweep has just deleted {choice.name}, so the export chooses again.")
    raise ValueError("the running sweep deletes its checkpoints faster than they are exported. Wait for its end.")


def _export(request: Request, choice: Choice, target: Path, progress: Progress) -> Exported:
    provenance = provenance_of(choice)
    result = _result(request, choice)
    base = None
    if request.base is not None:
        base = bases.given(request.base)
    wishes = Wishes(request.keep_adapter, base, provenance.named_base, tuple(provenance.projects))
    with destination.filling(target) as place:
        source = Source(choice.folder, choice.trial.files(choice.checkpoint), place.scratch, progress)
        made = Assembly(source, wishes, place.model).run()
        text = card(made, result, provenance, software.libraries())
        (place.model / "README.md").write_text(text, encoding="utf-8", errors="backslashreplace")
    return Exported(target, choice, made, result)


def _result(request: Request, choice: Choice) -> Result:
    sweep = choice.sweep
    metric = choice.objective.metric
    point = None
    if metric is not None:
        point = point_of(choice.checkpoint.metrics, metric)
    expected = None
    if choice.is_winner:
        board = leaderboard(sweep, request.metric, request.mode)
        if board.expected is not None:
            expected = str(board.expected)
    experiment = request.experiment
    if "://" not in experiment:
        experiment = sweep.folder.path
    trials = sum(trial.state.state != "replaced" for trial in sweep.trials)
    return Result(
        experiment=experiment,
        sweep_name=sweep.folder.name,
        metric=metric,
        point=point,
        trials=trials,
        is_winner=choice.is_winner,
        is_finished=sweep.finished,
        expected=expected,
        diverged_later=choice.trial.state.has_diverged,
    )
