package io.tallybox.client;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.ByteString;
import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.tallybox.v1.ErrorReason;
import io.tallybox.v1.FillRequest;
import io.tallybox.v1.LoadFailure;
import io.tallybox.v1.ReleaseLeaseRequest;
import io.tallybox.v1.RenewLeaseRequest;
import java.nio.ByteBuffer;
import java.nio.CharBuffer;
import java.nio.charset.CodingErrorAction;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.function.BiFunction;

/** The duty to load some keys. Each lease ends in a fill or a release. */
final class Leases implements AutoCloseable {
  /** The server's limit on the message of a shared failure, in bytes. */
  private static final int MAX_FAILURE_SIZE = 1024;

  final Map<String, String> tokens = new LinkedHashMap<>();
  private final Transport transport;
  private final CacheSettings settings;

  Leases(Transport transport, CacheSettings settings) {
    this.transport = transport;
    this.settings = settings;
  }

  /** Renews until cancelled. A lease that was voided stays void, and its fill stores nothing. */
  Future<?> keepAlive() {
    var terms = RenewLeaseRequest.newBuilder().setLeaseTtl(Durations.toWire(settings.leaseTtl));
    List<Message> renewals = forEach((key, lease) -> terms.setKey(key).setLease(lease).build());
    Duration pause = settings.leaseTtl.dividedBy(3);
    Runnable renew = () -> transport.tidy("could not renew a lease", renewals, pause);
    return transport.timers.scheduleWithFixedDelay(
        renew, pause.toNanos(), pause.toNanos(), TimeUnit.NANOSECONDS);
  }

  /**
   * Fails only on the caller's own mistake, such as a negative TTL. Anything else just leaves an
   * entry uncached, which is no reason to throw away what was loaded.
   */
  void fill(Map<String, ByteString> values) {
    var terms = FillRequest.newBuilder().setNoExpiry(Tallybox.NO_EXPIRY.equals(settings.ttl));
    Durations.ifFinite(settings.ttl, terms::setTtl);
    Durations.ifFinite(settings.jitter, terms::setJitter);
    Map<String, CompletableFuture<Message>> calls = new LinkedHashMap<>();
    values.forEach(
        (key, value) -> {
          var request = terms.setKey(key).setLease(tokens.get(key)).setValue(value).build();
          calls.put(
              key,
              transport.start(
                  request, Transport.after(transport.timeout), CallOptions.DEFAULT, null));
        });
    CallException failure = null;
    for (var call : calls.entrySet()) {
      try {
        call.getValue().join();
        tokens.remove(call.getKey());
      } catch (CompletionException failed) {
        failure = CallException.from(failed);
      }
    }
    if (failure != null && failure.reason() == ErrorReason.ERROR_REASON_INVALID_FIELD) {
      throw failure.rethrown();
    } else if (failure != null) {
      Transport.LOGGER.log(System.Logger.Level.WARNING, "could not store a loaded value", failure);
    }
  }

  /** Gives up the leases, and tells the waiters why. */
  void fail(Exception cause) {
    if (settings.failureTtl.compareTo(Duration.ZERO) > 0) {
      ByteBuffer message = ByteBuffer.allocate(MAX_FAILURE_SIZE);
      UTF_8
          .newEncoder()
          .onMalformedInput(CodingErrorAction.REPLACE)
          .encode(CharBuffer.wrap(cause.toString()), message, true);
      var failure =
          LoadFailure.newBuilder()
              .setMessageBytes(ByteString.copyFrom(message.flip()))
              .setRetryAfter(Durations.toWire(settings.failureTtl));
      release(ReleaseLeaseRequest.newBuilder().setFailure(failure));
    }
  }

  /** Gives up the leases that are left. */
  @Override
  public void close() {
    release(ReleaseLeaseRequest.newBuilder());
  }

  private void release(ReleaseLeaseRequest.Builder terms) {
    List<Message> releases = forEach((key, lease) -> terms.setKey(key).setLease(lease).build());
    tokens.clear();
    transport
        .tidy("could not release a lease, which is left to run out", releases, transport.timeout)
        .join();
  }

  private List<Message> forEach(BiFunction<String, String, Message> request) {
    return tokens.entrySet().stream()
        .map(entry -> request.apply(entry.getKey(), entry.getValue()))
        .toList();
  }
}
