import pytest

from raytrack.session import attempt, destinations
from raytrack.session.backlog import backlog
from tests.timing.fake_gpu import FakeGpu


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch.setattr)


@pytest.fixture
def rows(monkeypatch):
    """The metrics of each report that is handed over."""
    sent = []
    monkeypatch.setattr(destinations, "current", lambda: None)
    monkeypatch.setattr(attempt.Attempt, "hand_over", lambda self, destination, metrics, *_: sent.append(metrics))
    yield sent
    backlog.__init__()
