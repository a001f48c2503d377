package io.tallybox.client;

import io.tallybox.v1.RateLimitAction;
import io.tallybox.v1.RateLimitRequest;
import io.tallybox.v1.RateLimitResponse;
import java.time.Duration;
import java.util.List;
import java.util.Optional;

/**
 * Applies the same rules to each subject, such as a user or an address. It is immutable: each
 * {@code with} method returns a new view.
 */
public final class Limiter {
  /** What to decide if Tallybox or its Redis gives no answer. */
  public enum Fallback {
    THROW,
    ALLOW,
    DENY
  }

  private final Transport transport;
  private final RateLimitRequest terms;
  private final Fallback fallback;
  private final Duration timeout;
  private final Duration settleWithin;

  Limiter(Transport transport, RateLimitRequest terms) {
    this(transport, terms, Fallback.THROW, transport.timeout, null);
  }

  private Limiter(
      Transport transport,
      RateLimitRequest terms,
      Fallback fallback,
      Duration timeout,
      Duration settleWithin) {
    this.transport = transport;
    this.terms = terms;
    this.fallback = fallback;
    this.timeout = timeout;
    this.settleWithin = settleWithin;
  }

  /** The decision if there is no answer. The default is to throw. */
  public Limiter withFallback(Fallback fallback) {
    return new Limiter(transport, terms, fallback, timeout, settleWithin);
  }

  /** Bounds a decision, and so the wait for a fallback. The default is the client's. */
  public Limiter withTimeout(Duration timeout) {
    return new Limiter(transport, terms, fallback, timeout, settleWithin);
  }

  /** How long a reservation can be settled. The default is 10 minutes. */
  public Limiter withSettleWithin(Duration settleWithin) {
    return new Limiter(transport, terms, fallback, timeout, settleWithin);
  }

  /** Charges a subject, exactly once, if every rule allows it. */
  public Decision allow(String key, Charge... charge) {
    return decide(request(key, RateLimitAction.RATE_LIMIT_ACTION_UNSPECIFIED, charge)).decision();
  }

  /** Tells whether a charge would be allowed, and changes nothing. */
  public Decision peek(String key, Charge... charge) {
    return decide(request(key, RateLimitAction.RATE_LIMIT_ACTION_PEEK, charge)).decision();
  }

  /** Charges an estimate, for work whose cost is known only afterwards. */
  public Reservation reserve(String key, Charge... estimate) {
    var request = request(key, RateLimitAction.RATE_LIMIT_ACTION_RESERVE, estimate);
    Durations.ifFinite(settleWithin, request::setSettleWithin);
    return decide(request);
  }

  /** An estimate that was charged. One that is never settled stays charged. */
  public final class Reservation {
    private final Decision decision;
    private final RateLimitRequest asked;
    private final String token;

    private Reservation(Decision decision, RateLimitRequest asked, String token) {
      this.decision = decision;
      this.asked = asked;
      this.token = token;
    }

    /** Whether the estimate was allowed. */
    public Decision decision() {
      return decision;
    }

    /**
     * Replaces the estimate by the true cost, once. False if there was nothing to settle: the
     * reservation was denied, was a fallback, or has run out.
     */
    public boolean settle(Charge... actual) {
      var request = request(asked.getKey(), RateLimitAction.RATE_LIMIT_ACTION_SETTLE, actual);
      request.setSubkey(asked.getSubkey()).setReservation(token);
      return !token.isEmpty()
          && transport.call(request.build(), RateLimitResponse.class).getAllowed();
    }
  }

  private RateLimitRequest.Builder request(String key, RateLimitAction action, Charge... charges) {
    var request = terms.toBuilder().setKey(key).setAction(action);
    for (Charge charge : charges) {
      charge.applyTo(request);
    }
    return request;
  }

  private Reservation decide(RateLimitRequest.Builder request) {
    RateLimitRequest asked = request.build();
    try {
      var reply = (RateLimitResponse) Transport.await(transport.start(asked, timeout));
      return new Reservation(decisionOf(reply), asked, reply.getReservation());
    } catch (CallException failure) {
      if (fallback == Fallback.THROW || !failure.isUnanswered()) {
        throw failure;
      }
      boolean allowed = fallback == Fallback.ALLOW;
      Duration retryAfter = Duration.ofSeconds(allowed ? 0 : 1);
      return new Reservation(
          new Decision(allowed, retryAfter, false, List.of(), Optional.of(failure)), asked, "");
    }
  }

  private static Decision decisionOf(RateLimitResponse reply) {
    var rules =
        reply.getRulesList().stream()
            .map(
                rule ->
                    new Decision.Standing(
                        rule.getName(),
                        rule.getAllowed(),
                        rule.getLimit(),
                        rule.getRemaining(),
                        Durations.fromWire(rule.getResetAfter())))
            .toList();
    return new Decision(
        reply.getAllowed(),
        Durations.fromWire(reply.getRetryAfter()),
        reply.getNeverFits(),
        rules,
        Optional.empty());
  }
}
