"""The grpcurl and tb examples in the manual print what it says they do.

An example is a `$ ` line of a `console` block, and its output is the lines up to the next. It goes
on to another line after a backslash, or inside single quotes. A page's examples share one server.
"""

import re

import pytest

from support import ROOT, run

BLOCK = re.compile(r"^```console\n(.*?)^```", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(r"^\$ ((?:'[^']*'|\\\n|[^\n])+)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
ADDRESS = re.compile(r"(localhost|127\.0\.0\.1):50051")
# What the server makes up, and later examples send back: leases, reservations and fences.
TOKEN = re.compile(r'(?<="lease": ")[^"]+|(?<="reservation": ")[^"]+|\b\d{16}\b')
DURATION = re.compile(r'\b[\d.]+s\b|(?<="retryAfterSeconds": ")\d+')
PAGES = ["README.md", "docs/recipes.md", "docs/shell.md"]


def examples_in(page):
    for block in BLOCK.findall((ROOT / page).read_text()):
        for command, output in EXAMPLE.findall(block):
            if command.startswith("scripts/tb ") or (command.startswith("grpcurl ") and ADDRESS.search(command)):
                yield command, output


def comparable(output):
    """Drops what differs from run to run, and the layout of JSON."""
    return "".join(DURATION.sub("TIME", TOKEN.sub("TOKEN", output)).split())


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_of_a_page_print_what_it_shows(page, server):
    examples = list(examples_in(page))
    assert examples
    real_tokens = {}

    for command, shown in examples:
        command = TOKEN.sub(lambda token: real_tokens[token[0]], ADDRESS.sub(server.address, command))
        result = run("bash", "-c", command, status=None, TB_ADDRESS=server.address)
        printed = (result.stdout + result.stderr).decode()

        assert comparable(printed) == comparable(shown), f"$ {command}\n{printed}"
        real_tokens.update(zip(TOKEN.findall(shown), TOKEN.findall(printed), strict=True))
