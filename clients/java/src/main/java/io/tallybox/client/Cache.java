package io.tallybox.client;

import io.tallybox.v1.SetRequest;
import java.time.Duration;
import java.util.Collection;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.function.Consumer;

/**
 * Values of one type. It is immutable: each {@code with} method returns a new view.
 *
 * <p>An entry that does not decode, such as one from an older version of a program, is logged,
 * removed unless it has changed meanwhile, and read as a miss.
 */
public final class Cache<T> {
  private final Entries<T> entries;
  private final CacheSettings settings;

  Cache(Entries<T> entries, CacheSettings settings) {
    this.entries = entries;
    this.settings = settings;
  }

  /** How long an entry lives. The default is the namespace's. */
  public Cache<T> withTtl(Duration ttl) {
    return with(copy -> copy.ttl = ttl);
  }

  /** Shortens a loaded entry's TTL by a random time up to this. */
  public Cache<T> withJitter(Duration jitter) {
    return with(copy -> copy.jitter = jitter);
  }

  /** Has one caller reload, in the background, an entry with less TTL left than this. */
  public Cache<T> withRefreshBefore(Duration ttlLeft) {
    return with(copy -> copy.refreshBefore = ttlLeft);
  }

  /** How long a process that died while loading holds up the others. The default is 10 s. */
  public Cache<T> withLeaseTtl(Duration leaseTtl) {
    return with(copy -> copy.leaseTtl = leaseTtl);
  }

  /** How long to wait for other callers' loaders. The default is 30 s. */
  public Cache<T> withWait(Duration wait) {
    return with(copy -> copy.wait = wait);
  }

  /** How long others get a loader's failure instead of loading. The default is 1 s; zero is off. */
  public Cache<T> withFailureTtl(Duration failureTtl) {
    return with(copy -> copy.failureTtl = failureTtl);
  }

  /** What loaded entries depend on, for {@link Tallybox#invalidateTags}. */
  public Cache<T> withTags(String... tags) {
    return with(copy -> copy.tags = List.of(tags));
  }

  /** Reads a value. */
  public Optional<T> get(String key) {
    return Optional.ofNullable(getMany(List.of(key)).get(key));
  }

  /** Reads several values, and leaves out those that are missing. */
  public Map<String, T> getMany(Collection<String> keys) {
    return entries.read(keys);
  }

  /** Stores a value. */
  public void set(String key, T value) {
    setMany(Map.of(key, value));
  }

  /** Stores several values. If it fails, some of them may be stored. */
  public void setMany(Map<String, T> values) {
    var terms = SetRequest.newBuilder().setNoExpiry(Tallybox.NO_EXPIRY.equals(settings.ttl));
    Durations.ifFinite(settings.ttl, terms::setTtl);
    Transport transport = entries.transport();
    values.entrySet().stream()
        .map(
            entry ->
                terms.setKey(entry.getKey()).setValue(entries.encode(entry.getValue())).build())
        .map(request -> transport.start(request, transport.timeout))
        .toList()
        .forEach(Transport::await);
  }

  /**
   * Reads a key, and on a miss runs {@code load} and stores what it returns, unless that is null.
   *
   * <p>Of all who miss together, in any process, one loads and the rest wait. If it fails, they get
   * a {@link LoadException}. If it is interrupted, one of them takes over at once. A loaded value
   * is returned even if it cannot be stored, as when the key was deleted during the load.
   */
  public <E extends Exception> T getOrLoad(String key, Task<String, T, E> load) throws E {
    return this.<E>getOrLoadMany(List.of(key), keys -> Collections.singletonMap(key, load.run(key)))
        .get(key);
  }

  /**
   * Does {@link #getOrLoad} for several keys. {@code load} gets the keys that fall to this caller,
   * and may be called again for others. A key that it leaves out is left out of the result.
   */
  public <E extends Exception> Map<String, T> getOrLoadMany(
      Collection<String> keys, Task<List<String>, Map<String, T>, E> load) throws E {
    return new ReadThrough<>(entries, settings, load).read(keys);
  }

  private Cache<T> with(Consumer<CacheSettings> change) {
    return new Cache<>(entries, settings.changed(change));
  }
}
