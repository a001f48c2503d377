/** Typed values, and loading a missing one just once. */

import { unlessAborted } from "./abort.js";
import type { Codec } from "./codecs.js";
import type { Commands } from "./commands.js";
import { fromWire, toWire } from "./durations.js";
import { LoadError, timedOut, toError } from "./errors.js";
import { Leases } from "./leases.js";
import type { CallOptions, Transport } from "./transport.js";

/** Times are milliseconds. */
export interface CacheOptions {
  /** How long an entry lives. The default is the namespace's. */
  ttl?: number;
  /** Shortens a loaded entry's TTL by a random time up to this. */
  jitter?: number;
  /** Has one caller reload, in the background, an entry with less TTL left than this. */
  refreshBefore?: number;
  /** How long a process that died while loading holds up the others. The default is 10 s. */
  leaseTtl?: number;
  /** How long to wait for other callers' loaders. The default is 30 s. */
  wait?: number;
  /** How long others get a loader's failure instead of loading. The default is 1 s; 0 is off. */
  failureTtl?: number;
}

export interface LoadOptions {
  /** What the entries depend on, for `invalidateTags`. */
  tags?: string[];
  /** Ends the wait or the load, and hands the load to another caller. */
  signal?: AbortSignal;
}

type Loader<T> = (keys: string[], signal: AbortSignal) => Promise<ReadonlyMap<string, T>>;

/**
 * Values of one type. An entry that does not decode, such as one from an older version of a
 * program, is reported, removed unless it has changed meanwhile, and read as a miss.
 */
export class Cache<T> {
  readonly #leaseTtl: number;

  constructor(
    private readonly commands: Commands,
    private readonly transport: Transport,
    private readonly codec: Codec<T>,
    private readonly options: CacheOptions,
  ) {
    this.#leaseTtl = options.leaseTtl ?? 10_000;
  }

  /** Reads a value, or `undefined` on a miss. */
  async get(key: string, options?: CallOptions): Promise<T | undefined> {
    return (await this.getMany([key], options)).get(key);
  }

