import pytest

from tests.clients.postgres import Database, Relay


@pytest.fixture
def database(postgres_url):
    database = Database(postgres_url)
    yield database
    database.drop()


@pytest.fixture
def relay(database):
    relay = Relay(database)
    yield relay
    relay.close()
