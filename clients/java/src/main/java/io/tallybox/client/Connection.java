package io.tallybox.client;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.ClientCall;
import io.grpc.ClientStreamTracer;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.Status;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

/** The gRPC channel. Its futures complete on gRPC's own threads, which must not block. */
final class Connection {
  private static final long RECONNECT_NANOS = TimeUnit.MILLISECONDS.toNanos(100);

  final ManagedChannel channel;
  private volatile long lastReconnect = System.nanoTime();

  Connection(ManagedChannel channel) {
    this.channel = channel;
  }

  /** Sends one RPC. Cancelling the future cancels it. */
  CompletableFuture<Message> send(
      Message request, Deadline deadline, CallOptions options, Metadata headers) {
    var answer = new Answer();
    var traced =
        options
            .withDeadline(deadline)
            .withExecutor(Runnable::run)
            .withStreamTracerFactory(answer.tracer);
    // A Batch must not end with the context of whichever caller happened to send it.
    Context callers = Context.ROOT.attach();
    try {
      ClientCall<Message, Message> call = channel.newCall(Rpc.of(request).method(), traced);
      Metadata copy = new Metadata();
      if (headers != null) {
        copy.merge(headers);
      }
      call.start(answer, copy);
      call.request(1);
      call.sendMessage(request);
      call.halfClose();
      answer.future.whenComplete(
          (response, failure) -> {
            if (answer.future.isCancelled()) {
              call.cancel("the caller gave up", null);
            }
          });
    } finally {
      Context.ROOT.detach(callers);
    }
    return answer.future;
  }

  /** The pauses of gRPC itself grow to two minutes, which would outlast the outage. */
  private void reconnectSoon() {
    if (System.nanoTime() - lastReconnect > RECONNECT_NANOS) {
      lastReconnect = System.nanoTime();
      channel.resetConnectBackoff();
    }
  }

  private final class Answer extends ClientCall.Listener<Message> {
    final CompletableFuture<Message> future = new CompletableFuture<>();
    private volatile boolean sent;
    private Message response;

    final ClientStreamTracer.Factory tracer =
        new ClientStreamTracer.Factory() {
          @Override
          public ClientStreamTracer newClientStreamTracer(
              ClientStreamTracer.StreamInfo info, Metadata headers) {
            return new ClientStreamTracer() {
              @Override
              public void outboundMessage(int number) {
                sent = true;
              }
            };
          }
        };

    @Override
    public void onMessage(Message message) {
      response = message;
    }

    @Override
    public void onClose(Status status, Metadata trailers) {
      if (status.isOk()) {
        future.complete(response);
        return;
      }
      if (!sent) {
        reconnectSoon();
      }
      future.completeExceptionally(CallException.fromGrpc(status, trailers, sent));
    }
  }
}