  /** Reads several values, and leaves out those that are missing. */
  async getMany(keys: string[], options?: CallOptions): Promise<Map<string, T>> {
    const { results } = await this.commands.rpc.mGet({ keys }, options);
    const values = new Map<string, T>();
    for (const [index, key] of keys.entries()) {
      const stored = results[index]?.value;
      if (stored && !this.#decode(key, stored, values)) await this.#remove(key, stored);
    }
    return values;
  }

  set(key: string, value: T, options?: CallOptions): Promise<void> {
    return this.setMany([[key, value]], options);
  }

  /** Stores several values. If it fails, some of them may be stored. */
  async setMany(entries: Iterable<[string, T]>, options?: CallOptions): Promise<void> {
    await this.commands.setMany(this.#encode(entries), { ttl: this.options.ttl, ...options });
  }

  /**
   * Reads a key, and on a miss runs `load` and stores what it returns.
   *
   * Of all who miss together, in any process, one loads and the rest wait. If it fails, they get a
   * `LoadError`. If it is aborted, one of them takes over at once. A loaded value is returned even
   * if it cannot be stored, as when the key was deleted during the load.
   */
  async getOrLoad(key: string, load: (signal: AbortSignal) => Promise<T>, options?: LoadOptions) {
    const loadOne: Loader<T> = async (_, signal) => new Map([[key, await load(signal)]]);
    return (await this.getOrLoadMany([key], loadOne, options)).get(key) as T;
  }

  /**
   * `getOrLoad` for several keys. `load` gets the keys that fall to this caller, and may be called
   * again for others. A key that it leaves out is left out of the result.
   */
  async getOrLoadMany(keys: string[], load: Loader<T>, options: LoadOptions = {}) {
    // A plain read serves a hit at a fraction of the cost, but knows nothing of tags or of age.
    const plain = !options.tags?.length && this.options.refreshBefore === undefined;
    const values = plain ? await this.getMany(keys, options) : new Map<string, T>();
    let pending = [...new Set(keys)].filter((key) => !values.has(key));

    // A round loads all that it has leased before it returns. So nobody waits while holding a
    // lease, and two callers cannot wait for each other.
    let patience = this.options.wait ?? 30_000;
    while (pending.length > 0) {
      pending = await this.#round(pending, 0, load, options, values);
      if (pending.length === 0) break;
      if (patience <= 0) throw toError(timedOut("another caller is still loading the entry"));
      const started = performance.now();
      pending.unshift(
        ...(await this.#round(pending.splice(0, 1), patience, load, options, values)),
      );
      patience -= performance.now() - started;
    }
    return values;
  }

  /** Asks for each key once, loads those it gets a lease for, and returns those that others load. */
  async #round(
    keys: string[],
    wait: number,
    load: Loader<T>,
    options: LoadOptions,
    values: Map<string, T>,
  ) {
    const { rpc } = this.commands;
    const { tags, signal } = options;
    const [missing, stale] = [
      new Leases(rpc, this.transport.warn),
      new Leases(rpc, this.transport.warn),
    ];
    const terms = {
      tags,
      wait: toWire(wait),
      leaseTtl: toWire(this.#leaseTtl),
      refreshBefore: toWire(this.options.refreshBefore),
    };
    // Only a wait is aborted. A lookup is seen through, so that its lease can be given back.
    const limits = { timeout: wait + this.transport.timeout, signal: wait ? signal : undefined };
    const ask = async (key: string) => {
      const { found, value, lease, failure } = await rpc.getOrLease({ key, ...terms }, limits);
      if (found && !this.#decode(key, value, values)) await this.#remove(key, value);
      else if (lease) (found ? stale : missing).tokens.set(key, lease);
      else if (failure && !found)
        throw new LoadError(key, failure.message, fromWire(failure.retryAfter));
    };
    try {
      const failed = (await Promise.allSettled(keys.map(ask))).find(
        (one) => one.status === "rejected",
      );
      if (stale.tokens.size > 0) void this.#refresh(stale, load);
      if (failed) throw failed.reason;
      const pending = keys.filter((key) => !values.has(key) && !missing.tokens.has(key));
      if (missing.tokens.size > 0) {
        const loaded = await this.#loadAndFill(
          missing,
          load,
          signal ?? new AbortController().signal,
        );
        for (const [key, value] of loaded) values.set(key, value);
      }
      return pending;
    } finally {
      if (missing.tokens.size > 0) await missing.release();
    }
  }

  async #refresh(leases: Leases, load: Loader<T>): Promise<void> {
    const { refreshBefore = 0, wait = 30_000 } = this.options;
    await this.#loadAndFill(
      leases,
      load,
      AbortSignal.timeout(Math.ceil(refreshBefore + wait)),
    ).catch((error) => this.transport.warn("a refresh failed, so the stale value stands", error));
    await leases.release();
  }

  async #loadAndFill(leases: Leases, load: Loader<T>, signal: AbortSignal): Promise<[string, T][]> {
    const { ttl, jitter, failureTtl = 1000 } = this.options;
    const renewal = leases.keepAlive(this.#leaseTtl);
    let returned: ReadonlyMap<string, T>;
    try {
      returned = await unlessAborted(signal, () => load([...leases.tokens.keys()], signal));
    } catch (cause) {
      if (!signal.aborted && failureTtl > 0) await leases.release({ cause, ttl: failureTtl });
      throw cause;
    } finally {
      clearInterval(renewal);
    }
    const loaded = [...returned].filter(([key]) => leases.tokens.has(key));
    await leases.fill(this.#encode(loaded), ttl, jitter);
    return loaded;
  }

  #encode(entries: Iterable<[string, T]>): Map<string, Buffer> {
    return new Map(Array.from(entries, ([key, value]) => [key, this.codec.encode(value)]));
  }

  #decode(key: string, stored: Buffer, into: Map<string, T>): boolean {
    try {
      into.set(key, this.codec.decode(stored));
      return true;
    } catch {
      return false; // The cause is not reported, because it would quote the value.
    }
  }

  async #remove(key: string, stored: Buffer): Promise<void> {
    this.transport.warn(`removing the entry ${JSON.stringify(key)}, which does not decode`);
    await this.commands.rpc
      .del({ keys: [key], ifValue: stored })
      .catch((error) => this.transport.warn("could not remove the entry", error));
  }
}
