package io.tallybox.client;

/** Others held the lock for the whole wait. */
public final class LockBusyException extends RuntimeException {
  private static final long serialVersionUID = 1;

  LockBusyException(String key) {
    super(key);
  }
}
