package example;

import com.google.gson.Gson;
import com.google.gson.reflect.TypeToken;
import com.google.protobuf.Any;
import com.google.protobuf.ByteString;
import com.google.protobuf.Duration;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.rpc.ErrorInfo;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.StatusRuntimeException;
import io.grpc.protobuf.StatusProto;
import io.grpc.stub.MetadataUtils;
import io.opentelemetry.api.OpenTelemetry;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.context.Scope;
import io.opentelemetry.instrumentation.grpc.v1_6.GrpcTelemetry;
import io.opentelemetry.sdk.OpenTelemetrySdk;
import io.opentelemetry.sdk.autoconfigure.AutoConfiguredOpenTelemetrySdk;
import io.tallybox.v1.CacheServiceGrpc;
import io.tallybox.v1.FillRequest;
import io.tallybox.v1.GetIntRequest;
import io.tallybox.v1.GetOrLeaseRequest;
import io.tallybox.v1.RateLimitRequest;
import io.tallybox.v1.ReleaseLeaseRequest;
import io.tallybox.v1.Rule;
import io.tallybox.v1.ZIncrByRequest;
import io.tallybox.v1.ZRangeRequest;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import java.util.UUID;
import java.util.function.Supplier;

/** Caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace. */
public final class Main {
  private final CacheServiceGrpc.CacheServiceBlockingStub cache;

  private Main(ManagedChannel channel) {
    cache = CacheServiceGrpc.newBlockingStub(channel);
  }

  /** Of all the callers that miss at once, one gets the lease and loads. The rest wait for it. */
  private ByteString getOrLoad(String key, Supplier<ByteString> loader) {
    var entry = cache.getOrLease(GetOrLeaseRequest.newBuilder().setKey(key).build());
    if (entry.getFound()) {
      return entry.getValue();
    }
    String lease = entry.getLease();
    if (lease.isEmpty()) { // The wait ran out.
      return loader.get();
    }
    ByteString value;
    try {
      value = loader.get();
    } catch (RuntimeException error) {
      cache.releaseLease(ReleaseLeaseRequest.newBuilder().setKey(key).setLease(lease).build());
      throw error;
    }
    var fill = FillRequest.newBuilder().setKey(key).setLease(lease).setValue(value);
    cache.fill(fill.setTtl(Duration.newBuilder().setSeconds(300)).build());
    return value;
  }

  private static ByteString loadProfile() {
    System.out.println("loading the profile");
    return ByteString.copyFromUtf8("Ada Lovelace");
  }

  private void logIn(String user) {
    var rule = Rule.newBuilder().setLimit(3).setPeriod(Duration.newBuilder().setSeconds(600));
    var request = RateLimitRequest.newBuilder().setKey("login:" + user).addRules(rule);
    // With a request id, a retry cannot charge twice.
    var decision = cache.rateLimit(request.setRequestId(UUID.randomUUID().toString()).build());
    if (decision.getAllowed()) {
      System.out.printf("login allowed, %d left%n", decision.getRules(0).getRemaining());
    } else {
      System.out.printf("login denied, retry in %ds%n", decision.getRetryAfterSeconds());
    }
  }

  private void score(String player, double points) {
    var request = ZIncrByRequest.newBuilder().setKey("leaderboard").setMember(player).setBy(points);
    cache.zIncrBy(request.setRequestId(UUID.randomUUID().toString()).build());
  }

  private void updateLeaderboard() {
    score("ada", 70);
    score("grace", 95);
    score("ada", 50);
    var topTen = ZRangeRequest.newBuilder().setKey("leaderboard").setStop(9).setReverse(true);
    int place = 0;
    for (var entry : cache.zRange(topTen.build()).getMembersList()) {
      System.out.printf("%d. %s %.0f%n", ++place, entry.getMember(), entry.getScore());
    }
  }

  /** Messages may change between versions. Reasons do not. */
  private static String reasonOf(StatusRuntimeException error)
      throws InvalidProtocolBufferException {
    for (Any detail : StatusProto.fromThrowable(error).getDetailsList()) {
      if (detail.is(ErrorInfo.class)) {
        return detail.unpack(ErrorInfo.class).getReason();
      }
    }
    return "";
  }

  private void run() throws InvalidProtocolBufferException {
    for (int i = 0; i < 2; i++) {
      System.out.println("profile: " + getOrLoad("profile:ada", Main::loadProfile).toStringUtf8());
    }
    for (int i = 0; i < 4; i++) {
      logIn("ada");
    }
    updateLeaderboard();
    try {
      cache.getInt(GetIntRequest.newBuilder().setKey("profile:ada").build());
    } catch (StatusRuntimeException error) {
      System.out.println("a profile is no counter: " + reasonOf(error));
    }
  }

  private static ManagedChannel connect(OpenTelemetry telemetry) throws IOException {
    // Every call names its namespace. A token would go here too, as "authorization".
    var namespace = Metadata.Key.of("tallybox-namespace", Metadata.ASCII_STRING_MARSHALLER);
    var headers = new Metadata();
    headers.put(namespace, "example-java");

    String json = Files.readString(Path.of(System.getenv("SERVICE_CONFIG")));
    String address = System.getenv("TALLYBOX_ADDRESS");
    return Grpc.newChannelBuilder(address, InsecureChannelCredentials.create())
        .defaultServiceConfig(new Gson().fromJson(json, new TypeToken<Map<String, ?>>() {}))
        .intercept(MetadataUtils.newAttachHeadersInterceptor(headers))
        .intercept(GrpcTelemetry.create(telemetry).createClientInterceptor())
        .build();
  }

  /** Runs the example against the server at TALLYBOX_ADDRESS. */
  public static void main(String[] args) throws IOException {
    // The SDK flushes its spans as the JVM exits.
    OpenTelemetrySdk telemetry = AutoConfiguredOpenTelemetrySdk.initialize().getOpenTelemetrySdk();
    ManagedChannel channel = connect(telemetry);
    Span span = telemetry.getTracer("example").spanBuilder("example").startSpan();
    try (Scope ignored = span.makeCurrent()) {
      new Main(channel).run();
    } finally {
      span.end();
      channel.shutdown();
    }
  }
}
