package io.tallybox.client;

import io.grpc.Channel;
import io.tallybox.v1.CacheServiceGrpc;
import io.tallybox.v1.DelRequest;
import io.tallybox.v1.DelResponse;
import io.tallybox.v1.ExpireRequest;
import io.tallybox.v1.ExpireResponse;
import io.tallybox.v1.GetRequest;
import io.tallybox.v1.GetResponse;
import io.tallybox.v1.IncrRequest;
import io.tallybox.v1.IncrResponse;
import io.tallybox.v1.InvalidateTagsRequest;
import io.tallybox.v1.InvalidateTagsResponse;
import io.tallybox.v1.RateLimitRequest;
import io.tallybox.v1.Rule;
import io.tallybox.v1.TTLRequest;
import io.tallybox.v1.TTLResponse;
import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.List;
import java.util.Optional;

/**
 * The client of Tallybox, a cache-and-counter service in front of Redis or Valkey.
 *
 * <p>Make one, and share it between threads. Concurrent calls travel together, and may apply in any
 * order. A call that fails throws {@link CallException}. An interrupt cancels a call, and the
 * deadline of the current gRPC context bounds it.
 */
public final class Tallybox implements AutoCloseable {
  /** The TTL of a key that is kept for ever. */
  public static final Duration NO_EXPIRY = ChronoUnit.FOREVER.getDuration();

  private final Transport transport;
  private final Cache<String> text;

  Tallybox(Transport transport) {
    this.transport = transport;
    this.text = cache(String.class);
  }

  /** Starts on the settings for {@code host:port}. Calls are spread over a host's addresses. */
  public static ClientBuilder builder(String address) {
    return new ClientBuilder(address);
  }

  /** Reads a value as text. {@code cache(byte[].class)} reads any value. */
  public Optional<String> get(String key) {
    var reply =
        transport.call(
            GetRequest.newBuilder().setKey(key).setAsText(true).build(), GetResponse.class);
    return reply.getFound() ? Optional.of(reply.getText()) : Optional.empty();
  }

  /** Stores text, with the namespace's default TTL. */
  public void set(String key, String value) {
    text.set(key, value);
  }

  /** Stores text. The TTL may be {@link #NO_EXPIRY}. */
  public void set(String key, String value, Duration ttl) {
    text.withTtl(ttl).set(key, value);
  }

  /** Removes keys of any type, and returns how many there were. */
  public long delete(String... keys) {
    return transport
        .call(DelRequest.newBuilder().addAllKeys(List.of(keys)).build(), DelResponse.class)
        .getDeleted();
  }

  /** Gives a key a new TTL, which may be {@link #NO_EXPIRY}, and tells whether the key exists. */
  public boolean expire(String key, Duration ttl) {
    var request = ExpireRequest.newBuilder().setKey(key).setNoExpiry(NO_EXPIRY.equals(ttl));
    Durations.ifFinite(ttl, request::setTtl);
    return transport.call(request.build(), ExpireResponse.class).getApplied();
  }

  /** How long a key has left, which may be {@link #NO_EXPIRY}. Empty if the key is missing. */
  public Optional<Duration> ttl(String key) {
    var reply = transport.call(TTLRequest.newBuilder().setKey(key).build(), TTLResponse.class);
    return switch (reply.getState()) {
      case TTL_STATE_EXPIRES -> Optional.of(Durations.fromWire(reply.getTtl()));
      case TTL_STATE_NO_EXPIRY -> Optional.of(NO_EXPIRY);
      default -> Optional.empty();
    };
  }

  /** Adds one to a counter, exactly once, and returns the new count. */
  public long incr(String key) {
    return incr(key, 1, NO_EXPIRY);
  }

  /** Adds any amount to a counter. The TTL goes to a counter that has none. */
  public long incr(String key, long amount, Duration ttl) {
    var request = IncrRequest.newBuilder().setKey(key).setBy(amount);
    Durations.ifFinite(ttl, request::setTtl);
    return transport.call(request.build(), IncrResponse.class).getValue();
  }

  /** Removes the entries that were loaded under any of the tags, and returns how many. */
  public long invalidateTags(String... tags) {
    var request = InvalidateTagsRequest.newBuilder().addAllTags(List.of(tags)).build();
    return transport.call(request, InvalidateTagsResponse.class).getDeleted();
  }

  /** A view of the keys as values of one type, stored as {@link Codec#of} describes. */
  public <T> Cache<T> cache(Class<T> type) {
    return cache(Codec.of(type));
  }

  /** A view of the keys as values of one type. */
  public <T> Cache<T> cache(Codec<T> codec) {
    return new Cache<>(new Entries<>(transport, codec), new CacheSettings());
  }

  /** Limits subjects by {@link Rules}, which must all allow a charge. */
  public Limiter limiter(Rule... rules) {
    return new Limiter(
        transport, RateLimitRequest.newBuilder().addAllRules(List.of(rules)).build());
  }

  /** Limits subjects by a policy in the server's settings. */
  public Limiter limiter(String policy) {
    return new Limiter(transport, RateLimitRequest.newBuilder().setPolicy(policy).build());
  }

  /** Names a lock. {@link Lock#run} takes it. */
  public Lock lock(String key) {
    return new Lock(transport, key, Duration.ofSeconds(10), Duration.ZERO, 1);
  }

  /** Every RPC as its generated method, with this client's batching and retries. */
  public CacheServiceGrpc.CacheServiceBlockingStub rpc() {
    return CacheServiceGrpc.newBlockingStub(channel());
  }

  /** The same for any other generated stub, such as the future stub or AdminService's. */
  public Channel channel() {
    return new StubChannel(transport);
  }

  /** Ends the connection, and with it the calls in flight. */
  @Override
  public void close() {
    transport.connection.channel.shutdownNow();
  }
}
