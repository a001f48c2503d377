package io.tallybox.client;

import io.tallybox.v1.Algorithm;
import io.tallybox.v1.Rule;
import java.time.Duration;

/** The rules of a {@link Limiter}. A rule's {@code toBuilder} sets its name, burst or calendar. */
public final class Rules {
  private Rules() {}

  /** At most {@code limit} in a window that opens at its first charge. */
  public static Rule fixedWindow(long limit, Duration period) {
    return rule(Algorithm.ALGORITHM_FIXED_WINDOW, limit, period);
  }

  /** At most {@code limit} in any span of one period. */
  public static Rule slidingWindow(long limit, Duration period) {
    return rule(Algorithm.ALGORITHM_SLIDING_WINDOW, limit, period);
  }

  /** A bucket that refills evenly, by {@code limit} in each period. */
  public static Rule tokenBucket(long limit, Duration period) {
    return rule(Algorithm.ALGORITHM_TOKEN_BUCKET, limit, period);
  }

  private static Rule rule(Algorithm algorithm, long limit, Duration period) {
    return Rule.newBuilder()
        .setAlgorithm(algorithm)
        .setLimit(limit)
        .setPeriod(Durations.toWire(period))
        .build();
  }
}
