r"""The life of an attempt: one run of a trial, from getting its actor to losing it.

                   .--> WAITING --> PAUSING --> PAUSED
    TRAINING ------+--> LEAVING --> MOVING ---> MOVED
                   '--> OWING ----> DUE ------> STOPPING --> STOPPED

After each report the attempt stands still until it gets an order. A pause or a stop is ordered only once the saves
in flight have arrived. Each phase that waits for something has a deadline, and the table says what follows it.
``driver.py`` gives each attempt its inputs, and carries out the orders. While it is not held, the watchdog times it.
"""

import math
from dataclasses import dataclass, field
from enum import Enum
from itertools import product
from typing import Any

from raytrack.engine.life import IllegalMove
from raytrack.engine.mailbox import SAVE_SECONDS, Inbox, LateScore, Note
from raytrack.engine.watch import Watch


class Phase(Enum):
    TRAINING = "training"
    LEAVING = "training until its next save, as its machine is about to go"
    OWING = "training until the score of its last checkpoint comes"
    DUE = "training until its next report, where it stops"
    WAITING = "held at a rung for its verdict"
    PAUSING = "held for its saves, to pause"
    MOVING = "held for its saves, to start again elsewhere"
    STOPPING = "held for its saves, to stop"
    PAUSED = "told to pause"
    MOVED = "told to pause, and to be queued again"
    STOPPED = "told to stop"


class Input(Enum):
    REPORT = "a report"
    SAVE = "a report that a pause would lose nothing of"
    LAST = "the report of the loop's last step"
    WAIT = "a report at a rung whose verdict is not yet certain"
    PAUSE = "the scheduler's pause"
    PROMOTE = "the verdict that it goes on"
    STOP = "a stop, from a scheduler or a stopper"
    STOP_WHEN_SCORED = "a stop at a checkpoint whose score the loop has yet to report"
    HALT = "a stop that cannot wait for a report, such as a user's"
    NEED_SAVE = "the scheduler's need of a checkpoint"
    NOTICE = "a preemption notice"
    SCORED = "the late score that was owed"
    STORED = "the arrival of all its saves"
    UNSTORED = "the failure of its last save"
    DEATH = "the death of its workers, in an actor that lives on"
    TIMEOUT = "its deadline"


class Order(Enum):
    CONTINUE = "continue"
    HOLD = "hold"
    ASK_TO_SAVE = "ask to save"
    PAUSE = "pause"
    STOP = "stop"


DEADLINES = {  # In seconds.
    Phase.WAITING: 600.0,  # After that, its machine may be worth giving back.
    Phase.OWING: 1800.0,
    Phase.DUE: 1800.0,
    Phase.PAUSING: SAVE_SECONDS,
    Phase.MOVING: SAVE_SECONDS,
    Phase.STOPPING: SAVE_SECONDS,
}
HURRIED_SECONDS = 25.0  # The most that any wait gets after an urgent stop, which must free the place within a minute.
HELD_FOR_SAVES = (Phase.PAUSING, Phase.MOVING, Phase.STOPPING)
HELD = (Phase.WAITING, *HELD_FOR_SAVES)
_REPORTS = (Input.REPORT, Input.SAVE, Input.LAST, Input.WAIT, Input.PAUSE)
_STOPS = (Input.STOP, Input.STOP_WHEN_SCORED, Input.HALT)
# These can come at any time, and change nothing in a phase that has no row for them.
_NEWS = (*_STOPS, Input.NEED_SAVE, Input.NOTICE, Input.SCORED, Input.DEATH)

