"""Each client installs outside the checkout, and the snippets of its page print what the page shows.

A page's first snippet is a whole program. The others go on from its end, with their imports moved to the top.
"""

import json
import re
import shutil
import sys

import pytest

from drivers import CLIENTS
from support import ROOT, run

BUILD_TIME = 600
IMPORT = re.compile(r"^import .*\n", re.MULTILINE)
GO_MODULE = "github.com/tallybox/tallybox/clients/go"


class Page:
    def __init__(self, name, address):
        self.text = (ROOT / "docs" / f"{name}-client.md").read_text().replace("localhost:50051", address)
        self.output = "".join(self.blocks("text"))

    def blocks(self, language):
        return re.findall(rf"^```{language}\n(.*?)^```", self.text, re.MULTILINE | re.DOTALL)

    def program_with_main(self, language, header, end_of_main):
        first, *rest = self.blocks(language)
        imports = "".join(IMPORT.findall("".join(rest)))
        more = "".join(f"{{\n{IMPORT.sub('', snippet)}}}\n" for snippet in rest)
        return header + imports + first.removeprefix(header).removesuffix(end_of_main) + more + end_of_main


@pytest.fixture
def project(tmp_path):
    """Runs commands in an empty folder, and returns what they print."""

    def run_there(*command, **variables):
        return run(*command, cwd=run_there.path, timeout=BUILD_TIME, **variables).stdout.decode()

    run_there.path = tmp_path / "project"
    run_there.path.mkdir()
    return run_there


def git_url(folder, language):
    """That of a repository with the client as it is now, committed or not."""
    shutil.copytree(CLIENTS / language, folder / "clients" / language, ignore=shutil.ignore_patterns("__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--message", "The client"]):
        run("git", *command, cwd=folder)
    return folder.as_uri()


@pytest.mark.parametrize("source", ["checkout", "git"])
def test_go(source, address, project, tmp_path):
    page = Page("go", address)
    (project.path / "main.go").write_text(page.program_with_main("go", "package main\n", "}\n"))
    project("go", "mod", "init", "newcomer")
    variables = {}
    if source == "checkout":
        project("bash", "-ec", page.blocks("sh")[0].replace("/path/to/tallybox", str(ROOT)))
        project("go", "mod", "tidy")
    else:
        variables = {
            "GOPRIVATE": "github.com/tallybox",
            "GIT_ALLOW_PROTOCOL": "file",
            "GIT_CONFIG_COUNT": 1,
            "GIT_CONFIG_KEY_0": f"url.{git_url(tmp_path / 'repository', 'go')}.insteadOf",
            "GIT_CONFIG_VALUE_0": "https://github.com/tallybox/tallybox",
        }
        commit = run("git", "rev-parse", "HEAD", cwd=tmp_path / "repository").stdout.decode().strip()
        project("go", "get", f"{GO_MODULE}@{commit}", **variables)

    assert project("go", "run", ".", **variables) == page.output


def test_python(address, stage, project, tmp_path):
    page = Page("python", address)
    (project.path / "main.py").write_text("".join(page.blocks("python")))
    project(sys.executable, "-m", "venv", "--without-pip", "venv")
    python, pip = project.path / "venv/bin/python", [sys.executable, "-m", "pip", "--quiet"]
    project(*pip, "wheel", "--no-deps", "--no-build-isolation", CLIENTS / "python")
    (wheel,) = project.path.glob("*.whl")
    from_git = f"git+{git_url(tmp_path / 'repository', 'python')}#subdirectory=clients/python"

    for source in ([wheel], ["--force-reinstall", "--no-deps", from_git]):
        project(*pip, "--python", python, "install", "--no-compile", *source)
        stage.lose_data()
        assert project(python, "main.py") == page.output


def test_typescript(address, project):
    page, client = Page("typescript", address), CLIENTS / "typescript"
    (project.path / "main.mts").write_text("".join(page.blocks("ts")))
    (project.path / "package.json").write_text("{}")
    # The client is built already, and other tests are running it.
    package = project("npm", "pack", "--silent", "--ignore-scripts", client).strip()
    versions = json.loads((client / "package.json").read_text())["devDependencies"]
    others = ["keyv", "express", "express-rate-limit", "@types/express", "@types/node"]
    project("npm", "install", "--prefer-offline", f"./{package}", *(f"{name}@{versions[name]}" for name in others))
    project(client / "node_modules/.bin/tsc", "--strict", "--module", "nodenext", "--types", "node", "main.mts")

    assert project("node", "main.mjs") == page.output


def test_java(address, project):
    page = Page("java", address)
    program = page.program_with_main("java", "", "  }\n}\n")
    # On a loaded machine, a new JVM can take the whole default timeout to make its first connection.
    (project.path / "Main.java").write_text(
        program.replace(".namespace(", ".timeout(Duration.ofMinutes(1)).namespace(")
    )
    (project.path / "pom.xml").write_text(
        "<project><modelVersion>4.0.0</modelVersion><groupId>newcomer</groupId><artifactId>newcomer</artifactId>"
        f"<version>0</version><dependencies>{page.blocks('xml')[0]}</dependencies></project>"
    )
    project(
        "mvn",
        "--batch-mode",
        "org.apache.maven.plugins:maven-dependency-plugin:3.11.0:build-classpath",
        "-Dmdep.outputFile=classpath",
    )

    assert project("java", "-cp", (project.path / "classpath").read_text(), "Main.java") == page.output
