"""Installed outside the checkout, the binary serves."""

import shutil

import pytest

from support import ROOT, TARGET, run

BUILD_TIME = 1800


def from_the_package(folder):
    run("cargo", "package", "--locked", "--no-verify", "--allow-dirty", "--target-dir", folder, timeout=BUILD_TIME)
    [archive] = folder.glob("package/*.crate")
    shutil.unpack_archive(archive, folder, "gztar")
    return ["--path", folder / archive.stem]


def from_git(_folder):
    return ["--git", ROOT.as_uri(), "tallybox"]


@pytest.mark.parametrize("source", [from_the_package, from_git])
def test_an_installed_binary_serves(source, start, tmp_path):
    # A debug build in the checkout's target folder reuses the dependencies that are built there.
    install = ["cargo", "install", "--locked", "--debug", "--target-dir", TARGET, "--root", tmp_path]
    run(*install, *source(tmp_path), cwd=tmp_path, timeout=BUILD_TIME)

    server = start(binary=tmp_path / "bin" / "tallybox")

    session = run("scripts/tb", stdin=b"set greeting hello\nget greeting", TB_ADDRESS=server.address)
    assert session.stdout == b"hello\n"
