package io.tallybox.client;

import java.time.Duration;

/** The failure of another caller's loader. */
public final class LoadException extends RuntimeException {
  private static final long serialVersionUID = 1;

  private final Duration retryAfter;

  LoadException(String key, String message, Duration retryAfter) {
    super("another caller failed to load \"" + key + "\": " + message);
    this.retryAfter = retryAfter;
  }

  /** The time until a caller may load the key again. */
  public Duration retryAfter() {
    return retryAfter;
  }
}
