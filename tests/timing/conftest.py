import pytest

from raytrack.session import loop
from raytrack.session.base_loop import Loop
from tests.timing.fake_gpu import FakeGpu


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch.setattr)


@pytest.fixture
def rows(monkeypatch):
    """The metrics of each report that is handed over."""
    sent = []
    own = Loop()
    monkeypatch.setattr(loop, "current", lambda: own)
    monkeypatch.setattr(Loop, "hand_over", lambda self, metrics, *_: sent.append(metrics))
    return sent
