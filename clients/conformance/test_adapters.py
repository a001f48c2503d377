"""Runs the tests that Go and TypeScript have of their own, against a server."""

from drivers import CLIENTS
from support import run


def test_go(address):
    run("go", "test", "-count=1", "./...", cwd=CLIENTS / "go", timeout=600, TALLYBOX_ADDRESS=address)


def test_typescript(address):
    run("npm", "test", cwd=CLIENTS / "typescript", timeout=600, TALLYBOX_ADDRESS=address)
