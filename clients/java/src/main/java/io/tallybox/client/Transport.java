package io.tallybox.client;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.opentelemetry.api.trace.Span;
import io.opentelemetry.api.trace.SpanKind;
import io.opentelemetry.api.trace.StatusCode;
import io.opentelemetry.api.trace.Tracer;
import io.opentelemetry.api.trace.propagation.W3CTraceContextPropagator;
import java.time.Duration;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.Supplier;

/** Gives each call its deadline, span, request id and retries. */
final class Transport {
  static final System.Logger LOGGER = System.getLogger("io.tallybox");

  /** Keeps a request id past its call's deadline, for an attempt that Redis runs late. */
  private static final long ID_MARGIN_SECONDS = 5;

  final Connection connection;
  final Duration timeout;

  /** For what must not block. Idle threads end by themselves, so neither pool needs closing. */
  final ScheduledThreadPoolExecutor timers = new ScheduledThreadPoolExecutor(1, Transport::daemon);

  /** For callers' code. */
  final Executor workers = Executors.newCachedThreadPool(Transport::daemon);

  private final Batcher batcher;
  private final Supplier<Tracer> tracer;
  private final String idPrefix = UUID.randomUUID().toString().replace("-", "").substring(12);
  private final AtomicLong lastId = new AtomicLong();

  Transport(ManagedChannel channel, Duration timeout, Supplier<Tracer> tracer) {
    this.connection = new Connection(channel);
    this.batcher = new Batcher(connection, timers);
    this.timeout = timeout;
    this.tracer = tracer;
    timers.setRemoveOnCancelPolicy(true);
    timers.setKeepAliveTime(1, TimeUnit.MINUTES);
    timers.allowCoreThreadTimeOut(true);
  }

  /** Makes a call, and waits for its response. */
  <R extends Message> R call(Message request, Class<R> responseType) {
    return responseType.cast(await(start(request, timeout)));
  }

  /** The deadline of the current gRPC context holds too, if it is earlier. */
  CompletableFuture<Message> start(Message request, Duration timeout) {
    Deadline inherited = Context.current().getDeadline();
    Deadline own = after(timeout);
    return start(
        request, inherited == null ? own : own.minimum(inherited), CallOptions.DEFAULT, null);
  }

  CompletableFuture<Message> start(
      Message request, Deadline deadline, CallOptions options, Metadata headers) {
    Rpc rpc = Rpc.of(request);
    boolean ownId = rpc.requestId() != null && request.getField(rpc.requestId()).equals("");
    if (ownId) {
      long keep = Math.max(0, deadline.timeRemaining(TimeUnit.SECONDS)) + ID_MARGIN_SECONDS;
      request =
          request.toBuilder()
              .setField(rpc.requestId(), idPrefix + Long.toString(lastId.incrementAndGet(), 36))
              .setField(rpc.requestIdTtl(), Durations.toWire(Duration.ofSeconds(keep)))
              .build();
    }
    boolean sampled = Span.current().getSpanContext().isSampled();
    Call call =
        new Call(
            request,
            ownId,
            deadline,
            options,
            sampled && headers == null ? new Metadata() : headers,
            this::resend);
    if (sampled) {
      trace(call);
    }
    batcher.send(call);
    return call;
  }

  /**
   * Makes calls that tidy up, which no deadline of the caller's cuts short. Failures are logged.
   */
  CompletableFuture<Void> tidy(
      String failureMeans, List<? extends Message> requests, Duration timeout) {
    var calls =
        requests.stream().map(request -> start(request, after(timeout), CallOptions.DEFAULT, null));
    return CompletableFuture.allOf(calls.toArray(CompletableFuture<?>[]::new))
        .exceptionally(
            failure -> {
              LOGGER.log(
                  System.Logger.Level.WARNING, "{0}: {1}", failureMeans, failure.getMessage());
              return null;
            });
  }

  /** An interrupt cancels the call, and leaves the thread interrupted. */
  static <T> T await(CompletableFuture<T> call) {
    try {
      return call.get();
    } catch (ExecutionException failed) {
      throw CallException.from(failed).rethrown();
    } catch (InterruptedException interrupted) {
      call.cancel(false);
      Thread.currentThread().interrupt();
      throw CallException.cancelled("the thread was interrupted");
    }
  }

  static Deadline after(Duration timeout) {
    return Deadline.after(TimeUnit.NANOSECONDS.convert(timeout), TimeUnit.NANOSECONDS);
  }

  private void resend(Call call, long pauseMillis) {
    timers.schedule(() -> batcher.send(call), pauseMillis, TimeUnit.MILLISECONDS);
  }

  private void trace(Call call) {
    String name = call.rpc.method().getFullMethodName();
    Span span =
        tracer
            .get()
            .spanBuilder(name)
            .setSpanKind(SpanKind.CLIENT)
            .setAttribute("rpc.system.name", "grpc")
            .setAttribute("rpc.method", name)
            .startSpan();
    W3CTraceContextPropagator.getInstance()
        .inject(
            io.opentelemetry.context.Context.current().with(span),
            call.headers,
            (headers, key, value) ->
                headers.put(Metadata.Key.of(key, Metadata.ASCII_STRING_MARSHALLER), value));
    call.whenComplete(
        (response, thrown) -> {
          if (thrown != null) {
            // The name alone, because a message may quote a key.
            String type = thrown instanceof CallException failure ? failure.name() : "CANCELLED";
            span.setAttribute("error.type", type).setStatus(StatusCode.ERROR, type);
          }
          span.end();
        });
  }

  private static Thread daemon(Runnable work) {
    Thread thread = new Thread(work, "tallybox");
    thread.setDaemon(true);
    return thread;
  }
}
