/** The client of Tallybox, a cache-and-counter service in front of Redis or Valkey. */

export type { Cache, CacheOptions, LoadOptions } from "./cache.js";
export { Client } from "./client.js";
export { bytes, type Codec, json, text } from "./codecs.js";
export type { IncrOptions, SetOptions } from "./commands.js";
export type { ClientOptions } from "./connection.js";
export { CallError, LoadError, LockBusyError, LockLostError, type Reason } from "./errors.js";
export * as v1 from "./gen/index.tallybox.v1.js";
export {
  type Charge,
  type Decision,
  fixedWindow,
  type Limiter,
  type LimiterOptions,
  type Reservation,
  type RuleStatus,
  slidingWindow,
  tokenBucket,
} from "./limiter.js";
export type { Lock, LockOptions } from "./lock.js";
export type { CallOptions } from "./transport.js";
