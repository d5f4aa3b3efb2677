import pytest


@pytest.fixture(autouse=True)
def programs_stay_local(local_only):
    """The programs that these tests start inherit its variables."""
