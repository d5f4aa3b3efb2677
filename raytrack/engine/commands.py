"""What the engine asks of storage. ``store/writer.py`` carries it out. ``trial`` is the name of a trial's folder."""

from dataclasses import dataclass

from raytrack.engine.events import Event


@dataclass(frozen=True)
class ListFiles:
    """Answer with the sizes of a checkpoint's files."""

    trial: str
    name: str


@dataclass(frozen=True)
class ListCheckpoints:
    """Answer with the names of the trial's checkpoint folders."""

    trial: str


@dataclass(frozen=True)
class Sync:
    """Make new checkpoints safe from a power cut. The engine does not wait, and hears of the end through ``synced``."""

    trial: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Store:
    """Add the events to the trial's journal, all or none."""

    trial: str
    events: tuple[Event, ...]


@dataclass(frozen=True)
class Delete:
    """Delete a checkpoint's folder."""

    trial: str
    name: str


@dataclass(frozen=True)
class Compact:
    """Write an ended trial's Parquet file and fold its records into one. The engine does not wait for it."""

    trial: str


Command = ListFiles | ListCheckpoints | Sync | Store | Delete | Compact
