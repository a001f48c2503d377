"""What a scenario is played on: Redis, a server, and the proxy between it and the client."""

import redis

from collector import Collector
from proxy import Proxy
from servers import TOKEN, Overloaded, Restartable, issue_certificate
from support import eventually

NAMESPACE = "scenario"
POLICIES = f"""
[[namespaces.{NAMESPACE}.policies.free]]
name = "requests"
limit = 2
period = "1h"
per_subkey = true
"""
CLIENTS = f"""clients = [{{ name = "tester", token = "{TOKEN}", namespaces = ["{NAMESPACE}"], access = "write" }}]"""


class Stage:
    def __init__(self, home, redis_socket):
        self.redis = redis.Redis(unix_socket_path=redis_socket)
        self.collector = Collector()
        self.ca = str(home / "ca.pem")
        issue_certificate(home)
        (home / "policies.toml").write_text(POLICIES)
        (home / "clients.toml").write_text(CLIENTS)

        def tallybox(*flags, **variables):
            return Restartable(home, ["--redis-url", f"unix://{redis_socket}", *flags], **variables)

        tls = ["--tls-cert", home / "server.pem", "--tls-key", home / "server.key"]
        self.servers = {
            "plain": tallybox("--request-id-retention", "1h"),
            "with policies": tallybox("--config", home / "policies.toml"),
            "secure": tallybox("--config", home / "clients.toml", *tls),
            "few items": tallybox("--max-items", "2", "--max-transaction-operations", "2"),
            "tracing": tallybox(OTEL_BSP_SCHEDULE_DELAY=50, **self.collector.settings),
            "overloaded": Overloaded(),
        }

    def open(self, name):
        """Returns the options of a client."""
        self.lose_data()
        self.collector.spans.clear()
        self.server = self.servers[name]
        self.server.start()
        self.proxy = Proxy(lambda: self.server.address)
        if name == "secure":  # The proxy cannot read TLS.
            return {"address": self.server.address, "namespace": NAMESPACE, "ca": self.ca, "token": TOKEN}
        return {"address": self.proxy.address, "namespace": NAMESPACE}

    def close(self):
        self.collector.shutdown()
        for server in self.servers.values():
            if server.address:
                server.stop()

    # What a `stage` step can do.

    def lose_next_answer(self):
        self.proxy.lose_next_answer = True

    def check_answer_lost(self):
        assert not self.proxy.lose_next_answer

    def hold_answers(self):
        self.proxy.passing.clear()

    def pass_answers(self):
        self.proxy.passing.set()

    def stop_server(self):
        self.server.stop()

    def start_server(self):
        self.server.start()

    def lose_data(self):
        self.redis.flushall()

    def check_stored(self, key, text):
        assert self.redis.get(f"{NAMESPACE}:{key}") == text.encode()

    def check_helper_keys_expire(self, besides, within):
        helpers = set(self.redis.keys()) - {f"{NAMESPACE}:{besides}".encode()}
        ttls = [self.redis.pttl(key) for key in helpers]
        assert ttls and all(0 < ttl <= within for ttl in ttls), (helpers, ttls)

    def check_traced_to_redis(self, parent):
        """The server's span must hang from a span of the client's, not from the caller's own."""
        _, trace_id, span_id, _ = parent.split("-")
        collector = self.collector

        def server_spans():
            below = (span for span in collector.redis_spans() if span.trace_id.hex() == trace_id)
            return [above for span in below if (above := collector.spans.get(span.parent_span_id))]

        assert eventually("the trace to reach Redis", server_spans)[0].parent_span_id.hex() not in ("", span_id)
