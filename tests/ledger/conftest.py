import pytest

from tests.harness import Redis


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Redis(tmp_path_factory.mktemp("ledger"))
    yield server
    server.teardown()
