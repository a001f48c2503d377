"""Checks Tallybox's own declaration of Envoy's messages against the published one. `.ci/envoy` runs it."""

import tempfile
from pathlib import Path

import grpc
from envoy.service.ratelimit.v3.rls_pb2 import RateLimitRequest, RateLimitResponse
from envoy.service.ratelimit.v3.rls_pb2_grpc import RateLimitServiceStub

from support import PATIENCE, Server

UNITS = ["SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "YEAR"]
LIMITS = "domain: edge\ndescriptors:\n" + "".join(
    f"- {{key: per, value: {unit}, rate_limit: {{name: usual, unit: {unit}, requests_per_unit: 10}}}}\n"
    for unit in UNITS
)


def per(unit, **fields):
    return {"entries": [{"key": "per", "value": unit}], **fields}


def every_field_keeps_its_meaning(ask):
    own = per("YEAR", hits_addend={"value": 20}, limit={"requests_per_unit": 21, "unit": "YEAR"})

    answer = ask(per("YEAR"), own, hits_addend=3)

    reset = answer.statuses[1].duration_until_reset.seconds
    assert 0 < reset <= 365 * 86400, answer
    assert answer == RateLimitResponse(
        overall_code="OVER_LIMIT",
        statuses=[
            {
                "code": "OK",
                "current_limit": {"name": "usual", "requests_per_unit": 10, "unit": "YEAR"},
                "limit_remaining": 7,
                "duration_until_reset": answer.statuses[0].duration_until_reset,
            },
            {
                "code": "OVER_LIMIT",
                "current_limit": {"requests_per_unit": 21, "unit": "YEAR"},
                "duration_until_reset": {"seconds": reset},
            },
        ],
        response_headers_to_add=[
            {"key": "RateLimit-Limit", "value": "21"},
            {"key": "RateLimit-Remaining", "value": "0"},
            {"key": "RateLimit-Reset", "value": str(reset)},
        ],
    ), answer


def every_unit_keeps_its_name(ask):
    # Envoy has no weekly override.
    overridable = [unit for unit in UNITS if unit != "WEEK"]

    answer = ask(*map(per, UNITS), *(per("other", limit={"unit": unit}) for unit in overridable))

    units = [RateLimitResponse.RateLimit.Unit.Name(status.current_limit.unit) for status in answer.statuses]
    assert units == UNITS + overridable, answer


def main(folder):
    (folder / "edge.yaml").write_text(LIMITS)
    server = Server(folder / "server", ["--envoy-limits", folder / "edge.yaml", "--envoy-headers"])
    try:
        server.wait_until_ready()
        stub = RateLimitServiceStub(grpc.insecure_channel(server.address))

        def ask(*descriptors, **fields):
            request = RateLimitRequest(domain="edge", descriptors=descriptors, **fields)
            return stub.ShouldRateLimit(request, timeout=PATIENCE)

        for check in every_field_keeps_its_meaning, every_unit_keeps_its_name:
            check(ask)
            print(f"{check.__name__}: ok")
    finally:
        server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
