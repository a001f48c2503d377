package io.tallybox.client;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Deadline;
import io.grpc.Metadata;
import io.grpc.Status;
import io.tallybox.v1.ErrorReason;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.function.ObjLongConsumer;

/** A call and its attempts. It fails only with a {@link CallException}, or by being cancelled. */
final class Call extends CompletableFuture<Message> {
  private static final int RETRIES = 4;
  private static final long FIRST_PAUSE_MILLIS = 50;

  final Rpc rpc;
  final Message request;
  final Deadline deadline;

  /** Options other than the default, and headers other than null, belong to a whole RPC. */
  final CallOptions options;

  final Metadata headers;

  private final boolean ownId;
  private final ObjLongConsumer<Call> resendAfterMillis;
  private int retries;

  /** A write may have been applied, which a new call would apply again. */
  private boolean inDoubt;

  Call(
      Message request,
      boolean ownId,
      Deadline deadline,
      CallOptions options,
      Metadata headers,
      ObjLongConsumer<Call> resendAfterMillis) {
    this.rpc = Rpc.of(request);
    this.request = request;
    this.ownId = ownId;
    this.deadline = deadline;
    this.options = options;
    this.headers = headers;
    this.resendAfterMillis = resendAfterMillis;
  }

  void attempted(Message response, Throwable thrown) {
    if (thrown == null) {
      complete(response);
    } else if (!(thrown instanceof CallException failure)
        || failure.code() != Status.Code.UNAVAILABLE) {
      completeExceptionally(thrown);
    } else if (!retry(failure)) {
      Status unknown = Status.UNKNOWN.withDescription(failure.getStatus().getDescription());
      completeExceptionally(
          inDoubt ? new CallException(unknown, ErrorReason.ERROR_REASON_OUTCOME_UNKNOWN) : failure);
    }
  }

  void cancelWhenDone(Future<?> work) {
    whenComplete((response, failure) -> work.cancel(false));
  }

  private boolean retry(CallException failure) {
    boolean repeatable = rpc.harmless() || rpc.requestId() != null;
    inDoubt |= failure.lost && (ownId || !repeatable);
    // Given an id, the server says this also when Redis's reply was lost.
    inDoubt |= ownId && failure.reason() == ErrorReason.ERROR_REASON_REDIS_UNAVAILABLE;
    if (inDoubt && !repeatable || retries == RETRIES || failure.pushbackMillis < 0) {
      return false;
    }
    long pause = Math.max(FIRST_PAUSE_MILLIS << retries++, failure.pushbackMillis);
    pause += ThreadLocalRandom.current().nextLong(pause / 2);
    if (pause >= deadline.timeRemaining(TimeUnit.MILLISECONDS)) {
      return false;
    }
    resendAfterMillis.accept(this, pause);
    return true;
  }
}
