"""Each program in examples/ does its job, and its trace reaches Redis."""

import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from support import ROOT, run

FIRST_RUN = """\
loading the profile
profile: Ada Lovelace
profile: Ada Lovelace
login allowed, 2 left
login allowed, 1 left
login allowed, 0 left
login denied, retry in a while
1. ada 120
2. grace 95
a profile is no counter: NOT_AN_INTEGER
"""
SECOND_RUN = (
    "profile: Ada Lovelace\n" * 2
    + "login denied, retry in a while\n" * 4
    + "1. ada 240\n2. grace 190\na profile is no counter: NOT_AN_INTEGER\n"
)
RPCS = {"GetOrLease", "Fill", "RateLimit", "ZIncrBy", "ZRange", "GetInt"}
LANGUAGES = ["go", "python", "typescript", "java"]


class Receiver(BaseHTTPRequestHandler):
    """Receives spans by OTLP over HTTP."""

    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.body())
        for resource in request.resource_spans:
            for scope in resource.scope_spans:
                self.server.spans.update((span.span_id, span) for span in scope.spans)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def body(self):
        if length := self.headers["Content-Length"]:
            return self.rfile.read(int(length))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as collector:
        collector.spans = {}
        collector.settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        yield collector
        collector.shutdown()


def run_example(language, server, **variables):
    command = ["make", "--no-print-directory", "-C", "examples", language]
    output = run(*command, timeout=900, TALLYBOX_ADDRESS=server.address, **variables).stdout.decode()
    return re.sub(r"retry in [1-9]\d*s", "retry in a while", output)


def rpcs_traced_to_redis(spans):
    """The RPCs with a whole chain: the example's span, a client's, the server's, and Redis's."""
    rpcs = set()
    for redis in spans.values():
        if any(a.key == "db.system.name" and a.value.string_value == "redis" for a in redis.attributes):
            server = spans[redis.parent_span_id]
            client = spans[server.parent_span_id]
            root = spans[client.parent_span_id]
            assert (server.kind, client.kind) == (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CLIENT)
            assert (root.name, root.trace_id) == ("example", redis.trace_id)
            rpcs.add(server.name.removeprefix("tallybox.v1.CacheService/"))
    return rpcs


@pytest.mark.parametrize("language", LANGUAGES)
def test_an_example_does_its_job_in_one_trace_down_to_redis(language, start, collector):
    server = start(**collector.settings)

    assert run_example(language, server, **collector.settings) == FIRST_RUN

    server.stop()  # Flushes its spans.
    assert rpcs_traced_to_redis(collector.spans) == RPCS


@pytest.mark.parametrize("language", LANGUAGES)
def test_an_example_runs_again_with_either_service_config_and_no_collector(language, server):
    assert run_example(language, server) == FIRST_RUN

    plain_config = ROOT / "deploy" / "grpc-service-config.json"
    assert run_example(language, server, SERVICE_CONFIG=plain_config) == SECOND_RUN
