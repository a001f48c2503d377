"""Runs programs, the real server among them."""

import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = os.environ.get("TALLYBOX_TEST_BINARY", TARGET / "debug" / "tallybox")
PATIENCE = 60


def environment(**variables):
    """This environment, less the settings that could send a test to somebody's real server."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TALLYBOX_", "TB_", "OTEL_"))}
    return inherited | {name: str(value) for name, value in variables.items()}


def run(*command, status=0, stdin=b"", cwd=ROOT, timeout=PATIENCE, **variables):
    """Runs a program to its end, and asserts its exit status unless that is None."""
    result = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        cwd=cwd,
        env=environment(**variables),
        timeout=timeout,
        check=False,
    )
    assert status in (None, result.returncode), (result.stdout + result.stderr).decode(errors="replace")
    return result


def eventually(what, find):
    deadline = time.monotonic() + PATIENCE
    while not (found := find()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, home, flags, binary=BINARY, **variables):
        home.mkdir()
        self.log = home / "log"
        common = ["--listen", "127.0.0.1:0", "--log-format", "json", "--redis-timeout", "1m"]
        if "--redis-url" not in flags:
            common += ["--data-dir", home / "data"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [binary, *common, *flags], cwd=home, stderr=log, env=environment(**variables)
            )

    def wait_until_ready(self):
        self.address = eventually("the server to listen", lambda: self.listener("grpc"))

    def listener(self, name):
        log = self.log.read_text()
        assert self.process.poll() is None, log
        events = (json.loads(line) for line in log.splitlines() if line.endswith("}"))
        return next((event["address"] for event in events if event.get("listener") == name), None)

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)
