/** Locks that renew themselves. */

import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { onAbort } from "./abort.js";
import { toWire } from "./durations.js";
import { CallError, LockBusyError, LockLostError } from "./errors.js";
import type { CacheServiceDefinition } from "./gen/index.tallybox.v1.js";
import type { Stub } from "./stubs.js";
import type { Transport } from "./transport.js";

/** Times are milliseconds. */
export interface LockOptions {
  /** How long a process that died keeps the lock. The default is 10 s. */
  ttl?: number;
  /** How long to wait for the lock. The default is not to. */
  wait?: number;
  /** Makes a semaphore, which this many may hold at once. The default is 1. */
  limit?: number;
  /** Ends the wait, and aborts the lock's own signal too. */
  signal?: AbortSignal;
}

export interface Lock {
  /** Rises with each grant, so that what the lock guards can refuse a holder that was overtaken. */
  fence: bigint;
  /** Aborts, with a `LockLostError`, once another may hold the lock. */
  signal: AbortSignal;
}

export async function withLock<T>(
  rpc: Stub<CacheServiceDefinition>,
  { timeout, warn }: Transport,
  key: string,
  work: (lock: Lock) => Promise<T>,
  { ttl = 10_000, wait = 0, limit, signal }: LockOptions,
): Promise<T> {
  const place = { key, holder: randomUUID(), limit, ttl: toWire(ttl) };
  const release = () =>
    rpc
      .release(place)
      .catch((error) => warn("could not release a lock, which is left to run out", error));

  let asked = performance.now();
  const { acquired, fence } = await rpc
    .acquire({ ...place, wait: toWire(wait) }, { timeout: wait + timeout, signal })
    .catch((error) => {
      // The grant may have been on its way.
      if (!(error instanceof CallError) || error.reason === "DEADLINE_EXCEEDED") void release();
      throw error;
    });
  if (!acquired) throw new LockBusyError(key);

  const renew = async (timeout: number) =>
    (await rpc.acquire({ ...place, fence, wait: toWire(0) }, { timeout })).acquired;
  const [working, done] = [new AbortController(), new AbortController()];
  const unlisten = signal && onAbort(signal, () => working.abort(signal.reason));
  let loss: LockLostError | undefined;
  try {
    // The TTL began at some point of the wait, so after a long one only a renewal tells what is left.
    if (performance.now() - asked > ttl / 3) {
      asked = performance.now();
      if (!(await renew(timeout))) throw new LockLostError(key);
    }
    keep(renew, ttl, asked, done.signal).then(
      () => {
        loss = new LockLostError(key);
        working.abort(loss);
      },
      () => {}, // The work ended first.
    );
    const result = await work({ fence, signal: working.signal });
    if (loss) throw loss;
    return result;
  } catch (error) {
    throw loss ?? error;
  } finally {
    unlisten?.();
    done.abort();
    await release();
  }
}

/**
 * Renews a lock, and resolves once it is lost. It counts a TTL from when its request was sent, so
 * it gives up before the server does.
 */
async function keep(
  renew: (timeout: number) => Promise<boolean>,
  ttl: number,
  asked: number,
  signal: AbortSignal,
) {
  let [expires, pause] = [asked + ttl, ttl / 3];
  while (true) {
    await sleep(Math.max(0, Math.min(pause, expires - performance.now())), undefined, { signal });
    const now = performance.now();
    const renewed = now < expires && (await renew(expires - now).catch(() => undefined));
    signal.throwIfAborted();
    if (renewed === false) return;
    [expires, pause] = renewed ? [now + ttl, ttl / 3] : [expires, ttl / 10];
  }
}
