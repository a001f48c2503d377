package io.tallybox.client;

import io.tallybox.v1.RateLimitRequest;
import java.util.Map;

/** Says more of what a {@link Limiter} is asked than its subject. */
@FunctionalInterface
public interface Charge {
  /** Charges this much, instead of one. */
  static Charge cost(long cost) {
    return request -> request.setCost(cost);
  }

  /** Charges the rules of these names a cost of their own. */
  static Charge costs(Map<String, Long> costs) {
    return request -> request.putAllCosts(costs);
  }

  /** Names the part of the subject that a policy's {@code per_subkey} rules count. */
  static Charge subkey(String subkey) {
    return request -> request.setSubkey(subkey);
  }

  /** Sets the request's fields. */
  void applyTo(RateLimitRequest.Builder request);
}
