package io.tallybox.client;

import io.grpc.ChannelCredentials;
import io.grpc.Grpc;
import io.grpc.InsecureChannelCredentials;
import io.grpc.ManagedChannelBuilder;
import io.grpc.Metadata;
import io.grpc.stub.MetadataUtils;
import io.opentelemetry.api.GlobalOpenTelemetry;
import io.opentelemetry.api.OpenTelemetry;
import java.time.Duration;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.Supplier;

/** The settings of a {@link Tallybox}. Each has a default. */
public final class ClientBuilder {
  private final String address;
  private final Metadata headers = new Metadata();
  private ChannelCredentials security = InsecureChannelCredentials.create();
  private Duration timeout = Duration.ofSeconds(5);
  private Supplier<OpenTelemetry> telemetry = GlobalOpenTelemetry::getOrNoop;
  private Consumer<ManagedChannelBuilder<?>> customizer = channel -> {};

  ClientBuilder(String address) {
    this.address = address;
  }

  /** Holds every key. The default is the server's choice. */
  public ClientBuilder namespace(String namespace) {
    return header("tallybox-namespace", namespace);
  }

  /** The credential, if the server asks for one. */
  public ClientBuilder token(String token) {
    return header("authorization", "Bearer " + token);
  }

  /** Turns TLS on. {@code TlsChannelCredentials.create()} trusts the JVM's roots. */
  public ClientBuilder tls(ChannelCredentials credentials) {
    this.security = credentials;
    return this;
  }

  /** Bounds a call and its retries. The default is 5 s. */
  public ClientBuilder timeout(Duration timeout) {
    this.timeout = timeout;
    return this;
  }

  /** Makes the spans. The default is the global one. */
  public ClientBuilder openTelemetry(OpenTelemetry telemetry) {
    this.telemetry = () -> telemetry;
    return this;
  }

  /** Changes the gRPC channel's settings, after the client's own. */
  public ClientBuilder channel(Consumer<ManagedChannelBuilder<?>> customizer) {
    this.customizer = customizer;
    return this;
  }

  /** Does not wait for the server. The first call connects, and a broken connection is replaced. */
  public Tallybox build() {
    Metadata fixed = new Metadata();
    fixed.merge(headers);
    ManagedChannelBuilder<?> channel =
        Grpc.newChannelBuilder(address, security)
            .intercept(MetadataUtils.newAttachHeadersInterceptor(fixed))
            .defaultLoadBalancingPolicy("round_robin")
            .keepAliveTime(30, TimeUnit.SECONDS)
            // The server's max_reply_size is the limit.
            .maxInboundMessageSize(Integer.MAX_VALUE);
    customizer.accept(channel);
    Supplier<OpenTelemetry> chosen = telemetry;
    return new Tallybox(
        new Transport(channel.build(), timeout, () -> chosen.get().getTracer("tallybox")));
  }

  private ClientBuilder header(String name, String value) {
    var key = Metadata.Key.of(name, Metadata.ASCII_STRING_MARSHALLER);
    headers.discardAll(key);
    headers.put(key, value);
    return this;
  }
}
