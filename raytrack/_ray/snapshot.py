"""Keep Ray's experiment snapshot fit to resume from."""

import tempfile
import time
from pathlib import Path

from ray.tune.experiment import Trial
from ray.tune.impl.out_of_band_serialize_dataset import out_of_band_serialize_dataset
from ray.tune.search import BasicVariantGenerator

from raytrack._log import logger
from raytrack._ray.link import Link
from raytrack.store import snapshots

# Plain Ray reads only the whole snapshot. So a new trial is an addition to it only in a large sweep, and not for long.
_FEW_TRIALS = 32
_ADDITION_SECONDS = 60.0


class Snapshot:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._controller = link.controller
        self._covers: set[str] = set()
        self._failed: set[str] = set()
        self._added_at: float | None = None

    @property
    def due(self) -> bool:
        return self._added_at is not None and time.monotonic() - self._added_at >= _ADDITION_SECONDS

    def resume_despite_tear(self) -> None:
        """Ray answers a torn snapshot by starting the experiment again. Mend it and resume instead."""
        link, controller = self._link, self._controller
        if link.resume_config is None or controller.resumed or not snapshots.sessions(link.folder):
            return
        if snapshots.mend(link.folder) and snapshots.sessions(link.folder):
            self._clear_staging()
            controller.resume(link.resume_config)
            controller._resumed = True
            link.tap_stopper()
        elif snapshots.has_progress(link.folder):
            raise RuntimeError(
                f"Ray could not resume {link.folder.path}, for the reason that it logged above, and would now "
                "start it from nothing. raytrack stopped that; nothing was changed."
            )

    def take_over(self) -> None:
        # With num_to_keep, Ray rewrites the snapshot every few checkpoints, to keep it from naming deleted
        # ones. The journal does that job.
        self._controller._checkpoint_manager._sync_every_n_trial_checkpoints = None
        if self._controller.resumed:
            self._clear_staging()
            self._resume_missing()

    def save(self) -> None:
        """Store the whole snapshot now."""
        self.wait_for_sync()
        with out_of_band_serialize_dataset():
            self._controller.save_to_dir()
        snapshots.save(self._link.folder, self._state_files(self._staging()))
        self._covers, self._failed, self._added_at = set(self._link.trials), self._failed_now(), None

    def covers(self, trial_id: str) -> bool:
        """Whether storage names the trial, which cannot be resumed otherwise."""
        return trial_id in self._covers

    def add_new_trials(self) -> None:
        """Store only their entries: Ray may make trials one by one, and a whole snapshot grows with each."""
        link, session = self._link, self._controller._session_str
        # A resume goes by the snapshot in choosing what to do with a trial that has failed.
        if not self._covers or len(link.trials) <= _FEW_TRIALS or self._failed != self._failed_now():
            return self.save()
        new = [trial for key, trial in link.trials.items() if key not in self._covers]
        with tempfile.TemporaryDirectory() as folder, out_of_band_serialize_dataset():
            # This generator's state holds the whole grid, and it catches up without: see SearchTap.next_trial.
            if not isinstance(link.search.inner, BasicVariantGenerator):
                link.search.save_to_dir(folder, session_str=session)
            entries = [trial.get_json_state() for trial in new]
            snapshots.add(link.folder, session, entries, self._state_files(Path(folder)))
        self._covers.update(trial.trial_id for trial in new)
        self._added_at = self._added_at or time.monotonic()

    def wait_for_sync(self) -> None:
        """Ray copies the driver's files to storage on a thread, and would overwrite ours with older ones."""
        try:
            self._controller._storage.syncer.wait()
        except Exception as error:
            logger.warning(f"Ray could not store its logs and snapshot: {error}")

    def _resume_missing(self) -> None:
        """Do for the trials that began after Ray's snapshot what Ray has done for those in it."""
        link, controller = self._link, self._controller
        entries, searcher = snapshots.missing(link.folder)
        if searcher:
            with tempfile.TemporaryDirectory() as folder:
                for name, data in searcher.items():
                    Path(folder, name).write_bytes(data)
                link.search.restore_from_dir(folder)
        if entries:
            controller._requeue_restored_trials(controller._restore_trials({"trial_data": entries}), link.resume_config)
        if link.resources_per_trial:
            controller.update_pending_trial_resources(link.resources_per_trial)

    def _failed_now(self) -> set[str]:
        return {key for key, trial in self._link.trials.items() if trial.status == Trial.ERROR}

    def _state_files(self, folder: Path) -> dict[str, bytes]:
        return {
            path.name: path.read_bytes()
            for path in folder.iterdir()
            if (match := snapshots.STATE_FILE.fullmatch(path.name)) and match[2] == self._controller._session_str
        }

    def _staging(self) -> Path:
        return Path(self._controller._storage.experiment_driver_staging_path)

    def _clear_staging(self) -> None:
        """A resume downloads tuner.pkl and old snapshots, and each later sync could tear them in storage."""
        stored = set(self._link.folder.files())
        for path in self._staging().glob("*"):
            if path.suffix in (".json", ".pkl") and (path.name in stored or snapshots.STATE_FILE.fullmatch(path.name)):
                path.unlink()
