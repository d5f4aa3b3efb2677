import contextlib
import secrets

import pytest

from tests.store import servers


@pytest.fixture(scope="session")
def server():
    """``server(name)`` starts that store's server, once for all tests."""
    started = {}

    def start(name):
        try:
            return started.get(name) or started.setdefault(name, running.enter_context(servers.STORES[name]()))
        except servers.Absent as error:
            pytest.skip(str(error))

    with contextlib.ExitStack() as running:
        yield start


@pytest.fixture(params=servers.STORES)
def experiment(request, server):
    """A new experiment's folder, on each store in turn."""
    return server(request.param).bucket / f"sweep-{secrets.token_hex(4)}"
