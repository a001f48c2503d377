"""The files in deploy/ pass the tools that will read them."""

import json

import kubernetes_validate
import yaml

from support import BINARY, ROOT, run

DEPLOY = ROOT / "deploy"
MANIFEST = {item["kind"]: item for item in yaml.safe_load_all((DEPLOY / "kubernetes.yml").read_text())}
NOT_SERVING = 4  # The exit status of grpc-health-probe.


def probe(server, name, status=0):
    """Asks what the manifest's probe asks."""
    [container] = MANIFEST["Deployment"]["spec"]["template"]["spec"]["containers"]
    service = container[name]["grpc"].get("service", "")
    run("grpc-health-probe", "-addr", server.listener("health"), "-service", service,
        "-connect-timeout", "30s", "-rpc-timeout", "30s", status=status)  # fmt: skip


def test_the_manifest_fits_the_kubernetes_schema():
    kinds = [kubernetes_validate.validate(item, "1.30", strict=True) for item in MANIFEST.values()]

    assert len(kinds) == 4


def test_the_server_accepts_the_settings_in_the_manifest(tmp_path):
    (tmp_path / "app-token").write_text("a-token-for-the-application")
    config = tmp_path / "tallybox.toml"
    config.write_text(MANIFEST["ConfigMap"]["data"][config.name].replace("/run/secrets/tallybox", str(tmp_path)))

    run(BINARY, "check", TALLYBOX_CONFIG=config, TALLYBOX_REDIS_URL=f"unix://{tmp_path}/redis.sock")


def test_both_probes_pass_while_redis_answers(start):
    server = start("--health-listen", "127.0.0.1:0")

    probe(server, "readinessProbe")
    probe(server, "livenessProbe")


def test_without_redis_only_the_readiness_probe_fails(start, tmp_path):
    server = start("--health-listen", "127.0.0.1:0", "--redis-url", f"unix://{tmp_path}/absent.sock")

    probe(server, "readinessProbe", status=NOT_SERVING)
    probe(server, "livenessProbe")


def test_prometheus_accepts_the_alerts_and_the_queries_of_the_dashboard(tmp_path):
    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text().replace("$__rate_interval", "1m"))
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    rules = [{"record": f"query{i}", "expr": query} for i, query in enumerate(queries)]
    as_rules = tmp_path / "dashboard.yml"
    as_rules.write_text(yaml.dump({"groups": [{"name": "dashboard", "rules": rules}]}))

    run("promtool", "check", "rules", DEPLOY / "prometheus-alerts.yml", as_rules)


def test_the_alerts_fire_when_they_should_and_only_then():
    run("promtool", "test", "rules", ROOT / "tests/e2e/alerts_test.yml")
