"""``raytrack.load`` and the ``Experiment`` that it returns: the public view of a sweep in storage."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileSystem

from raytrack.engine.trial import Checkpoint
from raytrack.metrics.lookup import suggest
from raytrack.results import costs, seeds
from raytrack.results.checkpoint import TrackedCheckpoint
from raytrack.results.leaderboard import leaderboard
from raytrack.results.stored_sweep import StoredSweep
from raytrack.results.stored_trial import StoredTrial
from raytrack.results.winner import best_checkpoint
from raytrack.store.location import locate


def load(source: Any, *, filesystem: FileSystem | None = None) -> "Experiment":
    """Open a running, finished, crashed or moved experiment, without starting Ray.

    Experiments of plain Ray Tune and runs of plain Ray Train open too. Nothing is unpickled.

    A folder that was used for several runs gives the trials of them all, and a result object gives only its own. The
    checkpoints of a plain class trainable have scores only if Ray's snapshot gives their steps. A plain Train run opens
    as one trial, with a row for each checkpoint that Train kept.

    Args:
        source: Its folder or URI, or what ``tune.run`` or ``Tuner.fit`` returned.
        filesystem: A ``pyarrow.fs.FileSystem``, for a path that is neither local nor a URI.
    """
    if isinstance(source, Experiment):
        return source
    return Experiment(open_sweep(source, filesystem))


def open_sweep(source: Any, filesystem: FileSystem | None = None) -> StoredSweep:
    """Open the stored sweep behind anything that ``load`` takes."""
    if isinstance(source, Experiment):
        return source._sweep
    if isinstance(source, str | os.PathLike):
        return StoredSweep(locate(source, filesystem))
    if not hasattr(source, "experiment_path"):
        raise TypeError(f"expected a path, a URI, a ResultGrid or an ExperimentAnalysis, got {source!r:.80}")
    # A folder that was used for an earlier run too has that run's trials, which are no part of this result.
    if hasattr(source, "trials"):
        paths = [trial.path for trial in source.trials]
        its_filesystem = source.trials[0].storage.storage_filesystem
    else:
        paths = [result.path for result in source]
        its_filesystem = source.filesystem
    trial_folders = [path.rpartition("/")[2] for path in paths]
    return StoredSweep(locate(source.experiment_path, filesystem or its_filesystem), trial_folders)


@dataclass(frozen=True)
class Problem:
    """What ``verify`` found wrong with a checkpoint, or with a trial's journal.

    Attributes:
        trial_id: Its trial.
        step: The checkpoint's step, or ``None`` for a journal.
        path: The folder.
        problem: What is wrong, in a sentence.
    """

    trial_id: str
    step: int | None
    path: str
    problem: str

    def __str__(self) -> str:
        return f"{self.path}: {self.problem}"


class Experiment:
    """Made by ``raytrack.load``. Load again to see what a running sweep has added.

    Attributes:
        path: The experiment's folder, on its filesystem.
    """

    def __init__(self, sweep: StoredSweep) -> None:
        self._sweep = sweep
        self.path = sweep.folder.path

    def __repr__(self) -> str:
        return f"Experiment({self.path!r}, {len(self._sweep.trials)} trials)"

    def checkpoints(self) -> list[TrackedCheckpoint]:
        """The checkpoints that are whole, by trial and oldest first."""
        return self._sweep.whole()

    def best(self, metric: str, mode: str | None = None) -> TrackedCheckpoint:
        """The best checkpoint over all trials and steps; a ``ValueError`` if none has that score.

        After ``revalidate``, the best is its winner. NaN and infinite scores do not count. Of equal scores, the trial
        that was made first wins, with its newest checkpoint. Where pass@k is equal, the higher accuracy comes first.

        Args:
            metric: The score's name.
            mode: ``"max"`` or ``"min"``. By default the sweep's own for this metric, else ``"max"``.
        """
        best = best_checkpoint(self._sweep, self._sweep.objectives.choose(metric, mode))
        best.score(metric)  # Warns if the name fits two of its values.
        return best

    def configs(self, metric: str, mode: str | None = None, *, seed: str | None = None) -> pa.Table:
        """A row for each config apart from its seed, best first by the mean of its seeds' best scores.

        The columns are ``config/...``, ``seeds``, ``mean``, and the ``low`` and ``high`` of a 95% interval. ``seeds``
        counts those that have a score. With one there is no interval.

        The interval is Student's. A trial that was stopped early counts with the best score that it had by then. Runs
        of the same seed are averaged, and count once. A fork is a config of its own, and where there is one, the column
        ``fork_of`` names its checkpoint.

        Args:
            metric: The score's name.
            mode: As for ``best``.
            seed: The config's key for the seed, if that is not ``"seed"``. It may be nested.
        """
        return seeds.by_config(self._sweep, leaderboard(self._sweep, metric, mode), seed).as_table()

    def verify(self) -> list[Problem]:
        """Compare each kept checkpoint with its manifest, as storage is now. Sizes are compared, not contents."""
        sweep = StoredSweep(self._sweep.folder, [trial.folder.name for trial in self._sweep.trials])
        problems = []
        for trial in sweep.trials:
            for damage in trial.contents.damage:
                problems.append(Problem(trial.state.trial_id, None, trial.folder.path, damage))
        for trial, checkpoint in sweep.checked():
            problem = _problem_with(checkpoint)
            if problem and checkpoint.name not in trial.evicted:
                path = (trial.folder / checkpoint.name).path
                problems.append(Problem(trial.state.trial_id, checkpoint.step, path, problem))
        return problems

    def costs(self) -> pa.Table:
        """A row for each trial: its ``gpus``, the ``held_seconds`` of all its attempts, and the parts of those.

        ``estimated_seconds_saved`` is how much longer a trial that was stopped early would have run. Its ``crashes``
        cost ``seconds_lost_to_crashes``, of which ``seconds_restarting`` went to the start-ups that they caused. Its
        ``stalls`` cost ``seconds_lost_to_stalls``: the silence, the work that was redone, and the start-up after it.

        - ``starting`` runs from getting the resources to the first step of each attempt.
        - ``validating`` is the time in a span named ``evaluate``, ``eval``, ``evaluation``, ``validate``,
          ``validation`` or ``val``. Without one, it runs from a ``validation_rollouts`` call that asks for rollouts to
          the next report.
        - ``saving`` is the time that reports block for a checkpoint, the spans ``save`` and ``checkpoint``, and the
          wait for an attempt's last save.
        - ``redone`` is the steps that a restore rolled back, and the step that a failure cut short.
        - ``stalled`` is the time without progress before raytrack ended an attempt.
        - ``other`` is waiting at a rung, for Tune or in a ``timer.wait``, and the time after an attempt's last report.
        - ``training`` is the rest.

        The saving assumes that the trial would have kept its pace up to ``max_t``, or else as far as the longest trial
        went. The times are the driver's, and leave out evaluators and the teardown of actors. Sweeps of plain Ray and
        of format 1 have no GPU counts.
        """
        return costs.costs(self._sweep)

    def outcomes(self, metric: str = "val") -> pa.Table:
        """A row for each prompt of each validation that was scored with ``keep_outcomes=True``.

        The columns are ``trial_id``, ``training_iteration``, ``prompt_id``, ``n`` and ``passes``. If the sweep kept
        none, it is a ``ValueError``.

        Without ``prompt_ids``, a prompt's id is its position. With ``datasets``, it is ``<dataset>/<id>``. Ids that are
        not all integers or all strings become their ``repr``.

        Args:
            metric: The name that the scores were reported under, or ``"revalidate"`` for the newest ``revalidate``.
        """
        return self._sweep.outcomes(metric)

    def completions(self, metric: str = "val") -> pa.Table:
        """The texts that were kept of ``score_rollouts(..., completions=)``; a ``ValueError`` if there are none.

        The columns are ``trial_id``, ``training_iteration``, ``prompt_id``, ``completion`` and ``passed``. A text of
        over 2,000 characters has lost its middle.

        Args:
            metric: The name that the scores were reported under.
        """
        return self._sweep.completions(metric)

    def history(
        self, columns: Sequence[str] | None = None, trials: Sequence[str] | None = None, superseded: bool = False
    ) -> pa.Table:
        """A row for each step of each trial, with a slash-named column for each metric.

        A column that mixes numbers with anything else becomes text. Where two metrics share a name, the one that
        ``unflattened_lookup`` does not find gets a ``#`` after it.

        Args:
            columns: Metrics, or groups such as ``val``. ``trial_id`` and ``training_iteration`` always come.
            trials: Trial ids.
            superseded: Add the rows that a restore rolled back, and a ``superseded`` column to tell them by.
        """
        if isinstance(columns, str):
            columns = [columns]
        if isinstance(trials, str):
            trials = [trials]
        chosen = None
        if trials is not None:
            chosen = _trials_by_id(self._sweep, trials)
        history = self._sweep.history(columns, chosen, superseded)
        for column in columns or ():
            if _has(history.column_names, column):
                continue
            known = self._sweep.history().column_names
            if not _has(known, column):
                raise KeyError(f"there is no column {column!r}. {suggest(column, known)}")
            history = history.append_column(column, pa.nulls(len(history)))  # Only other trials have it.
        return history


def _problem_with(checkpoint: Checkpoint) -> str | None:
    if checkpoint.damage:
        return checkpoint.damage
    doubt = checkpoint.doubt
    if not doubt and not checkpoint.resumable:
        doubt = checkpoint.protected
    if doubt:
        return f"it may be incomplete: {doubt}"
    return None


def _trials_by_id(sweep: StoredSweep, trial_ids: Sequence[str]) -> list[StoredTrial]:
    by_id = {trial.state.trial_id: trial for trial in sweep.trials}
    for trial_id in trial_ids:
        if trial_id not in by_id:
            raise KeyError(f"there is no trial {trial_id!r}. {suggest(str(trial_id), by_id)}")
    return [by_id[trial_id] for trial_id in trial_ids]


def _has(names: list[str], column: str) -> bool:
    return any(name == column or name.startswith(f"{column}/") for name in names)
