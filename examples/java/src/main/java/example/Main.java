package example;

import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.context.Scope;
import io.opentelemetry.sdk.autoconfigure.AutoConfiguredOpenTelemetrySdk;
import io.tallybox.client.CallException;
import io.tallybox.client.Rules;
import io.tallybox.client.Tallybox;
import io.tallybox.v1.ZIncrByRequest;
import io.tallybox.v1.ZRangeRequest;
import java.time.Duration;
import java.util.Map;

/** Caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace. */
public final class Main {
  private static String loadProfile(String key) {
    System.out.println("loading the profile");
    return "Ada Lovelace";
  }

  private static void run(Tallybox client) {
    var profiles = client.cache(String.class).withTtl(Duration.ofMinutes(5));
    for (int i = 0; i < 2; i++) {
      System.out.println("profile: " + profiles.getOrLoad("profile:ada", Main::loadProfile));
    }

    var logins = client.limiter(Rules.fixedWindow(3, Duration.ofMinutes(10)));
    for (int i = 0; i < 4; i++) {
      var decision = logins.allow("login:ada");
      if (decision.allowed()) {
        System.out.println("login allowed, " + decision.rules().get(0).remaining() + " left");
      } else {
        System.out.println(
            "login denied, retry in " + decision.retryAfter().plusMillis(999).toSeconds() + "s");
      }
    }

    var score = ZIncrByRequest.newBuilder().setKey("leaderboard");
    Map.of("ada", 120, "grace", 95)
        .forEach(
            (player, points) ->
                client.rpc().zIncrBy(score.setMember(player).setBy(points).build()));
    var topTen = ZRangeRequest.newBuilder().setKey("leaderboard").setStop(9).setReverse(true);
    int place = 1;
    for (var entry : client.rpc().zRange(topTen.build()).getMembersList()) {
      System.out.printf("%d. %s %.0f%n", place++, entry.getMember(), entry.getScore());
    }

    try {
      client.incr("profile:ada");
    } catch (CallException failure) {
      System.out.println(
          "a profile is no counter: " + failure.reason().name().replace("ERROR_REASON_", ""));
    }
  }

  /** Runs the example. */
  public static void main(String[] args) {
    // The SDK flushes its spans as the JVM exits.
    OpenTelemetry telemetry = AutoConfiguredOpenTelemetrySdk.initialize().getOpenTelemetrySdk();
    var builder = Tallybox.builder(System.getenv("TALLYBOX_ADDRESS")).namespace("example-java");
    builder.timeout(Duration.ofSeconds(30)); // A new JVM is slow to make its first connection.
    Span span = telemetry.getTracer("example").spanBuilder("example").startSpan();
    try (Tallybox client = builder.openTelemetry(telemetry).build();
        Scope ignored = span.makeCurrent()) {
      run(client);
    } finally {
      span.end();
    }
  }
}
