"""Tests of Tallybox with the tools and languages of its users. `.ci/e2e` runs them."""

import pytest

from support import Server


@pytest.fixture
def start(tmp_path):
    """Starts servers, each with its private Redis, and stops them after the test."""
    servers = []

    def start_one(*flags, **options):
        servers.append(Server(tmp_path / f"server{len(servers)}", flags, **options))
        servers[-1].wait_until_ready()
        return servers[-1]

    yield start_one
    for server in servers:
        server.stop()


@pytest.fixture
def server(start):
    return start()


def pytest_collection_modifyitems(items):
    """Installing comes last, because it builds over the binary that the other tests run."""
    items.sort(key=lambda item: item.path.name == "test_install.py")
