"""Each program in examples/ does its job, and its trace reaches Redis."""

import re

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from support import ROOT, eventually, run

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
RPCS = {"GetOrLease", "Fill", "RateLimit", "ZIncrBy", "ZRange"}


def run_example(name, address, **variables):
    command = ["make", "--no-print-directory", "-C", "examples", name]
    output = run(*command, timeout=900, TALLYBOX_ADDRESS=address, **variables).stdout.decode()
    return re.sub(r"retry in [1-9]\d*s", "retry in a while", output)


def rpcs_traced_to_redis(collector):
    """The RPCs with a whole chain: the example's span, a client's, the server's, and Redis's."""
    rpcs, spans = set(), collector.spans
    for redis in collector.redis_spans():
        if (server := spans.get(redis.parent_span_id)) and (client := spans.get(server.parent_span_id)):
            root = spans[client.parent_span_id]
            assert (server.kind, client.kind) == (Span.SPAN_KIND_SERVER, Span.SPAN_KIND_CLIENT)
            assert (root.name, root.trace_id) == ("example", redis.trace_id)
            rpcs.add(server.name.removeprefix("tallybox.v1.CacheService/"))
    return rpcs


@pytest.mark.parametrize("name", ["go", "python", "typescript", "java", "stubs"])
def test_an_example_does_its_job_in_one_trace_down_to_redis_and_again_with_no_collector(name, stage):
    stage.open("tracing")
    stage.proxy.close()

    assert run_example(name, stage.server.address, **stage.collector.settings) == FIRST_RUN
    eventually("every RPC's trace", lambda: rpcs_traced_to_redis(stage.collector) >= RPCS)

    plain_config = ROOT / "deploy" / "grpc-service-config.json"
    assert run_example(name, stage.server.address, SERVICE_CONFIG=plain_config) == SECOND_RUN
