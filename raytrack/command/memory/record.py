"""What a sweep remembers between runs of the command, in ``raytrack/sweep_file.json``. It holds no secret."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from raytrack._masking import masked_words
from raytrack.command.memory.inputs import Version
from raytrack.command.sweep_file.entries import Entry
from raytrack.command.sweep_file.flags import SCORING, Flags, remembered
from raytrack.engine.events import SessionBegan, Started
from raytrack.results.stored_sweep import StoredSweep
from raytrack.scheduling.ladder import NO_END
from raytrack.store import software
from raytrack.store.folder import Folder
from raytrack.store.journal import Journal
from raytrack.store.location import JOURNAL, RECORD, SWEEP

_FORMAT = 2  # The first had no number.


@dataclass(frozen=True)
class Search:
    """Which configs there are."""

    method: str
    parameters: list[dict[str, Any]]
    whole_grid: bool


@dataclass(frozen=True)
class Run:
    """One run of the command. Nothing in it is a reason to refuse a resume."""

    time: float
    flags: dict[str, Any]
    git_commit: str | None
    git_dirty: bool | None
    libraries: dict[str, str]


@dataclass(frozen=True)
class Record:
    """All that a sweep remembers. Its fields, and those of the classes in it, are the stored format."""

    flags: dict[str, Any]
    search: Search
    metric: str | None
    mode: str
    versions: list[Version]
    file_digest: str | None = None  # Of the sweep file.
    first_rules: bool = False  # For ``sweep_file.read``.
    outputs: list[str] = field(default_factory=list)  # Files that the command names, and that its trials write.
    runs: list[Run] = field(default_factory=list)

    @property
    def accepted(self) -> Version:
        """The version that a resume expects."""
        return [version for version in self.versions if version.accepted][-1]


def read(experiment: Folder, file: Entry) -> Record | None:
    """Read a sweep's record, if it has one. The sweep ``file`` completes a record of the first format."""
    if not experiment.has(f"{SWEEP}/{RECORD}"):
        return None
    where = f"{experiment.path}/{SWEEP}/{RECORD}"
    try:
        stored = json.loads((experiment / SWEEP).read(RECORD))
        if "format" not in stored:
            return _from_first_format(stored, experiment, file)
        if stored.pop("format") == _FORMAT:
            stored["flags"] = remembered(Flags()) | stored["flags"]  # A flag newer than the record had its default.
            stored["search"] = Search(**stored["search"])
            stored["versions"] = [Version(**version) for version in stored["versions"]]
            stored["runs"] = [Run(**run) for run in stored["runs"]]
            return Record(**stored)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{where} is damaged ({error}). Put a copy back, or give another --name.") from None
    raise ValueError(f"{where} was written by a newer raytrack. Upgrade, or give another --name.")


def write(experiment: Folder, record: Record) -> None:
    (experiment / SWEEP).create()
    (experiment / SWEEP).write(RECORD, json.dumps({"format": _FORMAT, **asdict(record)}, indent=2).encode())
    (experiment / SWEEP).sync([RECORD])


def sessions(experiment: Folder) -> list[SessionBegan]:
    """List the times that a driver has begun or resumed the sweep."""
    events = Journal(experiment / SWEEP / JOURNAL).read().events
    return [event for event in events if isinstance(event, SessionBegan)]


def this_run(flags: dict[str, Any]) -> Run:
    """Describe the present run: its flags, its git commit and the versions of its libraries."""
    return Run(flags=flags, **asdict(software.present()))


def _from_first_format(stored: dict[str, Any], experiment: Folder, file: Entry) -> Record:
    """Convert a record of the first format, which has no digests and few flags. The journals show some more."""
    flags = {name: stored[name] for name in ("trainer", *SCORING)}
    began = sessions(experiment)
    if began:
        flags |= _flags_in_journals(began[-1], experiment, file)
    whole_grid = stored["method"] == "grid" and not stored["run_cap"]
    search = Search(stored["method"], stored["parameters"], whole_grid)
    started_at = min((session.time for session in began), default=0.0)
    version = Version(started_at, folder="", command=masked_words(stored["command"]), trainer=stored["trainer"])
    return Record(flags, search, stored["metric"]["metric"], stored["metric"]["mode"], [version], first_rules=True)


def _flags_in_journals(session: SessionBegan, experiment: Folder, file: Entry) -> dict[str, Any]:
    flags = {"keep": session.retention.get("per_trial"), "budget": session.scheduler.get("budget")}
    max_t = session.scheduler.get("max_t", NO_END)
    if max_t < NO_END and (flags["budget"] or max_t != _max_iter(file)):
        flags["max_steps"] = int(max_t)
    trials = StoredSweep(experiment).trials
    if trials:
        newest = max(trials, key=lambda trial: trial.state.started_at)
        for event in newest.all_events():
            if isinstance(event, Started):
                flags["gpus"] = event.gpus
    return {name: value for name, value in flags.items() if value}


def _max_iter(file: Entry) -> int | None:
    """Read the file's ``max_iter``. Under the first rules it ends the trials, and so stands for ``--max-steps``."""
    halving = file.keys().get("early_terminate")
    if halving is None:
        return None
    keys = halving.keys()
    if "max_iter" not in keys:
        return None
    return keys["max_iter"].count()
