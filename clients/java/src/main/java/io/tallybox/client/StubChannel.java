package io.tallybox.client;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Channel;
import io.grpc.ClientCall;
import io.grpc.Context;
import io.grpc.Deadline;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.util.Objects;
import java.util.concurrent.CompletableFuture;

/** Lies under the generated stubs. Unary calls go through the transport, and streams past it. */
final class StubChannel extends Channel {
  private final Transport transport;

  StubChannel(Transport transport) {
    this.transport = transport;
  }

  @Override
  public String authority() {
    return transport.connection.channel.authority();
  }

  @Override
  public <Q, R> ClientCall<Q, R> newCall(MethodDescriptor<Q, R> method, CallOptions options) {
    boolean ours =
        method.getType() == MethodDescriptor.MethodType.UNARY
            && method.getFullMethodName().startsWith("tallybox.");
    return ours ? new UnaryCall<>(options) : transport.connection.channel.newCall(method, options);
  }

  private final class UnaryCall<Q, R> extends ClientCall<Q, R> {
    private final CallOptions options;
    private final Deadline deadline;
    private final CompletableFuture<Message> outcome = new CompletableFuture<>();
    private Metadata headers;
    private Message request;

    UnaryCall(CallOptions options) {
      Deadline own =
          Objects.requireNonNullElse(options.getDeadline(), Transport.after(transport.timeout));
      Deadline inherited = Context.current().getDeadline();
      this.deadline = inherited == null ? own : own.minimum(inherited);
      this.options = options;
    }

    @Override
    @SuppressWarnings("unchecked") // The response is the one that the method declares.
    public void start(Listener<R> listener, Metadata headers) {
      this.headers = headers.keys().isEmpty() ? null : headers;
      outcome.whenCompleteAsync(
          (response, thrown) -> {
            if (thrown == null) {
              listener.onHeaders(new Metadata());
              listener.onMessage((R) response);
            }
            Status failed =
                thrown instanceof CallException failure ? failure.getStatus() : Status.CANCELLED;
            listener.onClose(thrown == null ? Status.OK : failed.withCause(thrown), new Metadata());
          },
          Objects.requireNonNullElse(options.getExecutor(), transport.workers));
    }

    @Override
    public void request(int messages) {}

    @Override
    public void sendMessage(Q message) {
      request = (Message) message;
    }

    @Override
    public void halfClose() {
      boolean plain =
          options.getCredentials() == null
              && options.getCompressor() == null
              && !options.isWaitForReady();
      var call = transport.start(request, deadline, plain ? CallOptions.DEFAULT : options, headers);
      call.whenComplete(
          (response, thrown) -> {
            if (thrown == null) {
              outcome.complete(response);
            } else {
              outcome.completeExceptionally(thrown);
            }
          });
      outcome.whenComplete((response, thrown) -> call.cancel(false));
    }

    @Override
    public void cancel(String message, Throwable cause) {
      outcome.cancel(false);
    }
  }
}
