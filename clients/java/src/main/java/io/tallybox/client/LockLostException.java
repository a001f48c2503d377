package io.tallybox.client;

/** The lock could not be renewed in time, so another may hold it. */
public final class LockLostException extends RuntimeException {
  private static final long serialVersionUID = 1;

  LockLostException(String key, Throwable cause) {
    super(key, cause);
  }
}
