package io.tallybox.client;

import com.google.protobuf.Any;
import com.google.protobuf.InvalidProtocolBufferException;
import com.google.rpc.ErrorInfo;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.Status.Code;
import io.grpc.StatusRuntimeException;
import io.grpc.protobuf.StatusProto;
import io.tallybox.v1.ErrorReason;
import io.tallybox.v1.OperationError;
import java.util.Set;

/**
 * The failure of a call. After {@code UNAVAILABLE} it is safe to make the call again. After the
 * reason {@code OUTCOME_UNKNOWN} or {@code DEADLINE_EXCEEDED}, a write may have been applied.
 */
public final class CallException extends StatusRuntimeException {
  private static final long serialVersionUID = 1;
  private static final Set<Code> BROKEN =
      Set.of(Code.UNAVAILABLE, Code.INTERNAL, Code.CANCELLED, Code.UNKNOWN);
  private static final Metadata.Key<String> PUSHBACK =
      Metadata.Key.of("grpc-retry-pushback-ms", Metadata.ASCII_STRING_MARSHALLER);

  private final ErrorReason reason;

  /** The request may have reached the server, and no answer came. */
  final boolean lost;

  /** How long the server asked to be left alone. Negative means for good. */
  final long pushbackMillis;

  private CallException(Status status, ErrorReason reason, boolean lost, long pushbackMillis) {
    super(status);
    this.reason = reason;
    this.lost = lost;
    this.pushbackMillis = pushbackMillis;
  }

  CallException(Status status, ErrorReason reason) {
    this(status, reason, false, 0);
  }

  /** Finds the reason in what a generated stub threw. */
  public static CallException from(Throwable thrown) {
    for (Throwable cause = thrown; cause != null; cause = cause.getCause()) {
      if (cause instanceof CallException found) {
        return found;
      }
    }
    Status status = Status.fromThrowable(thrown);
    return new CallException(status, reasonIn(status, Status.trailersFromThrowable(thrown)));
  }

  /** Why the call failed. It is unspecified if the failure came from the connection or a proxy. */
  public ErrorReason reason() {
    return reason;
  }

  /** The gRPC status code. */
  public Code code() {
    return getStatus().getCode();
  }

  /** Whether there was no answer, as opposed to a refusal. */
  boolean isUnanswered() {
    return code() == Code.UNAVAILABLE
        || code() == Code.DEADLINE_EXCEEDED
        || reason == ErrorReason.ERROR_REASON_OUTCOME_UNKNOWN;
  }

  /** The same failure, with the stack of the thread that is to throw it. */
  CallException rethrown() {
    return new CallException(getStatus(), reason);
  }

  String name() {
    return reason == ErrorReason.ERROR_REASON_UNSPECIFIED
        ? code().name()
        : reason.name().substring("ERROR_REASON_".length());
  }

  static CallException timedOut(String message) {
    return new CallException(
        Status.DEADLINE_EXCEEDED.withDescription(message),
        ErrorReason.ERROR_REASON_DEADLINE_EXCEEDED);
  }

  static CallException cancelled(String message) {
    return new CallException(
        Status.CANCELLED.withDescription(message), ErrorReason.ERROR_REASON_UNSPECIFIED);
  }

  static CallException fromOperation(OperationError error) {
    Status status = Status.fromCodeValue(error.getCode()).withDescription(error.getMessage());
    return new CallException(status, reasonNamed(error.getReason()));
  }

  /** {@code sent} tells whether a connection took the request. */
  static CallException fromGrpc(Status status, Metadata trailers, boolean sent) {
    if (status.getCode() == Code.DEADLINE_EXCEEDED) {
      return timedOut(status.getDescription());
    }
    ErrorReason reason = reasonIn(status, trailers);
    if (reason == ErrorReason.ERROR_REASON_UNSPECIFIED && BROKEN.contains(status.getCode())) {
      Status broken =
          Status.UNAVAILABLE.withDescription(status.getDescription()).withCause(status.getCause());
      return new CallException(broken, reason, sent, 0);
    }
    String pushback = trailers == null ? null : trailers.get(PUSHBACK);
    boolean given = pushback != null && pushback.matches("-?\\d{1,9}");
    return new CallException(status, reason, false, given ? Long.parseLong(pushback) : 0);
  }

  private static ErrorReason reasonIn(Status status, Metadata trailers) {
    try {
      for (Any detail : StatusProto.fromStatusAndTrailers(status, trailers).getDetailsList()) {
        if (detail.is(ErrorInfo.class)
            && detail.unpack(ErrorInfo.class).getDomain().equals("tallybox")) {
          return reasonNamed(detail.unpack(ErrorInfo.class).getReason());
        }
      }
      return ErrorReason.ERROR_REASON_UNSPECIFIED;
    } catch (InvalidProtocolBufferException | IllegalArgumentException malformed) {
      return ErrorReason.ERROR_REASON_UNSPECIFIED;
    }
  }

  private static ErrorReason reasonNamed(String name) {
    var value = ErrorReason.getDescriptor().findValueByName("ERROR_REASON_" + name);
    return value == null ? ErrorReason.ERROR_REASON_UNSPECIFIED : ErrorReason.valueOf(value);
  }
}
