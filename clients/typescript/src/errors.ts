import { BinaryReader, WireType } from "@bufbuild/protobuf/wire";
import { type StatusObject, status } from "@grpc/grpc-js";
import type { ErrorReason } from "./gen/index.tallybox.v1.js";

/** Why a call failed, as `v1.ErrorReason` describes. */
export type Reason = Exclude<keyof typeof ErrorReason, "UNSPECIFIED" | "UNRECOGNIZED">;

/**
 * The failure of a call. After the code UNAVAILABLE it is safe to make the call again. After the
 * reason `OUTCOME_UNKNOWN` or `DEADLINE_EXCEEDED`, a write may have been applied.
 */
export class CallError extends Error {
  override name = "CallError";

  constructor(
    readonly code: status,
    /** Undefined if the failure came from the connection or a proxy. */
    readonly reason: Reason | undefined,
    message: string,
  ) {
    super(`${reason ?? status[code]}: ${message}`);
  }
}

/** Another caller's loader failed, and nobody may load the key for `retryAfter` milliseconds. */
export class LoadError extends Error {
  override name = "LoadError";

  constructor(
    readonly key: string,
    message: string,
    readonly retryAfter: number,
  ) {
    super(`another caller failed to load ${JSON.stringify(key)}: ${message}`);
  }
}

/** Others held the lock for the whole wait. */
export class LockBusyError extends Error {
  override name = "LockBusyError";
}

/** The lock could not be renewed in time, so another may hold it. */
export class LockLostError extends Error {
  override name = "LockLostError";
}

/** The failure of one attempt. It is no `Error`, so that a retry costs no stack trace. */
export interface Failure {
  code: status;
  reason?: Reason | undefined;
  message: string;
  /** The request may have reached the server, and no answer came. */
  lost?: boolean;
  /** How long the server asked to be left alone. Negative means for good. */
  pushback?: number;
}

export const timedOut = (message = "the deadline passed"): Failure => ({
  code: status.DEADLINE_EXCEEDED,
  reason: "DEADLINE_EXCEEDED",
  message,
});

export const toError = ({ code, reason, message }: Failure) => new CallError(code, reason, message);

const BROKEN = [status.UNAVAILABLE, status.INTERNAL, status.CANCELLED, status.UNKNOWN];
/** gRPC has no other way to say that it had no connection. Any other words count as a lost answer. */
const UNCONNECTED = /^(round_robin: )?No connection established|^Name resolution failed/;

export function fromGrpc({ code, details: message, metadata }: StatusObject): Failure {
  if (code === status.DEADLINE_EXCEEDED) return timedOut(message);
  const [details] = metadata.get("grpc-status-details-bin");
  // Status.details is field 3, Any.value is field 2, and ErrorInfo has the reason and the domain.
  const info = fieldsOf(details as Buffer | undefined, 3)
    .flatMap((any) => fieldsOf(any, 2))
    .find((info) => String(fieldsOf(info, 2)[0]) === "tallybox");
  const reason = fieldsOf(info, 1)[0]?.toString() as Reason | undefined;
  const lost = !reason && BROKEN.includes(code) && !UNCONNECTED.test(message);
  const pushback = Number(metadata.get("grpc-retry-pushback-ms")[0]) || 0;
  return { code: lost ? status.UNAVAILABLE : code, reason, message, lost, pushback };
}

/** The length-delimited fields of a message that have this number. */
function fieldsOf(message: Buffer | undefined, number: number): Buffer[] {
  const reader = new BinaryReader(message ?? Buffer.alloc(0));
  const fields = [];
  while (reader.pos < reader.len) {
    const [field, type] = reader.tag();
    if (field !== number || type !== WireType.LengthDelimited) reader.skip(type);
    else fields.push(Buffer.from(reader.bytes()));
  }
  return fields;
}

/** Whether there was no answer, as opposed to a refusal. */
export function isUnanswered(error: unknown): error is CallError {
  if (!(error instanceof CallError)) return false;
  const inDoubt = error.reason === "DEADLINE_EXCEEDED" || error.reason === "OUTCOME_UNKNOWN";
  return inDoubt || error.code === status.UNAVAILABLE;
}
