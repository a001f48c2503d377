package io.tallybox.dev;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.grpc.StatusRuntimeException;
import io.grpc.TlsChannelCredentials;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanContext;
import io.opentelemetry.api.trace.TraceFlags;
import io.opentelemetry.api.trace.TraceState;
import io.opentelemetry.sdk.OpenTelemetrySdk;
import io.opentelemetry.sdk.trace.SdkTracerProvider;
import io.opentelemetry.sdk.trace.export.SimpleSpanProcessor;
import io.opentelemetry.sdk.trace.export.SpanExporter;
import io.tallybox.client.Cache;
import io.tallybox.client.CallException;
import io.tallybox.client.Charge;
import io.tallybox.client.Limiter;
import io.tallybox.client.Rules;
import io.tallybox.client.Tallybox;
import io.tallybox.v1.ErrorReason;
import io.tallybox.v1.IncrRequest;
import io.tallybox.v1.ZIncrByRequest;
import java.io.BufferedReader;
import java.io.File;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Phaser;
import java.util.concurrent.TimeUnit;
import java.util.function.BiFunction;
import tools.jackson.core.type.TypeReference;
import tools.jackson.databind.JsonNode;
import tools.jackson.databind.json.JsonMapper;

/** Runs the commands of clients/conformance through the Java client, each in a thread. */
public final class Driver extends Thread {
  private static final JsonMapper JSON = JsonMapper.builder().build();
  private static final PrintStream OUT = new PrintStream(System.out, true, UTF_8);
  private static final Map<Integer, Driver> COMMANDS = new ConcurrentHashMap<>();
  private static final Map<String, Class<?>> TYPES =
      Map.of(
          "text",
          String.class,
          "bytes",
          byte[].class,
          "integer",
          Long.class,
          "record",
          Player.class);
  private static final Map<String, String> FAILURES =
      Map.of(
          "InterruptedException", "CANCELLED",
          "IOException", "LOADER",
          "LoadException", "LOAD_FAILED",
          "LockBusyException", "LOCK_BUSY",
          "LockLostException", "LOCK_LOST");
  private static volatile Tallybox client;

  private final JsonNode command;
  private final Phaser together;
  private final BlockingQueue<JsonNode> resumes = new LinkedBlockingQueue<>();

  record Player(String name, List<Integer> scores) {}

  private Driver(JsonNode command, Phaser together) {
    this.command = command;
    this.together = together;
  }

  public static void main(String[] arguments) throws IOException {
    var discarded = SimpleSpanProcessor.create(SpanExporter.composite());
    OpenTelemetrySdk.builder()
        .setTracerProvider(SdkTracerProvider.builder().addSpanProcessor(discarded).build())
        .buildAndRegisterGlobal();
    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    for (String line; (line = input.readLine()) != null; ) {
      JsonNode commands = JSON.readTree(line);
      var together = new Phaser(commands.size());
      for (JsonNode command : commands) {
        var driver = new Driver(command, together);
        COMMANDS.put(command.get("id").asInt(), driver);
        driver.setDaemon(true);
        driver.start();
      }
    }
  }

  @Override
  public void run() {
    if (command.has("parent")) {
      String[] parent = text("parent").split("-");
      Span.wrap(
              SpanContext.createFromRemoteParent(
                  parent[1], parent[2], TraceFlags.getSampled(), TraceState.getDefault()))
          .makeCurrent();
    }
    together.arriveAndAwaitAdvance();
    try {
      say("gives", perform());
    } catch (StatusRuntimeException thrown) {
      CallException failure = CallException.from(thrown);
      boolean bare = failure.reason() == ErrorReason.ERROR_REASON_UNSPECIFIED;
      say("fails", bare ? failure.code() : failure.reason().name().replace("ERROR_REASON_", ""));
    } catch (Exception failure) {
      say("fails", FAILURES.getOrDefault(failure.getClass().getSimpleName(), failure.toString()));
    }
  }

  private Object perform() throws Exception {
    String key = text("key");
    switch (text("do")) {
      case "connect" -> connect();
      case "resume" -> COMMANDS.get(command.get("target").asInt()).resumes.add(command);
      case "cancel" -> COMMANDS.get(command.get("target").asInt()).interrupt();
      case "set" -> set(TYPES.get(command.path("type").asString("text")));
      case "set_many" -> cache(String.class).setMany(values(command));
      case "lock" -> {
        var lock = client.lock(key).withLimit(command.path("limit").asInt(1));
        lock =
            with(
                with(lock, "ttl", (one, ttl) -> one.withTtl(ttl)),
                "wait",
                (one, wait) -> one.withWait(wait));
        lock.run(this::pause);
      }
      default -> {
        return query(key);
      }
    }
    return null;
  }

