package io.tallybox.client;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.Deadline;
import io.grpc.Status;
import io.tallybox.v1.AcquireRequest;
import io.tallybox.v1.AcquireResponse;
import io.tallybox.v1.ReleaseRequest;
import java.time.Duration;
import java.util.List;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

/** A lock that renews itself. It is immutable: each {@code with} method returns a new view. */
public final class Lock {
  private final Transport transport;
  private final String key;
  private final Duration ttl;
  private final Duration wait;
  private final int limit;

  Lock(Transport transport, String key, Duration ttl, Duration wait, int limit) {
    this.transport = transport;
    this.key = key;
    this.ttl = ttl;
    this.wait = wait;
    this.limit = limit;
  }

  /** How long a process that died keeps the lock. The default is 10 s. */
  public Lock withTtl(Duration ttl) {
    return new Lock(transport, key, ttl, wait, limit);
  }

  /** How long to wait for the lock. The default is not to. */
  public Lock withWait(Duration wait) {
    return new Lock(transport, key, ttl, wait, limit);
  }

  /** Makes a semaphore, which this many may hold at once. The default is 1. */
  public Lock withLimit(int limit) {
    return new Lock(transport, key, ttl, wait, limit);
  }

  /**
   * Runs {@code work} while it holds the lock, or throws {@link LockBusyException}.
   *
   * <p>If the lock is lost, the thread is interrupted, and this throws {@link LockLostException}.
   * The work gets a fence that rises with each grant, so that what the lock guards can refuse a
   * holder that was overtaken.
   */
  public <T, E extends Exception> T run(Task<Long, T, E> work) throws E {
    Hold hold = new Hold();
    long fence = hold.acquire();
    Throwable failure = null;
    try {
      return work.run(fence);
    } catch (Throwable thrown) {
      failure = thrown;
      throw thrown;
    } finally {
      hold.end(failure);
    }
  }

  /** One holder's calls, from taking the lock to giving it back. */
  private final class Hold {
    private final Thread holder = Thread.currentThread();
    private final AcquireRequest.Builder request =
        AcquireRequest.newBuilder()
            .setKey(key)
            .setHolder(UUID.randomUUID().toString())
            .setLimit(limit)
            .setTtl(Durations.toWire(ttl));
    private AcquireRequest renewal;
    private boolean ended;
    private boolean lost;

    long acquire() {
      Deadline expires = Transport.after(ttl);
      try {
        var asking =
            transport.start(
                request.setWait(Durations.toWire(wait)).build(), transport.timeout.plus(wait));
        var grant = (AcquireResponse) Transport.await(asking);
        if (!grant.getAcquired()) {
          throw new LockBusyException(key);
        }
        renewal =
            request.setFence(grant.getFence()).setWait(Durations.toWire(Duration.ZERO)).build();
        // The TTL began at some point of the wait. After a long one, a renewal tells what is left.
        if (expires.timeRemaining(TimeUnit.NANOSECONDS) < ttl.toNanos() / 3 * 2) {
          expires = Transport.after(ttl);
          if (!transport.call(renewal, AcquireResponse.class).getAcquired()) {
            throw new LockLostException(key, null);
          }
        }
      } catch (CallException failure) {
        if (failure.code() == Status.Code.CANCELLED
            || failure.code() == Status.Code.DEADLINE_EXCEEDED) {
          release(); // The grant may have been on its way.
        }
        throw failure;
      }
      renewAfter(ttl.dividedBy(3), expires);
      return renewal.getFence();
    }

    private void renewAfter(Duration pause, Deadline expires) {
      Transport.after(pause)
          .minimum(expires)
          .runOnExpiration(() -> renew(expires), transport.timers);
    }

    /** Counts a TTL from when its request is sent, so it gives up before the server does. */
    private synchronized void renew(Deadline expires) {
      if (ended || expires.isExpired()) {
        lose();
        return;
      }
      Deadline extended = Transport.after(ttl);
      CompletableFuture<Message> call =
          transport.start(renewal, expires, CallOptions.DEFAULT, null);
      call.whenCompleteAsync(
          (reply, failure) -> {
            if (failure != null) {
              renewAfter(ttl.dividedBy(10), expires);
            } else if (((AcquireResponse) reply).getAcquired()) {
              renewAfter(ttl.dividedBy(3), extended);
            } else {
              lose();
            }
          },
          transport.timers);
    }

    private synchronized void lose() {
      if (!ended) {
        lost = true;
        holder.interrupt();
      }
    }

    void end(Throwable failure) {
      synchronized (this) {
        ended = true;
      }
      release().join();
      if (lost) {
        Thread.interrupted(); // The exception takes the place of the interrupt.
        throw new LockLostException(key, failure);
      }
    }

    private CompletableFuture<Void> release() {
      var release = ReleaseRequest.newBuilder().setKey(key).setHolder(request.getHolder()).build();
      return transport.tidy(
          "could not release a lock, which is left to run out",
          List.of(release),
          transport.timeout);
    }
  }
}
