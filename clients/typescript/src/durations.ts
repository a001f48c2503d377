/** Times are milliseconds for callers, and `Duration`s on the wire. */

import type { Duration } from "./gen/google/protobuf/duration.js";

export function toWire(milliseconds: number | undefined): Duration | undefined {
  if (milliseconds === undefined) return undefined;
  const seconds = BigInt(Math.trunc(milliseconds / 1000));
  return { seconds, nanos: Math.trunc((milliseconds % 1000) * 1e6) };
}

export function fromWire(duration: Duration | undefined): number {
  return duration ? Number(duration.seconds) * 1000 + duration.nanos / 1e6 : 0;
}

/** The fields of a request that say when its key expires. */
export function expiry(ttl: number | undefined): { ttl: Duration | undefined; noExpiry: boolean } {
  const noExpiry = ttl === Infinity;
  return { ttl: noExpiry ? undefined : toWire(ttl), noExpiry };
}