  private Object query(String key) throws Exception {
    return switch (text("do")) {
      case "get" ->
          (command.has("type") ? cache(TYPES.get(text("type"))).get(key) : client.get(key))
              .orElse(null);
      case "get_many" -> cache(String.class).getMany(List.of(texts("keys")));
      case "delete" -> client.delete(texts("keys"));
      case "expire" -> client.expire(key, time("ttl"));
      case "ttl" ->
          client
              .ttl(key)
              .map(ttl -> ttl.equals(Tallybox.NO_EXPIRY) ? "forever" : (Object) ttl.toMillis())
              .orElse(null);
      case "incr" ->
          command.has("timeout")
              ? client
                  .rpc()
                  .withDeadlineAfter(time("timeout").toMillis(), TimeUnit.MILLISECONDS)
                  .incr(IncrRequest.newBuilder().setKey(key).build())
                  .getValue()
              : client.incr(key, command.path("by").asLong(1), Tallybox.NO_EXPIRY);
      case "zincr_by" ->
          client
              .rpc()
              .zIncrBy(ZIncrByRequest.newBuilder().setKey(key).setMember("ada").build())
              .getScore();
      case "invalidate" -> client.invalidateTags(texts("tags"));
      case "limit", "reserve" -> limit(key);
      case "load" -> cache(String.class).getOrLoad(key, one -> pause(List.of(one)).get(one));
      case "load_many" -> cache(String.class).getOrLoadMany(List.of(texts("keys")), this::pause);
      default -> throw new IllegalArgumentException("unknown command");
    };
  }

  private void connect() throws IOException {
    if (client != null) {
      client.close();
    }
    var builder =
        Tallybox.builder(text("address")).namespace(text("namespace")).timeout(time("timeout"));
    if (command.has("ca")) {
      builder
          .token(text("token"))
          .tls(TlsChannelCredentials.newBuilder().trustManager(new File(text("ca"))).build());
    }
    client = builder.build();
  }

  private Map<String, Object> limit(String key) {
    Limiter limiter =
        command.has("policy")
            ? client.limiter(text("policy"))
            : client.limiter(Rules.fixedWindow(command.get("limit").asLong(), Duration.ofHours(1)));
    String fallback = command.path("fallback").asString("throw").toUpperCase(Locale.ROOT);
    limiter =
        with(limiter, "timeout", Limiter::withTimeout)
            .withFallback(Limiter.Fallback.valueOf(fallback));
    Charge[] charge = {Charge.cost(command.path("cost").asLong(1)), Charge.subkey(text("subkey"))};
    if (command.has("settle")) {
      var reservation = limiter.reserve(key, charge);
      boolean settled = reservation.settle(Charge.cost(command.get("settle").asLong()));
      return Map.of("allowed", reservation.decision().allowed(), "settled", settled);
    }
    var decision = command.has("peek") ? limiter.peek(key, charge) : limiter.allow(key, charge);
    Map<String, Object> result = new HashMap<>(Map.of("allowed", decision.allowed()));
    result.put(
        "remaining", decision.rules().isEmpty() ? null : decision.rules().get(0).remaining());
    return result;
  }

  private Map<String, String> pause(Object running) throws Exception {
    say("running", running);
    JsonNode resume = resumes.take();
    if (resume.has("error")) {
      throw new IOException("é".repeat(2000));
    }
    return values(resume);
  }

  private <T> void set(Class<T> type) {
    cache(type).set(text("key"), JSON.treeToValue(command.get("value"), type));
  }

  private <T> Cache<T> cache(Class<T> type) {
    Cache<T> cache = with(client.cache(type).withTags(texts("tags")), "ttl", Cache::withTtl);
    cache = with(with(cache, "wait", Cache::withWait), "lease_ttl", Cache::withLeaseTtl);
    cache = with(cache, "refresh_before", Cache::withRefreshBefore);
    return with(cache, "failure_ttl", Cache::withFailureTtl);
  }

  private <T> T with(T view, String field, BiFunction<T, Duration, T> setter) {
    return command.has(field) ? setter.apply(view, time(field)) : view;
  }

  private void say(String what, Object value) {
    OUT.println(
        JSON.createObjectNode().set("id", command.get("id")).set(what, JSON.valueToTree(value)));
  }

  private String text(String field) {
    return command.path(field).asString("");
  }

  private String[] texts(String field) {
    return command.has(field)
        ? JSON.treeToValue(command.get(field), String[].class)
        : new String[0];
  }

  private Duration time(String field) {
    return text(field).equals("forever")
        ? Tallybox.NO_EXPIRY
        : Duration.ofMillis(command.get(field).asLong());
  }

  private static Map<String, String> values(JsonNode holder) {
    return holder.has("values")
        ? JSON.treeToValue(holder.get("values"), new TypeReference<Map<String, String>>() {})
        : Map.of();
  }
}
