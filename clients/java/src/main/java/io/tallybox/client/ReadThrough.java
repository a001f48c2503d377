package io.tallybox.client;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import io.opentelemetry.context.Context;
import io.tallybox.v1.GetOrLeaseRequest;
import io.tallybox.v1.GetOrLeaseResponse;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;

/** One call of {@link Cache#getOrLoadMany}. */
final class ReadThrough<T, E extends Exception> {
  private final Entries<T> entries;
  private final Transport transport;
  private final CacheSettings settings;
  private final Task<List<String>, Map<String, T>, E> load;
  private final Map<String, T> values = new LinkedHashMap<>();

  ReadThrough(
      Entries<T> entries, CacheSettings settings, Task<List<String>, Map<String, T>, E> load) {
    this.entries = entries;
    this.transport = entries.transport();
    this.settings = settings;
    this.load = load;
  }

  Map<String, T> read(Collection<String> keys) throws E {
    // A plain read serves a hit at a fraction of the cost, but knows nothing of tags or of age.
    if (settings.tags.isEmpty() && settings.refreshBefore == null) {
      values.putAll(entries.read(keys));
    }
    List<String> pending =
        keys.stream().distinct().filter(key -> !values.containsKey(key)).toList();

    // A round loads all that it has leased before it returns. So nobody waits while holding a
    // lease, and two callers cannot wait for each other.
    Duration patience = settings.wait;
    while (!(pending = round(pending, Duration.ZERO)).isEmpty()) {
      if (patience.compareTo(Duration.ZERO) <= 0) {
        throw CallException.timedOut("another caller is still loading the entry");
      }
      long started = System.nanoTime();
      if (round(pending.subList(0, 1), patience).isEmpty()) {
        pending.remove(0);
      }
      patience = patience.minusNanos(System.nanoTime() - started);
    }
    return values;
  }

  /**
   * Asks for each key once, loads those it gets a lease for, and returns those that others load.
   */
  private List<String> round(List<String> keys, Duration wait) throws E {
    var terms =
        GetOrLeaseRequest.newBuilder().addAllTags(settings.tags).setWait(Durations.toWire(wait));
    Durations.ifFinite(settings.leaseTtl, terms::setLeaseTtl);
    Durations.ifFinite(settings.refreshBefore, terms::setRefreshBefore);
    Map<String, CompletableFuture<Message>> calls = new LinkedHashMap<>();
    keys.forEach(
        key ->
            calls.put(
                key, transport.start(terms.setKey(key).build(), transport.timeout.plus(wait))));

    var missing = new Leases(transport, settings);
    var stale = new Leases(transport, settings);
    List<String> pending = new ArrayList<>();
    RuntimeException failure = null;
    try (missing) {
      for (var call : calls.entrySet()) {
        try {
          // Only a wait is interrupted. A lookup is seen through, so its lease can be given back.
          if (wait.isZero()) {
            call.getValue().handle((response, thrown) -> null).join();
          }
          if (!sort(
              call.getKey(),
              (GetOrLeaseResponse) Transport.await(call.getValue()),
              missing,
              stale)) {
            pending.add(call.getKey());
          }
        } catch (CallException | LoadException failed) {
          failure = failure == null ? failed : failure;
        }
      }
      if (!stale.tokens.isEmpty()) {
        transport.workers.execute(Context.current().wrap(() -> refresh(stale)));
      }
      if (failure != null) {
        throw failure;
      }
      if (!missing.tokens.isEmpty()) {
        values.putAll(loadAndFill(missing));
      }
      return pending;
    }
  }

  /** Keeps an answer's value and lease. False if it has neither. */
  private boolean sort(String key, GetOrLeaseResponse answer, Leases missing, Leases stale) {
    if (answer.getFound() && !entries.decode(key, answer.getValue(), values)) {
      return false; // Its removal has voided any lease.
    }
    if (!answer.getLease().isEmpty()) {
      (answer.getFound() ? stale : missing).tokens.put(key, answer.getLease());
      return true;
    }
    if (answer.hasFailure() && !answer.getFound()) {
      var failure = answer.getFailure();
      throw new LoadException(
          key, failure.getMessage(), Durations.fromWire(failure.getRetryAfter()));
    }
    return answer.getFound();
  }

  private void refresh(Leases leases) {
    try (leases) {
      loadAndFill(leases);
    } catch (Exception failure) {
      Transport.LOGGER.log(
          System.Logger.Level.WARNING, "a refresh failed, so the stale value stands", failure);
    }
  }

  private Map<String, T> loadAndFill(Leases leases) throws E {
    Map<String, T> returned;
    Future<?> renewal = leases.keepAlive();
    try {
      returned = load.run(List.copyOf(leases.tokens.keySet()));
    } catch (Exception failure) {
      boolean cancelled =
          failure instanceof InterruptedException || failure instanceof CancellationException;
      if (!cancelled && !Thread.currentThread().isInterrupted()) {
        leases.fail(failure);
      }
      throw failure;
    } finally {
      renewal.cancel(false);
    }
    Map<String, T> loaded = new LinkedHashMap<>();
    Map<String, ByteString> encoded = new LinkedHashMap<>();
    for (String key : leases.tokens.keySet()) {
      T value = returned.get(key);
      if (value != null) {
        loaded.put(key, value);
        encoded.put(key, entries.encode(value));
      }
    }
    leases.fill(encoded);
    return loaded;
  }
}
