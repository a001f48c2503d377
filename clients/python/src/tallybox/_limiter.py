"""Rate limits."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

from grpc import StatusCode

from . import v1
from ._durations import Time, from_wire, to_wire
from ._errors import CallError
from ._transport import Transport, check_options
from .v1.reasons import Reason


def fixed_window(limit: int, period: Time, *, name: str = "") -> v1.Rule:
    """At most `limit` in a window that opens at its first charge."""
    return v1.Rule(limit=limit, period=to_wire(period), name=name, algorithm=v1.ALGORITHM_FIXED_WINDOW)


def sliding_window(limit: int, period: Time, *, name: str = "") -> v1.Rule:
    """At most `limit` in any span of one `period`."""
    return v1.Rule(limit=limit, period=to_wire(period), name=name, algorithm=v1.ALGORITHM_SLIDING_WINDOW)


def token_bucket(limit: int, period: Time, *, name: str = "", burst: int | None = None) -> v1.Rule:
    """A bucket that refills evenly, by `limit` in each `period`."""
    return v1.Rule(limit=limit, period=to_wire(period), name=name, burst=burst, algorithm=v1.ALGORITHM_TOKEN_BUCKET)


class LimiterOptions(TypedDict, total=False):
    policy: str
    """Names rules in the server's settings, in place of rules of the limiter's own."""
    when_unreachable: Literal["raise", "allow", "deny"]
    """The decision if Tallybox or its Redis gives no answer. The default is to raise."""
    timeout: Time
    """Bounds a decision, and so the wait for a fallback. The default is the client's."""
    settle_within: Time
    """How long a reservation can be settled. The default is 10 minutes."""


class Charge(TypedDict, total=False):
    cost: int
    """The default is 1."""
    costs: Mapping[str, int]
    """For the rules of these names, in place of `cost`."""
    subkey: str
    """The part of the subject that a policy's `per_subkey` rules count."""


class RuleStatus(NamedTuple):
    name: str
    allowed: bool
    limit: int
    remaining: int
    reset_after: float
    """The seconds until the allowance is full again."""


@dataclass(slots=True)
class Decision:
    """The answer to a charge. It is true if the charge is allowed."""

    allowed: bool
    retry_after: float = 0
    """On a denial, the seconds until the same charge could pass."""
    never_fits: bool = False
    """The cost is more than some rule ever allows."""
    rules: list[RuleStatus] = field(default_factory=list)
    """Where each rule stands. Empty for a fallback."""
    unreachable: CallError | None = None
    """The failure that made this a fallback, if it is one."""

    def __bool__(self) -> bool:
        return self.allowed


@dataclass(slots=True)
class Reservation(Decision):
    """An estimate that was charged. One that is never settled stays charged."""

    key: str = ""
    subkey: str = ""
    token: str = field(default="", repr=False)


class AsyncLimiter:
    """Applies the same rules to each subject, such as a user or an address."""

    def __init__(self, transport: Transport, rules: tuple[v1.Rule, ...], options: LimiterOptions) -> None:
        check_options(options, LimiterOptions)
        self._fallback = options.get("when_unreachable", "raise")
        if self._fallback not in ("raise", "allow", "deny"):
            raise ValueError('when_unreachable must be "raise", "allow" or "deny"')
        self._transport, self._options = transport, options
        self._terms: dict[str, Any] = {"rules": rules, "policy": options.get("policy")}

    async def allow(self, key: str, **charge: Unpack[Charge]) -> Decision:
        """Charges a subject, exactly once, if every rule allows it."""
        return Decision(*(await self._decide(key=key, **charge))[0])

    async def peek(self, key: str, **charge: Unpack[Charge]) -> Decision:
        """Tells whether a charge would be allowed, and changes nothing."""
        return Decision(*(await self._decide(key=key, action=v1.RATE_LIMIT_ACTION_PEEK, **charge))[0])

    async def reserve(self, key: str, **estimate: Unpack[Charge]) -> Reservation:
        """Charges an estimate, for work whose cost is known only afterwards."""
        within = to_wire(self._options.get("settle_within"))
        fields, token = await self._decide(
            key=key, action=v1.RATE_LIMIT_ACTION_RESERVE, settle_within=within, **estimate
        )
        return Reservation(*fields, key, estimate.get("subkey", ""), token)

    async def settle(
        self, reservation: Reservation, *, cost: int | None = None, costs: Mapping[str, int] | None = None
    ) -> bool:
        """Replaces an estimate by the true cost, once.

        False if there was nothing to settle: the reservation was denied, was a fallback, or has run out.
        """
        if not reservation.token:
            return False
        request = v1.RateLimitRequest(
            key=reservation.key,
            subkey=reservation.subkey,
            reservation=reservation.token,
            action=v1.RATE_LIMIT_ACTION_SETTLE,
            cost=cost,
            costs=costs,
            **self._terms,
        )
        reply: v1.RateLimitResponse = await self._transport.call(request)
        return reply.allowed

    async def _decide(self, **asked: Any) -> tuple[tuple[bool, float, bool, list[RuleStatus], CallError | None], str]:
        """The fields of a Decision, and a reservation's token."""
        try:
            reply = await self._transport.call(
                v1.RateLimitRequest(**self._terms, **asked), self._options.get("timeout")
            )
        except CallError as error:
            unanswered = error.reason in (Reason.DEADLINE_EXCEEDED, Reason.OUTCOME_UNKNOWN)
            if self._fallback == "raise" or not (unanswered or error.code == StatusCode.UNAVAILABLE):
                raise
            allowed = self._fallback == "allow"
            return (allowed, 0 if allowed else 1, False, [], error), ""
        rules = [
            RuleStatus(rule.name, rule.allowed, rule.limit, rule.remaining, from_wire(rule.reset_after))
            for rule in reply.rules
        ]
        return (reply.allowed, from_wire(reply.retry_after), reply.never_fits, rules, None), reply.reservation
