/** Text, bytes, TTLs, counters and tags. */

import { expiry, fromWire, toWire } from "./durations.js";
import { type CacheServiceDefinition, TTLState } from "./gen/index.tallybox.v1.js";
import { cacheMethods } from "./methods.js";
import { type Stub, stubOf } from "./stubs.js";
import type { CallOptions, Transport } from "./transport.js";

export interface SetOptions extends CallOptions {
  /** In milliseconds. `Infinity` keeps the key for ever. The default is the namespace's. */
  ttl?: number | undefined;
}

export interface IncrOptions<Amount> extends CallOptions {
  /** The default is 1. With a bigint the count is one too, exact over the whole int64 range. */
  by?: Amount;
  /** In milliseconds. It goes to a counter that has no TTL. */
  ttl?: number | undefined;
}

export class Commands {
  /** Every RPC as a method, with this client's batching, retries and errors. */
  readonly rpc: Stub<CacheServiceDefinition>;

  constructor(protected readonly transport: Transport) {
    this.rpc = stubOf<CacheServiceDefinition>(transport, cacheMethods);
  }

  /** Reads a value as text, or `undefined` on a miss. `cache(bytes)` reads any value. */
  get(key: string, options?: CallOptions): Promise<string | undefined> {
    const reply = this.transport.call(cacheMethods.get, { key, asText: true }, options);
    return reply.then(({ text }) => text);
  }

  /** Reads several values as text, with one result for each key. */
  async getMany(keys: string[], options?: CallOptions): Promise<(string | undefined)[]> {
    const { results } = await this.rpc.mGet({ keys, asText: true }, options);
    return results.map(({ text }) => text);
  }

  async set(key: string, value: string | Buffer, options?: SetOptions): Promise<void> {
    const data = typeof value === "string" ? { text: value } : { value };
    await this.rpc.set({ key, ...data, ...expiry(options?.ttl) }, options);
  }

  /** Stores several values. If it fails, some of them may be stored. */
  async setMany(entries: Iterable<[string, string | Buffer]>, options?: SetOptions): Promise<void> {
    await Promise.all(Array.from(entries, ([key, value]) => this.set(key, value, options)));
  }

  /** Removes keys of any type, and returns how many there were. */
  async delete(keys: string | string[], options?: CallOptions): Promise<number> {
    return Number((await this.rpc.del({ keys: [keys].flat() }, options)).deleted);
  }

  /** Gives a key a new TTL, which may be `Infinity`, and tells whether the key exists. */
  async expire(key: string, ttl: number, options?: CallOptions): Promise<boolean> {
    return (await this.rpc.expire({ key, ...expiry(ttl) }, options)).applied;
  }

  /** The milliseconds that a key has left, `Infinity`, or `undefined` if it is missing. */
  async ttl(key: string, options?: CallOptions): Promise<number | undefined> {
    const { state, ttl } = await this.transport.call(cacheMethods.tTL, { key }, options);
    if (state === TTLState.MISSING) return undefined;
    return state === TTLState.NO_EXPIRY ? Infinity : fromWire(ttl);
  }

  /** Adds to a counter, exactly once, and returns the new count. */
  incr(key: string, options?: IncrOptions<number>): Promise<number>;
  incr(key: string, options: IncrOptions<bigint> & { by: bigint }): Promise<bigint>;
  async incr(key: string, options?: IncrOptions<number | bigint>): Promise<number | bigint> {
    const by = options?.by === undefined ? undefined : BigInt(options.by);
    const request = { key, by, ttl: toWire(options?.ttl), requestId: "", requestIdTtl: undefined };
    const { value } = await this.transport.call(cacheMethods.incr, request, options);
    if (typeof options?.by === "bigint") return value;
    if (Number.isSafeInteger(Number(value))) return Number(value);
    throw new RangeError(`the count is now ${value}, which needs a bigint as "by"`);
  }

  /** Removes the entries that were loaded under any of the tags, and returns how many. */
  async invalidateTags(tags: string | string[], options?: CallOptions): Promise<number> {
    return Number((await this.rpc.invalidateTags({ tags: [tags].flat() }, options)).deleted);
  }
}
