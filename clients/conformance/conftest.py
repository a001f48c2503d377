import functools
from contextlib import closing

import pytest

from drivers import Driver
from servers import redis_server
from stage import Stage


@pytest.fixture(scope="session")
def stage(tmp_path_factory):
    with redis_server() as socket, closing(Stage(tmp_path_factory.mktemp("stage"), socket)) as stage:
        yield stage


@pytest.fixture
def address(stage):
    """That of a plain server with no data."""
    stage.open("plain")
    stage.proxy.close()
    return stage.server.address


@pytest.fixture(scope="session")
def driver_of():
    """Starts a client's driver when it is first needed, and keeps it."""
    started = []

    @functools.cache
    def start(name):
        started.append(Driver(name))
        return started[-1]

    yield start
    for driver in started:
        driver.close()
