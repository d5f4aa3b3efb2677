"""Keep Ray's experiment snapshot fit to resume from."""

from pathlib import Path

from raytrack._log import logger
from raytrack._ray.link import Link
from raytrack.store import snapshots


class Snapshot:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._controller = link.controller
        self.covers: set[str] = set()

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

    def save(self) -> None:
        """Store a snapshot now. A trial that no snapshot names cannot be resumed."""
        controller = self._controller
        self.wait_for_sync()
        controller.save_to_dir()
        files = {
            path.name: path.read_bytes()
            for path in self._staging().iterdir()
            if (match := snapshots.STATE_FILE.fullmatch(path.name)) and match[2] == controller._session_str
        }
        snapshots.save(self._link.folder, files)
        self.covers = set(self._link.trials)

    def wait_for_sync(self) -> None:
        """Ray copies the driver's files to storage on a thread, and would overwrite ours with older ones."""
        try:
            self._controller._storage.syncer.wait()
        except Exception as error:
            logger.warning(f"Ray could not store its logs and snapshot: {error}")

    def _staging(self) -> Path:
        return Path(self._controller._storage.experiment_driver_staging_path)

    def _clear_staging(self) -> None:
        """A resume downloads tuner.pkl and old snapshots, and each later sync could tear them in storage."""
        stored = set(self._link.folder.files())
        for path in self._staging().glob("*"):
            if path.suffix in (".json", ".pkl") and (path.name in stored or snapshots.STATE_FILE.fullmatch(path.name)):
                path.unlink()
