"""Caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace."""

import os
import uuid
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import grpc
from google.rpc.error_details_pb2 import ErrorInfo
from grpc_status import rpc_status
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.instrumentation.grpc import GrpcInstrumentorClient
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tallybox.v1 import counters_pb2, rate_limits_pb2, read_through_pb2, sorted_sets_pb2
from tallybox.v1.service_pb2_grpc import CacheServiceStub

# Every call names its namespace. A token would go here too: ("authorization", "Bearer ...").
METADATA = (("tallybox-namespace", "example-python"),)


def get_or_load(cache: CacheServiceStub, key: str, load: Callable[[], bytes]) -> bytes:
    """Of all the callers that miss at once, one gets the lease and loads. The rest wait for it."""
    entry = cache.GetOrLease(read_through_pb2.GetOrLeaseRequest(key=key), metadata=METADATA)
    if entry.found:
        return entry.value
    if not entry.lease:  # The wait ran out.
        return load()
    try:
        value = load()
    except Exception:
        release = read_through_pb2.ReleaseLeaseRequest(key=key, lease=entry.lease)
        cache.ReleaseLease(release, metadata=METADATA)
        raise
    fill = read_through_pb2.FillRequest(key=key, lease=entry.lease, value=value)
    fill.ttl.FromTimedelta(timedelta(minutes=5))
    cache.Fill(fill, metadata=METADATA)
    return value


def load_profile() -> bytes:
    print("loading the profile")
    return b"Ada Lovelace"


def log_in(cache: CacheServiceStub, user: str) -> None:
    rule = rate_limits_pb2.Rule(limit=3)
    rule.period.FromTimedelta(timedelta(minutes=10))
    # With a request id, a retry cannot charge twice.
    request = rate_limits_pb2.RateLimitRequest(
        key=f"login:{user}", rules=[rule], request_id=str(uuid.uuid4())
    )
    decision = cache.RateLimit(request, metadata=METADATA)
    if decision.allowed:
        print(f"login allowed, {decision.rules[0].remaining} left")
    else:
        print(f"login denied, retry in {decision.retry_after_seconds}s")


def update_leaderboard(cache: CacheServiceStub) -> None:
    for player, points in [("ada", 70), ("grace", 95), ("ada", 50)]:
        score = sorted_sets_pb2.ZIncrByRequest(
            key="leaderboard", member=player, by=points, request_id=str(uuid.uuid4())
        )
        cache.ZIncrBy(score, metadata=METADATA)
    top_ten = sorted_sets_pb2.ZRangeRequest(key="leaderboard", stop=9, reverse=True)
    for place, entry in enumerate(cache.ZRange(top_ten, metadata=METADATA).members, start=1):
        print(f"{place}. {entry.member} {entry.score:.0f}")


def reason_of(error: grpc.RpcError) -> str | None:
    """Messages may change between versions. Reasons do not."""
    status = rpc_status.from_call(error) if isinstance(error, grpc.Call) else None
    info = ErrorInfo()
    if status and any(detail.Unpack(info) for detail in status.details):
        return str(info.reason)
    return None


def run(cache: CacheServiceStub) -> None:
    for _ in range(2):
        print("profile:", get_or_load(cache, "profile:ada", load_profile).decode())
    for _ in range(4):
        log_in(cache, "ada")
    update_leaderboard(cache)
    try:
        cache.GetInt(counters_pb2.GetIntRequest(key="profile:ada"), metadata=METADATA)
    except grpc.RpcError as error:
        print("a profile is no counter:", reason_of(error))


def start_tracing() -> None:
    provider = TracerProvider()  # It flushes its spans as the program exits.
    if os.environ.get("OTEL_TRACES_EXPORTER") != "none":
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    GrpcInstrumentorClient().instrument()


def main() -> None:
    start_tracing()
    options = [("grpc.service_config", Path(os.environ["SERVICE_CONFIG"]).read_text())]
    with (
        grpc.insecure_channel(os.environ["TALLYBOX_ADDRESS"], options) as channel,
        trace.get_tracer("example").start_as_current_span("example"),
    ):
        run(CacheServiceStub(channel))


if __name__ == "__main__":
    main()
