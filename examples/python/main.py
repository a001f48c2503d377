"""Caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace."""

import math
import os

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import tallybox
from tallybox import v1


def load_profile() -> str:
    print("loading the profile")
    return "Ada Lovelace"


def run(client: tallybox.Client) -> None:
    profiles = client.cache(str, ttl=300)
    for _ in range(2):
        print("profile:", profiles.get_or_load("profile:ada", load_profile))

    logins = client.limiter(tallybox.fixed_window(3, 600))
    for _ in range(4):
        if decision := logins.allow("login:ada"):
            print(f"login allowed, {decision.rules[0].remaining} left")
        else:
            print(f"login denied, retry in {math.ceil(decision.retry_after)}s")

    for player, points in [("ada", 120), ("grace", 95)]:
        client.rpc.ZIncrBy(v1.ZIncrByRequest(key="leaderboard", member=player, by=points))
    top_ten = client.rpc.ZRange(v1.ZRangeRequest(key="leaderboard", stop=9, reverse=True))
    for place, entry in enumerate(top_ten.members, 1):
        print(f"{place}. {entry.member} {entry.score:.0f}")

    try:
        client.incr("profile:ada")
    except tallybox.CallError as error:
        print("a profile is no counter:", error.reason)


def main() -> None:
    provider = TracerProvider()  # It flushes its spans as the program exits.
    if os.environ.get("OTEL_TRACES_EXPORTER") != "none":
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    with (
        tallybox.Client(os.environ["TALLYBOX_ADDRESS"], namespace="example-python") as client,
        trace.get_tracer("example").start_as_current_span("example"),
    ):
        run(client)


if __name__ == "__main__":
    main()
