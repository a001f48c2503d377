package io.tallybox.dev;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.management.OperatingSystemMXBean;
import io.github.bucket4j.BucketConfiguration;
import io.github.bucket4j.redis.jedis.Bucket4jJedis;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.tallybox.client.Rules;
import io.tallybox.client.Tallybox;
import io.tallybox.v1.CacheServiceGrpc;
import io.tallybox.v1.GetRequest;
import java.lang.management.ManagementFactory;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Consumer;
import java.util.stream.IntStream;
import redis.clients.jedis.ConnectionPoolConfig;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.RedisClient;

/** Measures the Java client beside Jedis, as clients/bench.py describes. */
public record Bench(ExecutorService threads, double warmUpSeconds, double measureSeconds) {
  private static final int IN_FLIGHT = 64;
  private static final int KEY_COUNT = 1000;
  private static final int ALLOWANCE = 1_000_000;
  private static final Duration HOUR = Duration.ofHours(1);

  public static void main(String[] arguments) throws Exception {
    var pool = new ConnectionPoolConfig();
    pool.setMaxTotal(IN_FLIGHT);
    pool.setMaxIdle(IN_FLIGHT);
    var library =
        RedisClient.builder().hostAndPort(HostAndPort.from(arguments[1])).poolConfig(pool).build();
    var buckets = Bucket4jJedis.casBasedBuilder(library).build();
    var bucket =
        BucketConfiguration.builder()
            .addLimit(limit -> limit.capacity(ALLOWANCE).refillGreedy(ALLOWANCE, HOUR))
            .build();
    var client = Tallybox.builder(arguments[0]).build();
    var limiter = client.limiter(Rules.tokenBucket(ALLOWANCE, HOUR));
    var stub =
        CacheServiceGrpc.newBlockingStub(
            Grpc.newChannelBuilder(arguments[0], InsecureChannelCredentials.create()).build());
    keys("value").forEach(key -> library.set(key, "x".repeat(100)));

    var bench =
        new Bench(
            Executors.newCachedThreadPool(),
            Double.parseDouble(arguments[2]),
            Double.parseDouble(arguments[3]));
    bench.measure("get/client", IN_FLIGHT, "value", client::get);
    bench.measure("get/library", IN_FLIGHT, "value", library::get);
    bench.measure("incr/client", IN_FLIGHT, "count", client::incr);
    bench.measure("incr/library", IN_FLIGHT, "count", library::incr);
    bench.measure("limit/client", IN_FLIGHT, "java", limiter::allow);
    bench.measure(
        "limit/library",
        IN_FLIGHT,
        "bucket",
        key -> buckets.getProxy(key.getBytes(UTF_8), () -> bucket).tryConsume(1));
    bench.measure("lone/client", 1, "value", client::get);
    bench.measure("lone/library", 1, "value", library::get);
    bench.measure(
        "lone/stub",
        1,
        "value",
        key ->
            stub.withDeadlineAfter(5, TimeUnit.SECONDS)
                .get(GetRequest.newBuilder().setKey(key).setAsText(true).build()));
    bench.threads.shutdown();
  }

  /** Spelled as Redis has them, so that the client and the library read the same ones. */
  private static List<String> keys(String kind) {
    return IntStream.range(0, KEY_COUNT)
        .mapToObj(number -> "default:" + kind + ":" + number)
        .toList();
  }

  private void measure(String name, int callers, String kind, Consumer<String> operation)
      throws Exception {
    var system = ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class);
    List<String> keys = keys(kind);
    run(warmUpSeconds, callers, keys, operation);
    long started = System.nanoTime();
    long cpuBefore = system.getProcessCpuTime();
    int operations = run(measureSeconds, callers, keys, operation);
    double cpu = (system.getProcessCpuTime() - cpuBefore) / 1e9;
    System.out.println(
        name + " " + operations + " " + (System.nanoTime() - started) / 1e9 + " " + cpu);
  }

  private int run(double seconds, int callers, List<String> keys, Consumer<String> operation)
      throws Exception {
    var done = new AtomicInteger();
    long end = System.nanoTime() + (long) (seconds * 1e9);
    Callable<Void> call =
        () -> {
          while (System.nanoTime() < end) {
            operation.accept(keys.get(done.getAndIncrement() % KEY_COUNT));
          }
          return null;
        };
    for (var caller : threads.invokeAll(Collections.nCopies(callers, call))) {
      caller.get();
    }
    return done.get();
  }
}
