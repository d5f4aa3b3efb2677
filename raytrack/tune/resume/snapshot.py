"""Keep Ray's experiment snapshot fit to resume from.

A new trial is stored in the snapshot as it starts. If storage fails then, it starts anyway and the write is retried.
Past 32 trials its entry is stored alone, with the searcher, and a whole snapshot follows within a minute. Until then
only a resume with ``TrackingCallback`` puts it back, and plain Ray starts it again.
"""

import copy
import tempfile
import time
from pathlib import Path

from ray.tune.experiment import Trial
from ray.tune.impl.out_of_band_serialize_dataset import out_of_band_serialize_dataset
from ray.tune.search import BasicVariantGenerator

from raytrack._log import logger
from raytrack.results.listed import listed_trials
from raytrack.store import snapshots
from raytrack.store.folder import Folder
from raytrack.tune.run import TuneRun

# Plain Ray reads only the whole snapshot. So a new trial is an addition to it only in a large sweep, and not for long.
_FEW_TRIALS = 32
_ADDITION_SECONDS = 60.0


class Snapshot:
    def __init__(self, run: TuneRun, folder: Folder) -> None:
        self._run = run
        self._folder = folder
        self._controller = run.controller
        self._covers: set[str] = set()  # The ids of the trials that storage names.
        self._failed: set[str] = set()  # Those that had failed by the last whole snapshot.
        self._added_at: float | None = None  # When the first entry was stored alone, since that snapshot.
        self.listed: set[str] = set()  # The folders of the trials that a resume found, before it restarted any.

    @property
    def due(self) -> bool:
        return self._added_at is not None and time.monotonic() - self._added_at >= _ADDITION_SECONDS

    def resume_despite_tear(self) -> None:
        """Ray answers a torn snapshot by starting the experiment again. Mend it and resume instead."""
        run = self._run
        controller = self._controller
        if run.resume_config is None or run.resumed or not snapshots.sessions(self._folder):
            return
        mended = snapshots.mend(self._folder)
        if mended and snapshots.sessions(self._folder):
            self._clear_staging()
            controller.tune.resume(run.resume_config)
            self.requeue([])
            run.wrap_stopper(controller.stopper)
        elif not mended and snapshots.has_progress(self._folder):
            raise RuntimeError(
                f"Ray could not resume {self._folder.path}, for the reason that it logged above, and would now "
                "start it from nothing. raytrack stopped that; nothing was changed."
            )

    def take_over(self) -> None:
        """End Ray's forced snapshots, and on a resume add the trials that its snapshot lacks."""
        self._controller.stop_forced_snapshots()
        config = self._run.resume_config
        if not (config and self._run.resumed):
            return
        self._clear_staging()
        if config.ResumeType.RESTART in (config.finished, config.unfinished, config.errored):
            self.listed.update(listed_trials(self._folder)[1])
        self._resume_missing()

    def save(self) -> None:
        """Store the whole snapshot now."""
        self.wait_for_sync()
        with out_of_band_serialize_dataset():
            self._controller.tune.save_to_dir()
        snapshots.save(self._folder, self._state_files(self._staging()))
        self._covers = set(self._run.trials)
        self._failed = self._failed_now()
        self._added_at = None

    def covers(self, trial_id: str) -> bool:
        """Whether storage names the trial, which cannot be resumed otherwise."""
        return trial_id in self._covers

    def add_new_trials(self) -> None:
        """Store only their entries: Ray may make trials one by one, and a whole snapshot grows with each."""
        run = self._run
        session = self._controller.session
        # A resume goes by the snapshot in choosing what to do with a trial that has failed.
        if not self._covers or len(run.trials) <= _FEW_TRIALS or self._failed != self._failed_now():
            self.save()
            return
        new = [trial for trial_id, trial in run.trials.items() if trial_id not in self._covers]
        with tempfile.TemporaryDirectory() as folder, out_of_band_serialize_dataset():
            # This generator's state holds the whole grid, and it catches up without: see SearchWrapper.next_trial.
            if not isinstance(run.search.inner, BasicVariantGenerator):
                run.search.save_to_dir(folder, session_str=session)
            entries = [trial.get_json_state() for trial in new]
            snapshots.add(self._folder, session, entries, self._state_files(Path(folder)))
        self._covers.update(trial.trial_id for trial in new)
        self._added_at = self._added_at or time.monotonic()

    def wait_for_sync(self) -> None:
        """Wait for the thread on which Ray copies the driver's files to storage. It would overwrite newer ones."""
        try:
            self._controller.storage.syncer.wait()
        except Exception as error:
            logger.warning(f"Ray could not store its logs and snapshot: {error}")

    def requeue(self, trials: list[Trial]) -> None:
        self.listed.update(trial.relative_logdir for trial in trials)
        self._controller.requeue(trials, self._run.resume_config)

    def _resume_missing(self) -> None:
        """Do for the trials that began after Ray's snapshot what Ray has done for those in it."""
        run = self._run
        controller = self._controller
        entries, searcher = snapshots.missing(self._folder)
        if searcher:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in searcher.items():
                    Path(folder, name).write_bytes(data)
                run.search.restore_from_dir(folder)
        if entries:
            self.requeue([self._trial_from(*entry) for entry in entries])
        if resources := run.arguments.get("resources_per_trial"):
            controller.tune.update_pending_trial_resources(resources)

    def _trial_from(self, state: str, run_metadata: str) -> Trial:
        """Make a trial from its entry, as Ray does with those of a whole snapshot. The sweep may have been moved."""
        trial = Trial.from_json_state(state)
        trial.restore_run_metadata(run_metadata)
        storage = copy.copy(trial.storage)
        for name in ("storage_filesystem", "storage_fs_path", "experiment_dir_name"):
            setattr(storage, name, getattr(self._controller.storage, name))
        trial.set_storage(storage)
        trial.init_local_path()
        return trial

    def _failed_now(self) -> set[str]:
        return {trial_id for trial_id, trial in self._run.trials.items() if trial.status == Trial.ERROR}

    def _state_files(self, folder: Path) -> dict[str, bytes]:
        """Read the files of this session's snapshot in a local folder."""
        files = {}
        for path in folder.iterdir():
            match = snapshots.STATE_FILE.fullmatch(path.name)
            if match and match[2] == self._controller.session:
                files[path.name] = path.read_bytes()
        return files

    def _staging(self) -> Path:
        return Path(self._controller.storage.experiment_driver_staging_path)

    def _clear_staging(self) -> None:
        """Delete the local copies that a resume has downloaded, as each later sync could tear them in storage."""
        stored = set(self._folder.files())
        for path in self._staging().glob("*"):
            if path.suffix in (".json", ".pkl") and (path.name in stored or snapshots.STATE_FILE.fullmatch(path.name)):
                path.unlink()
