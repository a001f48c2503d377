"""Measures each client beside its language's Redis library. `make -C clients bench` runs it.

TALLYBOX_TEST_BINARY names the server, which should be a release build. Arguments pick languages.

Each language's program takes the addresses of Tallybox and Redis, and the seconds to warm up and to measure. For each
case it prints a line: its name, the operations done, the seconds taken, and the CPU seconds of the whole process.
"""

import os
import socket
import sys
import tempfile
from pathlib import Path

from drivers import CLIENTS
from servers import redis_server
from support import Server, run

MEASURE = 1.5
# The command, the seconds that its runtime needs to warm up, and the libraries.
LANGUAGES = {
    "go": ([CLIENTS / ".build/go/bench"], 0.3, "go-redis, redis_rate"),
    "asyncio": ([sys.executable, CLIENTS / "python/dev/bench.py", "asyncio"], 0.3, "redis-py, limits"),
    "python": ([sys.executable, CLIENTS / "python/dev/bench.py", "blocking"], 0.3, "redis-py, limits"),
    "typescript": (["node", CLIENTS / "typescript/dist/dev/bench.js"], 1.5, "ioredis, rate-limiter-flexible"),
    "java": (["java", f"@{CLIENTS}/.build/java.args", "io.tallybox.dev.Bench"], 5, "Jedis, Bucket4j"),
}
HEADING = """\
| Client | Beside | Get: CPU µs | Incr: CPU µs | Decisions a second | Lone Get: µs | Through a bare stub: µs |
|---|---|---|---|---|---|---|"""


def row(language, addresses):
    command, warm_up, libraries = LANGUAGES[language]
    output = run(*command, *addresses, str(warm_up), str(MEASURE), timeout=120, PYTHONPATH=CLIENTS / "python/src")
    cpu, time, rate = {}, {}, {}
    for case, *numbers in map(str.split, output.stdout.decode().splitlines()):
        operations, seconds, cpu_seconds = map(float, numbers)
        cpu[case], time[case] = cpu_seconds / operations * 1e6, seconds / operations * 1e6
        rate[case] = operations / seconds

    def beside(figures, case, form):
        ours, theirs = figures[f"{case}/client"], figures[f"{case}/library"]
        return f"{ours:{form}} / {theirs:{form}} ({ours / theirs:.2f}x)"

    cells = [beside(cpu, "get", ".1f"), beside(cpu, "incr", ".1f"), beside(rate, "limit", ",.0f")]
    stub = f"{time['lone/stub']:.0f} (the client: {time['lone/client'] / time['lone/stub'] - 1:+.0%})"
    return f"| {' | '.join([language, libraries, *cells, beside(time, 'lone', '.0f'), stub])} |"


def main():
    if "TALLYBOX_TEST_BINARY" not in os.environ:
        sys.exit("Set TALLYBOX_TEST_BINARY to the path of a release build of the server.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with redis_server("--bind", "127.0.0.1", "--port", str(port)), tempfile.TemporaryDirectory() as home:
        server = Server(Path(home, "server"), ["--redis-url", f"redis://127.0.0.1:{port}"])
        try:
            server.wait_until_ready()
            print("Each cell has the client's figure, then the library's. 64 calls are in flight, or a lone one.\n")
            print(HEADING)
            for language in sys.argv[1:] or LANGUAGES:
                print(row(language, [server.address, f"127.0.0.1:{port}"]), flush=True)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
