package io.tallybox.client;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Deadline;
import io.grpc.Status.Code;
import io.tallybox.v1.BatchRequest;
import io.tallybox.v1.BatchResponse;
import io.tallybox.v1.Operation;
import io.tallybox.v1.OperationResult;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;

/**
 * Gathers concurrent calls into Batch RPCs, as Nagle's algorithm gathers bytes: a call leaves at
 * once unless another left within a millisecond and is still unanswered.
 */
final class Batcher {
  private static final long MAX_HOLD_NANOS = TimeUnit.MILLISECONDS.toNanos(1);
  private static final int MAX_OPERATIONS = 256;

  /** A call may overrun its deadline by this much, which spares it a timer of its own. */
  private static final long DEADLINE_SLACK_MILLIS = 10;

  /** A Batch refused with one of these ran nothing, and perhaps for the fault of just one call. */
  private static final Set<Code> REFUSALS =
      Set.of(Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE, Code.PERMISSION_DENIED);

  private final Connection connection;
  private final ScheduledExecutorService timers;
  private List<Call> queue = new ArrayList<>();
  private long heldUntil = System.nanoTime();
  private Future<?> holdTimer;

  /**
   * Counts the RPCs sent. Only the answer to the latest ends the hold, or else a few slow answers
   * would split the callers into ever more, ever smaller batches.
   */
  private long departures;

  Batcher(Connection connection, ScheduledExecutorService timers) {
    this.connection = connection;
    this.timers = timers;
  }

  void send(Call call) {
    if (call.headers != null
        || call.options != CallOptions.DEFAULT
        || !call.rpc.fitsBatch(call.request)) {
      sendAlone(call);
      return;
    }
    long latest;
    synchronized (this) {
      queue.add(call);
      latest = departures;
      long hold = heldUntil - System.nanoTime();
      if (queue.size() == 1 && hold > 0) {
        holdTimer = timers.schedule(() -> endHold(latest), hold, TimeUnit.NANOSECONDS);
        return;
      }
      if (queue.size() > 1 && queue.size() != MAX_OPERATIONS) {
        return;
      }
    }
    endHold(latest);
  }

  private void endHold(long departure) {
    List<Call> calls;
    synchronized (this) {
      if (departure != departures) {
        return;
      }
      heldUntil = System.nanoTime() + (queue.isEmpty() ? 0 : MAX_HOLD_NANOS);
      if (queue.isEmpty()) {
        return;
      }
      departures++;
      calls = queue;
      queue = new ArrayList<>();
      if (holdTimer != null) {
        holdTimer.cancel(false);
      }
    }
    calls.removeIf(Call::isDone);
    if (!calls.isEmpty()) {
      sendTogether(calls, departure + 1);
    }
  }

  private void sendTogether(List<Call> calls, long departure) {
    Call first = calls.get(0);
    if (calls.size() == 1) {
      connection
          .send(first.request, first.deadline, CallOptions.DEFAULT, null)
          .whenComplete(
              (response, failure) -> {
                endHold(departure);
                first.attempted(response, failure);
              });
      return;
    }
    Deadline latest = Collections.max(calls.stream().map(call -> call.deadline).toList());
    Deadline hurried = latest.offset(-DEADLINE_SLACK_MILLIS, TimeUnit.MILLISECONDS);
    var request = BatchRequest.newBuilder();
    for (Call call : calls) {
      request.addOperations(
          Operation.newBuilder().setField(call.rpc.operationCase(), call.request));
      if (call.deadline.isBefore(hurried)) {
        Runnable expire =
            () -> call.completeExceptionally(CallException.timedOut("the deadline passed"));
        call.cancelWhenDone(call.deadline.runOnExpiration(expire, timers));
      }
    }
    connection
        .send(request.build(), latest, CallOptions.DEFAULT, null)
        .whenComplete(
            (response, failure) -> {
              endHold(departure);
              for (int i = 0; i < calls.size(); i++) {
                if (failure == null) {
                  deliver(calls.get(i), ((BatchResponse) response).getResults(i));
                } else if (REFUSALS.contains(((CallException) failure).code())) {
                  sendAlone(calls.get(i));
                } else {
                  calls.get(i).attempted(null, failure);
                }
              }
            });
  }

  private void deliver(Call call, OperationResult result) {
    if (!result.hasError()) {
      call.complete((Message) result.getField(call.rpc.resultCase()));
    } else if (result.getError().getReason().equals("REPLY_TOO_LARGE")) {
      sendAlone(call);
    } else {
      call.attempted(null, CallException.fromOperation(result.getError()));
    }
  }

  private void sendAlone(Call call) {
    if (!call.isDone()) {
      CompletableFuture<Message> sent =
          connection.send(call.request, call.deadline, call.options, call.headers);
      sent.whenComplete(call::attempted);
      call.cancelWhenDone(sent);
    }
  }
}
