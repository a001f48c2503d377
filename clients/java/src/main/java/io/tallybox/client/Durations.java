package io.tallybox.client;

import java.time.Duration;
import java.util.function.Consumer;

/** Times, as callers give them and as the wire carries them. */
final class Durations {
  private Durations() {}

  static com.google.protobuf.Duration toWire(Duration time) {
    return com.google.protobuf.Duration.newBuilder()
        .setSeconds(time.getSeconds())
        .setNanos(time.getNano())
        .build();
  }

  static Duration fromWire(com.google.protobuf.Duration time) {
    return Duration.ofSeconds(time.getSeconds(), time.getNanos());
  }

  /** Sets a request's field, unless the time is null or {@link Tallybox#NO_EXPIRY}. */
  static void ifFinite(Duration time, Consumer<com.google.protobuf.Duration> field) {
    if (time != null && !time.equals(Tallybox.NO_EXPIRY)) {
      field.accept(toWire(time));
    }
  }
}
