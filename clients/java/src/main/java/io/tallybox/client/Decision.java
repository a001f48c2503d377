package io.tallybox.client;

import java.time.Duration;
import java.util.List;
import java.util.Optional;

/**
 * The answer to a charge.
 *
 * @param allowed whether every rule allows the cost
 * @param retryAfter on a denial, the time until the same charge could pass
 * @param neverFits whether the cost is more than some rule ever allows
 * @param rules where each rule stands; empty for a fallback
 * @param unreachable the failure that made this a fallback, if it is one
 */
public record Decision(
    boolean allowed,
    Duration retryAfter,
    boolean neverFits,
    List<Standing> rules,
    Optional<CallException> unreachable) {

  /** Where one rule stands. {@code resetAfter} is the time until its allowance is full again. */
  public record Standing(
      String name, boolean allowed, long limit, long remaining, Duration resetAfter) {}
}
