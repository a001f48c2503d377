/** A store for Keyv: `new Keyv({ store: new KeyvTallybox(client) })`. */

import { EventEmitter } from "node:events";
import type { KeyvStoreAdapter, StoredData } from "keyv";
import type { Client } from "./client.js";

/** `clear` walks every key in Redis, which can take far longer than other calls. */
const CLEAR_TIMEOUT = 300_000;

export class KeyvTallybox extends EventEmitter implements KeyvStoreAdapter {
  /** Keyv offers its iterator only to the dialects that it knows. */
  readonly opts = { dialect: "redis" };
  namespace: string | undefined;

  /** The client stays its owner's to close. */
  constructor(readonly client: Client) {
    super();
  }

  get<Value>(key: string) {
    return this.client.get(this.#prefix() + key) as Promise<StoredData<Value>>;
  }

  getMany<Value>(keys: string[]) {
    return this.client.getMany(this.#stored(keys)) as Promise<StoredData<Value | undefined>[]>;
  }

  /** For Keyv, no TTL means for ever, and one in the past means that the entry is gone. */
  async set(key: string, value: string, ttl?: number): Promise<void> {
    if (ttl && ttl < 0) await this.delete(key);
    else await this.client.set(this.#prefix() + key, value, { ttl: ttl || Infinity });
  }

  async delete(key: string): Promise<boolean> {
    return this.deleteMany([key]);
  }

  async deleteMany(keys: string[]): Promise<boolean> {
    return (await this.client.delete(this.#stored(keys))) > 0;
  }

  async clear(): Promise<void> {
    await this.client.rpc.removePrefix({ prefix: this.#prefix() }, { timeout: CLEAR_TIMEOUT });
  }

  async *iterator<Value>(
    namespace?: string,
  ): AsyncGenerator<(string | Awaited<Value> | undefined)[], void> {
    const prefix = this.#prefix(namespace);
    let pageToken = "";
    do {
      const { keys, nextPageToken } = await this.client.rpc.scan({ prefix, pageToken });
      // A call for each, since a page's values need not fit one reply.
      const values = await Promise.all(keys.map((key) => this.client.get(key)));
      for (const [index, key] of keys.entries()) {
        if (values[index] !== undefined) yield [key.slice(prefix.length), values[index]];
      }
      pageToken = nextPageToken;
    } while (pageToken);
  }

  /** So that `clear` leaves alone the counters, limits and other caches that share the client. */
  #prefix(namespace = this.namespace): string {
    return `keyv/${encodeURIComponent(namespace ?? "")}/`;
  }

  #stored(keys: string[]): string[] {
    return keys.map((key) => this.#prefix() + key);
  }
}
