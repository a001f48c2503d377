"""Plays every scenario through every client. README.md describes the steps."""

from contextlib import closing
from pathlib import Path

import pytest
import yaml

from drivers import COMMANDS, LACKS
from support import eventually

SCENARIOS = [
    scenario
    for file in sorted(Path(__file__).with_name("scenarios").glob("*.yaml"))
    for scenario in yaml.safe_load(file.read_text())
]
CASES = [
    pytest.param(client, scenario, id=f"{client}: {scenario['name']}")
    for client in COMMANDS
    for scenario in SCENARIOS
    if LACKS.get(client, set()).isdisjoint(scenario.get("needs", ()))
]
TYPED_VALUES = [
    ("text", 'naïve "12" <b>\n', 'naïve "12" <b>\n'.encode()),
    ("text", "", b""),
    ("bytes", "AP+A", b"\x00\xff\x80"),
    ("integer", -9007199254740991, b"-9007199254740991"),
    ("record", {"name": "Zoë <&>", "scores": [1, 2]}, '{"name":"Zoë <&>","scores":[1,2]}'.encode()),
]


def matches(outcome, step):
    if "fails" in step:
        return outcome == {"fails": step["fails"]}
    if "gives" not in outcome or "gives" not in step:
        return "gives" in outcome
    if isinstance(step["gives"], dict) and "between" in step["gives"]:
        low, high = step["gives"]["between"]
        return isinstance(outcome["gives"], int | float) and low <= outcome["gives"] <= high
    return outcome["gives"] == step["gives"]


def command_of(step):
    command = {
        name: value for name, value in step.items() if name not in ("gives", "fails", "as", "eventually", "times")
    }
    if size := command.pop("size", None):
        command["value"] = "x" * size
    return command


class Play:
    def __init__(self, driver, stage):
        self.driver, self.stage = driver, stage
        self.named = {}
        self.last_fence = 0

    def step(self, step):
        match step:
            case {"stage": action, **arguments}:
                getattr(self.stage, action)(**arguments)
            case {"together": commands}:
                before = self.stage.proxy.rpcs
                commands = [command for command in commands for _ in range(command.get("times", 1))]
                self.run(commands)
                assert not step.get("batched") or self.stage.proxy.rpcs - before < len(commands)
            case {"end_of": name}:
                self.check(self.named[name], step)
            case {"running": name, "keys": keys}:
                assert sorted(self.driver.running(self.named[name])) == keys
            case {"running": name}:
                fence = int(self.driver.running(self.named[name]))
                assert fence > self.last_fence
                self.last_fence = fence
            case {"resume": name, **arguments}:
                self.run([{"do": "resume", "target": self.named[name], **arguments}])
            case {"cancel": name}:
                self.run([{"do": "cancel", "target": self.named[name]}])
            case {"eventually": True}:
                eventually(step, lambda: matches(self.driver.do(**command_of(step)), step))
            case _:
                self.run([step])

    def run(self, steps):
        for command_id, step in zip(self.driver.start(*map(command_of, steps)), steps, strict=True):
            if "as" in step:
                self.named[step["as"]] = command_id
            else:
                self.check(command_id, step)

    def check(self, command_id, step):
        outcome = self.driver.end_of(command_id)
        assert matches(outcome, step), f"{step} ended in {str(outcome)[:500]}"


@pytest.mark.parametrize(("client", "scenario"), CASES)
def test_scenario(client, scenario, stage, driver_of):
    options = stage.open(scenario.get("server", "plain"))
    with closing(stage.proxy):
        driver_of(client).connect(options | scenario.get("client", {}))
        play = Play(driver_of(client), stage)
        for step in scenario["steps"]:
            play.step(step)


def test_every_client_reads_what_every_other_wrote(address, stage, driver_of):
    drivers = [driver_of(name) for name in COMMANDS]
    for driver in drivers:
        driver.connect({"address": address, "namespace": "shared"})

    for kind, value, stored in TYPED_VALUES:
        for writer in drivers:
            stage.lose_data()
            assert writer.do(do="set", type=kind, key="key", value=value) == {"gives": None}
            assert stage.redis.get("shared:key") == stored, writer.name
            for reader in drivers:
                assert reader.do(do="get", type=kind, key="key") == {"gives": value}, reader.name
