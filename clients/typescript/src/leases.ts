import { expiry, toWire } from "./durations.js";
import { CallError } from "./errors.js";
import type { CacheServiceDefinition } from "./gen/index.tallybox.v1.js";
import type { Stub } from "./stubs.js";
import type { Transport } from "./transport.js";

/** The server's limit on the message of a shared failure, in bytes. */
const MAX_FAILURE_SIZE = 1024;

/** The duty to load some keys. Each lease ends in a fill or a release. */
export class Leases {
  readonly tokens = new Map<string, string>();

  constructor(
    private readonly rpc: Stub<CacheServiceDefinition>,
    private readonly warn: Transport["warn"],
  ) {}

  /** Renews until the timer is cleared. A voided lease stays void, and its fill stores nothing. */
  keepAlive(ttl: number): NodeJS.Timeout {
    const renew = (key: string, lease: string) =>
      this.rpc.renewLease({ key, lease, leaseTtl: toWire(ttl) }, { timeout: ttl / 3 });
    return setInterval(() => this.#each("could not renew a lease", renew), ttl / 3).unref();
  }

  /**
   * Fails only on the caller's own mistake, such as a negative TTL. Anything else just leaves an
   * entry uncached, which is no reason to throw away what was loaded.
   */
  async fill(values: Map<string, Buffer>, ttl?: number, jitter?: number): Promise<void> {
    const terms = { ...expiry(ttl), jitter: toWire(jitter) };
    const error = await this.#each("could not store a loaded value", async (key, lease) => {
      if (!values.has(key)) return;
      await this.rpc.fill({ key, lease, value: values.get(key), ...terms });
      this.tokens.delete(key);
    });
    if (error instanceof CallError && error.reason === "INVALID_FIELD") throw error;
  }

  /** Gives up the leases that are left, and tells the waiters of a failure if there is one. */
  async release(shared?: { cause: unknown; ttl: number }): Promise<void> {
    const failure = shared && { message: describe(shared.cause), retryAfter: toWire(shared.ttl) };
    await this.#each("could not release a lease, which is left to run out", (key, lease) => {
      this.tokens.delete(key);
      return this.rpc.releaseLease({ key, lease, failure });
    });
  }

  /** Makes a call for every lease, and reports and returns the first failure. */
  async #each(what: string, call: (key: string, lease: string) => Promise<unknown>) {
    const results = await Promise.allSettled([...this.tokens].map((entry) => call(...entry)));
    const failed = results.find((result) => result.status === "rejected");
    if (failed) this.warn(what, failed.reason);
    return failed?.reason as unknown;
  }
}

function describe(cause: unknown): string {
  const message = Buffer.alloc(MAX_FAILURE_SIZE);
  return message.toString("utf8", 0, message.write(String(cause)));
}
