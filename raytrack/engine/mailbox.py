"""All that an attempt and the driver tell each other, besides Tune's results and decisions.

The attempt numbers its letters, and sends those that are not yet acknowledged again and again: with each note, and
through a post that may lose or delay them. The driver takes each once, in order. It answers with the brief, which is
its whole state, so a brief that is lost is made good by the next. Both carry the attempt's stamp, and a writer that
outlives its attempt reaches nothing.

The driver holds the ``Inbox``, and the attempt's own process holds the ``Outbox``.
"""

from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from raytrack.engine.manifests import Files
from raytrack.engine.rows import Row
from raytrack.policy.retention import Keeping

SAVE_SECONDS = 7200.0  # The longest that anything waits for a save whose writer is alive.
RESEND_SECONDS = 1.0


@dataclass(frozen=True)
class Receipt:
    """A save has ended, with a ``manifest`` or a ``failure``."""

    name: str
    manifest: Files | None = None
    failure: str | None = None
    not_finite: str | None = None  # The name of a weight in it that has diverged.


@dataclass(frozen=True)
class LateScore:
    """Metrics that join the checkpoint ``name``. As a Tune result they would count as a step."""

    name: str
    metrics: Row


@dataclass(frozen=True)
class Owned:
    """The attempt has made a handle, and these placement groups are to end with it."""

    groups: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Refusal:
    """No trial of this sweep can have a result.

    With ``after_trials``, that holds only once so many trials have said so, and none has reported.
    """

    reason: str
    after_trials: int | None = None


Letter = Receipt | LateScore | Owned | Refusal


@dataclass(frozen=True)
class Mail:
    """An attempt's letters that the driver has not yet acknowledged."""

    stamp: str
    first: int  # The number of the first letter.
    letters: tuple[Letter, ...]


@dataclass(frozen=True)
class Note:
    """What an attempt says with a result, inside it. It is not a dict, which Ray would flatten into the result.

    The report's save has this ``name``. Without a ``receipt`` it is in flight, and a letter will bring one.
    """

    name: str | None = None
    receipt: Receipt | None = None
    saving: float = 0.0  # Seconds that the loop stood still since the last report.
    validating: float = 0.0
    step: int | None = None
    scored_later: bool = False
    last: bool = False  # The loop makes no further step.
    looked: bool | None = None  # The loop has asked for the checkpoint to resume from.
    may_save: bool = True  # False while the loop has asked neither for a checkpoint nor whether to save.
    mail: Mail | None = None

    @property
    def in_flight(self) -> bool:
        return self.name is not None and self.receipt is None


@dataclass(frozen=True)
class Brief:
    """All that the driver tells an attempt."""

    stamp: str
    claim: str = ""  # A file that the workers see if they share the driver's storage.
    t: float | None = 0  # Where the attempt begins, as its scheduler counts.
    resumed: tuple[int, str] | None = None  # The ``step=`` and name of its own checkpoint that it begins from.
    foreground: bool = False  # The scheduler needs each checkpoint to be whole when it is reported.
    evaluated: bool = False  # Evaluators may score a checkpoint that the loop does not.
    keeping: Keeping = field(default_factory=Keeping)  # As the trial's checkpoints stood when the attempt began.
    seconds_held: float = 0.0  # By the whole sweep, as are the interruptions.
    interruptions: int = 0
    save_seconds: float | None = None  # The least that a save of this trial has stopped its loop for.
    save_requests: int = 0  # It rises when the driver wants another checkpoint.
    notice: bool = False  # Its machine is about to go.
    stall: str | None = None  # The watchdog's verdict. A command's trial then ends its program.
    killed: bool = False  # Tune has ended the attempt in the middle of a step.
    taken: int = 0  # How many letters the driver has.


@dataclass(frozen=True)
class Sign:
    """The newest sign of progress from an attempt or an evaluation. It is not acknowledged, as the next will do."""

    number: int
    doing: str  # One of the activities of ``inside/signs.py``.
    node: str = ""


def sign_address(stamp: str) -> str:
    return f"signs/{stamp}"


class Post(Protocol):
    """A place for one message under each address. Any call may fail with an ``OSError``."""

    def put(self, address: str, message: Brief | Mail | Sign) -> None: ...

    def get(self, address: str) -> Any: ...

    def delete(self, address: str) -> None: ...


class Inbox:
    """The driver's end. The brief is at the trial's ``address``, and the mail below it under the attempt's stamp."""

    def __init__(self, post: Post, address: str, brief: Brief) -> None:
        self._post = post
        self._address = address
        self._mail_address = f"{address}/{brief.stamp}"
        self.brief = brief
        self._letters: dict[int, Letter] = {}  # By number: those received and not yet taken.
        self._posted = True  # The attempt can read the present brief.
        post.put(address, brief)  # Without its first, an attempt would not know that it is tracked.

    def tell(self, **news: Any) -> None:
        """Change these fields of the brief, and post it."""
        self.brief = replace(self.brief, **news)
        self._posted = False
        with suppress(OSError):
            self._post.put(self._address, self.brief)
            self._posted = True

    def fetch(self) -> None:
        """Collect the mail from the post, and post the brief again if the attempt may lack it."""
        with suppress(OSError):
            mail = self._post.get(self._mail_address)
            if mail:
                self.receive(mail)
                self._post.delete(self._mail_address)  # Mail that came since the ``get`` is lost, and is sent again.
                if mail.first < self.brief.taken:  # The attempt has not heard what was taken.
                    self._posted = False
        if not self._posted:
            self.tell()

    def receive(self, mail: Mail) -> None:
        """Keep the letters that are from this attempt, and not yet taken."""
        if mail.stamp != self.brief.stamp:
            return
        for number, letter in enumerate(mail.letters, mail.first):
            if number >= self.brief.taken:
                self._letters[number] = letter

    def letters(self, begun: Container[str]) -> Iterator[Letter]:
        """Take and acknowledge the letters, in order.

        A letter can overtake the note of its save, and then waits until that save is among those ``begun``.
        """
        while self.brief.taken in self._letters:
            letter = self._letters[self.brief.taken]
            if isinstance(letter, Receipt | LateScore) and letter.name not in begun:
                return
            del self._letters[self.brief.taken]
            self.tell(taken=self.brief.taken + 1)
            yield letter

    def close(self) -> None:
        for address in (self._address, self._mail_address):
            with suppress(OSError):
                self._post.delete(address)


class Outbox:
    """The attempt's end. It is ``closed`` once the driver has ended the attempt."""

    def __init__(self, post: Post, address: str, brief: Brief) -> None:
        self._post = post
        self._address = address
        self.brief = brief
        self.mail = Mail(brief.stamp, 0, ())
        self.closed = False

    def add(self, letter: Letter) -> None:
        self.mail = replace(self.mail, letters=(*self.mail.letters, letter))
        self.send()

    def send(self) -> None:
        """Post every letter that is not yet acknowledged."""
        self.refresh()
        if self.mail.letters and not self.closed:
            with suppress(OSError):
                self._post.put(f"{self._address}/{self.mail.stamp}", self.mail)

    def refresh(self) -> None:
        """Read the brief, and drop the letters that it acknowledges."""
        try:
            brief = self._post.get(self._address)
        except OSError:
            return
        self.closed = brief is None or brief.stamp != self.mail.stamp
        if self.closed:
            return
        mail = self.mail
        taken = max(mail.first, brief.taken)
        self.brief = brief
        self.mail = Mail(mail.stamp, taken, mail.letters[taken - mail.first :])
