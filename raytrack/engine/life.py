r"""The life of a checkpoint's folder.

    SAVING --> COMMITTED --> EVICTED --> GONE
       \                                ^
        '----> ABANDONED ---------------'

Only a committed checkpoint is listed, resumed from, or able to push another out. A folder is deleted only once the
event that evicts or abandons it is in storage. ``trial.py`` checks each event against this table.
"""

from enum import Enum

from raytrack.engine.events import Abandoned, CheckpointEvent, Committed, Deleted, Evicted, FoundDamaged, SaveBegan


class Life(Enum):
    GONE = "gone"  # Or not there yet.
    SAVING = "saving"
    COMMITTED = "committed"
    ABANDONED = "abandoned"
    EVICTED = "evicted"


MOVES: dict[tuple[Life, type], Life] = {
    (Life.GONE, SaveBegan): Life.SAVING,
    (Life.SAVING, Committed): Life.COMMITTED,
    (Life.SAVING, Abandoned): Life.ABANDONED,
    (Life.COMMITTED, Evicted): Life.EVICTED,
    (Life.EVICTED, Deleted): Life.GONE,
    (Life.ABANDONED, Deleted): Life.GONE,
    # Something other than raytrack has changed or removed it.
    (Life.COMMITTED, FoundDamaged): Life.COMMITTED,
    (Life.COMMITTED, Deleted): Life.GONE,
    # An attempt ended before the driver heard of its last save.
    (Life.GONE, Abandoned): Life.ABANDONED,
    # A folder that the journal did not see being saved is adopted, also under a name that plain Ray has used again.
    (Life.GONE, Committed): Life.COMMITTED,
    (Life.COMMITTED, Committed): Life.COMMITTED,
    (Life.EVICTED, Committed): Life.COMMITTED,
    (Life.ABANDONED, Committed): Life.COMMITTED,
    # A journal's summary leaves out the commits of evicted checkpoints, and a journal has no deletions.
    (Life.GONE, Evicted): Life.EVICTED,
    (Life.ABANDONED, Abandoned): Life.ABANDONED,
}


class IllegalMove(ValueError):
    """An event or an input that cannot follow the present state."""

    pass


def after(life: Life, event: CheckpointEvent) -> Life:
    """Return what this event makes of a folder."""
    try:
        return MOVES[life, type(event)]
    except KeyError:
        raise IllegalMove(f"{event.name} is {life.value}, which {type(event).__name__} cannot follow") from None
