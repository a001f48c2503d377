package io.tallybox.client;

import java.time.Duration;
import java.util.List;
import java.util.function.Consumer;

/** What a {@link Cache}'s {@code with} methods set. Null leaves a time to the server. */
final class CacheSettings implements Cloneable {
  Duration ttl;
  Duration jitter;
  Duration refreshBefore;
  Duration leaseTtl = Duration.ofSeconds(10);
  Duration wait = Duration.ofSeconds(30);
  Duration failureTtl = Duration.ofSeconds(1);
  List<String> tags = List.of();

  CacheSettings changed(Consumer<CacheSettings> change) {
    try {
      var copy = (CacheSettings) clone();
      change.accept(copy);
      return copy;
    } catch (CloneNotSupportedException impossible) {
      throw new AssertionError(impossible);
    }
  }
}