# Each row reads: in any of these phases, any of these inputs leads to this phase, with this order.
_ROWS: list[tuple[tuple[Phase, ...], tuple[Input, ...], Phase, Order | None]] = [
    ((Phase.TRAINING,), (Input.REPORT, Input.SAVE, Input.LAST), Phase.TRAINING, Order.CONTINUE),
    ((Phase.TRAINING,), (Input.NEED_SAVE,), Phase.TRAINING, Order.ASK_TO_SAVE),
    ((Phase.TRAINING,), (Input.NOTICE,), Phase.LEAVING, Order.ASK_TO_SAVE),
    ((Phase.TRAINING,), (Input.WAIT,), Phase.WAITING, Order.HOLD),
    ((Phase.TRAINING, Phase.LEAVING, Phase.WAITING), (Input.PAUSE,), Phase.PAUSING, Order.HOLD),
    ((Phase.TRAINING, Phase.LEAVING), (Input.STOP,), Phase.DUE, None),
    ((Phase.TRAINING, Phase.LEAVING), (Input.STOP_WHEN_SCORED,), Phase.OWING, None),
    ((Phase.TRAINING, Phase.LEAVING, Phase.OWING, Phase.DUE), (Input.HALT,), Phase.STOPPING, Order.HOLD),
    ((Phase.LEAVING,), (Input.REPORT, Input.LAST), Phase.LEAVING, Order.CONTINUE),
    ((Phase.LEAVING,), (Input.SAVE,), Phase.MOVING, Order.HOLD),
    ((Phase.LEAVING,), (Input.WAIT,), Phase.PAUSING, Order.HOLD),
    ((Phase.OWING,), (Input.REPORT, Input.LAST), Phase.OWING, Order.CONTINUE),
    ((Phase.OWING,), (Input.SCORED,), Phase.DUE, None),
    ((Phase.OWING,), (Input.SAVE, Input.WAIT, Input.PAUSE, Input.TIMEOUT), Phase.STOPPING, Order.HOLD),
    # The script may have work to do after its loop, such as exporting the model.
    ((Phase.DUE,), (Input.LAST,), Phase.DUE, Order.CONTINUE),
    ((Phase.DUE,), (Input.REPORT, Input.SAVE, Input.WAIT, Input.PAUSE, Input.TIMEOUT), Phase.STOPPING, Order.HOLD),
    ((Phase.WAITING,), (Input.PROMOTE,), Phase.TRAINING, Order.CONTINUE),
    ((Phase.WAITING,), (Input.NOTICE, Input.TIMEOUT), Phase.PAUSING, Order.HOLD),
    ((Phase.WAITING, Phase.PAUSING, Phase.MOVING), _STOPS, Phase.STOPPING, Order.HOLD),
    ((Phase.PAUSING,), (Input.STORED, Input.TIMEOUT), Phase.PAUSED, Order.PAUSE),
    ((Phase.MOVING,), (Input.STORED, Input.TIMEOUT), Phase.MOVED, Order.PAUSE),
    # A pause on a save that failed would throw away the steps since the one before.
    ((Phase.PAUSING,), (Input.UNSTORED,), Phase.TRAINING, Order.CONTINUE),
    ((Phase.MOVING,), (Input.UNSTORED,), Phase.LEAVING, Order.CONTINUE),
    ((Phase.STOPPING,), _REPORTS, Phase.STOPPING, Order.HOLD),
    ((Phase.STOPPING,), (Input.STORED, Input.UNSTORED, Input.TIMEOUT), Phase.STOPPED, Order.STOP),
    # The next step of an attempt whose workers have died raises their error.
    ((Phase.WAITING, Phase.PAUSING, Phase.MOVING), (Input.DEATH,), Phase.TRAINING, Order.CONTINUE),
    ((Phase.STOPPING,), (Input.DEATH,), Phase.DUE, Order.CONTINUE),
    # Tune can bring a class's results in batches, so some may follow the order.
    ((Phase.WAITING,), (Input.REPORT, Input.SAVE, Input.LAST, Input.WAIT), Phase.WAITING, Order.HOLD),
    ((Phase.PAUSED,), _REPORTS, Phase.PAUSED, Order.PAUSE),
    ((Phase.MOVED,), _REPORTS, Phase.MOVED, Order.PAUSE),
    ((Phase.STOPPED,), _REPORTS, Phase.STOPPED, Order.STOP),
]
MOVES = {
    (phase, happened): (next_phase, order)
    for phases, inputs, next_phase, order in _ROWS
    for phase, happened in product(phases, inputs)
}


