import os
import sys

import pytest


@pytest.fixture(autouse=True)
def programs_stay_local(local_only, monkeypatch):
    """The programs that these tests start inherit its variables, and their ``python`` is ours."""
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
