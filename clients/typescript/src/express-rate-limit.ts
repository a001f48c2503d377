/** A store for express-rate-limit: `rateLimit({ store: new TallyboxStore(client, "api") })`. */

import type { ClientRateLimitInfo, Options, Store } from "express-rate-limit";
import type { Client } from "./client.js";
import { fromWire, toWire } from "./durations.js";

export class TallyboxStore implements Store {
  readonly prefix: string;
  #windowMs = 60_000;

  /** Stores of one `name` count together, in every process. Give each limit a name of its own. */
  constructor(
    readonly client: Client,
    name: string,
  ) {
    this.prefix = `express-rate-limit/${encodeURIComponent(name)}/`;
  }

  init({ windowMs }: Options): void {
    this.#windowMs = Math.ceil(windowMs);
  }

  async get(key: string): Promise<ClientRateLimitInfo | undefined> {
    const [{ found, value }, ttl] = await Promise.all([
      this.client.rpc.getInt({ key: this.prefix + key }),
      this.client.ttl(this.prefix + key),
    ]);
    return found && ttl !== undefined ? info(value, ttl) : undefined;
  }

  async increment(key: string): Promise<ClientRateLimitInfo> {
    const request = { key: this.prefix + key, window: toWire(this.#windowMs) };
    const { count, resetAfter } = await this.client.rpc.incrFixedWindow(request);
    return info(count, fromWire(resetAfter));
  }

  /** With `min`, a window that has ended meanwhile is not brought back below zero. */
  async decrement(key: string): Promise<void> {
    await this.client.rpc.incr({ key: this.prefix + key, by: -1, min: 0 });
  }

  async resetKey(key: string): Promise<void> {
    await this.client.delete(this.prefix + key);
  }

  async resetAll(): Promise<void> {
    await this.client.rpc.removePrefix({ prefix: this.prefix });
  }
}

function info(hits: bigint, resetAfter: number): ClientRateLimitInfo {
  return { totalHits: Number(hits), resetTime: new Date(Date.now() + resetAfter) };
}