@dataclass
class Attempt:
    """What the driver knows of a running attempt.

    ``inbox`` is ``None`` where nothing can write to one: for a class, and without ``TrackingCallback``.
    """

    held_since: float  # When it got its resources.
    inbox: Inbox | None = None
    phase: Phase = Phase.TRAINING
    deadline: float | None = None
    fetched_at: float = -math.inf  # The last look at its post.
    notice: str | None = None  # Why its machine is about to go.
    saves: list[str] = field(default_factory=list)  # Those in flight, oldest first.
    steps: dict[str, float] = field(default_factory=dict)  # Ray's step of each save that a late score may join.
    late: list[LateScore] = field(default_factory=list)  # Their checkpoints are still on the way.
    owed: str | None = None  # The checkpoint whose score it is ``OWING``.
    report: Input = Input.REPORT  # What its last report was.
    pausable: bool = False  # A pause after that report would lose nothing.
    unstored: bool = False  # That report's save has failed.
    has_saved: bool = False  # Some report of this attempt was pausable.
    unanswered: bool = False  # Its last report has had no order yet.
    groups: list[Any] | None = None  # The placement groups that end with it, if it has made a handle.
    watch: Watch | None = None  # There is none without ``TrackingCallback``.
    is_stepping: bool = True  # Tune waits for its next report, and can give its actor no other call.
    is_hurried: bool = False  # Its stop is urgent.
    is_killed: bool = False

    @property
    def stall(self) -> str | None:
        """The watchdog's verdict, if the attempt has stalled."""
        if self.watch is None:
            return None
        return self.watch.stall

    def hurry(self, now: float) -> None:
        """Cut short the present wait, and any that follows."""
        self.is_hurried = True
        if self.deadline is not None:
            self.deadline = min(self.deadline, now + HURRIED_SECONDS)

    def note_report(self, note: Note, tune_can_pause: bool) -> None:
        """Remember what the newest report says of its save, until the driver answers it."""
        if note.name and note.in_flight:
            self.saves.append(note.name)
        uploaded = bool(note.receipt and note.receipt.manifest)
        self.pausable = tune_can_pause or note.in_flight or uploaded
        if self.pausable:
            self.has_saved = True

        if note.last:
            self.report = Input.LAST
        elif self.pausable:
            self.report = Input.SAVE
        else:
            self.report = Input.REPORT

        if note.scored_later and self.phase is not Phase.OWING:
            self.owed = note.name
        self.unstored = False
        self.unanswered = True
        self.is_stepping = False

    def owes_score_of_this_report(self) -> bool:
        """Tell whether the report that awaits its answer began a save that the loop will score later."""
        if not (self.unanswered and self.owed):
            return False
        return self.owed not in self.steps  # A save enters ``steps`` only once its report is answered.

    def take(self, happened: Input, now: float) -> Order | None:
        """Move to the phase that the table gives, and return the order that goes with the move."""
        if (self.phase, happened) not in MOVES:
            if happened in _NEWS:
                return None
            raise IllegalMove(f"an attempt that is {self.phase.value} cannot take {happened.value}")
        phase, order = MOVES[self.phase, happened]
        if self._starts_a_new_wait(phase):
            self.deadline = None
            if phase in DEADLINES:
                self.deadline = now + DEADLINES[phase]
        self.phase = phase
        if self.is_hurried:
            self.hurry(now)
        if order is Order.CONTINUE:
            self.is_stepping = True
        return order

    def _starts_a_new_wait(self, phase: Phase) -> bool:
        # A stop that comes during a pause waits for the same saves, and gets no more time.
        if phase is Phase.STOPPING and self.phase in (Phase.PAUSING, Phase.MOVING):
            return False
        return phase is not self.phase
