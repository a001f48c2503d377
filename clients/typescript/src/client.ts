import { Cache, type CacheOptions } from "./cache.js";
import type { Codec } from "./codecs.js";
import { Commands } from "./commands.js";
import type { ClientOptions } from "./connection.js";
import type { AdminServiceDefinition } from "./gen/index.tallybox.v1.js";
import { Limiter, type LimiterOptions } from "./limiter.js";
import { type Lock, type LockOptions, withLock } from "./lock.js";
import { adminMethods } from "./methods.js";
import { type Stub, stubOf } from "./stubs.js";
import { Transport } from "./transport.js";

/**
 * Make one and keep it: the first call connects, and a connection that breaks is replaced.
 * Concurrent calls travel together, and may apply in any order. Times are milliseconds.
 */
export class Client extends Commands {
  readonly admin: Stub<AdminServiceDefinition>;

  /** `address` is `host:port` or `unix:///path`. Calls are spread over a host's addresses. */
  constructor(address = "localhost:50051", options: ClientOptions = {}) {
    super(new Transport(address, options));
    this.admin = stubOf<AdminServiceDefinition>(this.transport, adminMethods);
  }

  /** A view of the keys as typed values: `text`, `bytes` or `json<T>()`. */
  cache<T>(codec: Codec<T>, options: CacheOptions = {}): Cache<T> {
    return new Cache(this, this.transport, codec, options);
  }

  limiter(options: LimiterOptions): Limiter {
    return new Limiter(this.transport, options);
  }

  /**
   * Runs `work` while it holds a lock, which it renews, and releases at the end. It rejects with a
   * `LockBusyError` if others hold the lock. If the lock is lost, the lock's signal aborts, and it
   * rejects with a `LockLostError`.
   */
  withLock<T>(
    key: string,
    work: (lock: Lock) => Promise<T>,
    options: LockOptions = {},
  ): Promise<T> {
    return withLock(this.rpc, this.transport, key, work, options);
  }

  /** Takes no more calls. An idle client does not keep the process alive, closed or not. */
  close(): void {
    this.transport.connection.close();
  }
}
