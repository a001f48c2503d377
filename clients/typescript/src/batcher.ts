/** Sends the calls of one turn of the event loop as one batch. */

import { BinaryReader, BinaryWriter } from "@bufbuild/protobuf/wire";
import { type Metadata, status } from "@grpc/grpc-js";
import type { Connection } from "./connection.js";
import { type Failure, type Reason, timedOut } from "./errors.js";
import type { Duration } from "./gen/google/protobuf/duration.js";
import { OperationError } from "./gen/index.tallybox.v1.js";
import type { Method } from "./methods.js";
import { Pipelines } from "./pipelines.js";

/** These keep a batch well under the server's default max_items and max_request_size. */
const MAX_OPERATIONS = 256;
const MAX_VALUE_SIZE = 16 << 10;
const MAX_BATCH_SIZE = 6 << 20;
/** A call may overrun its deadline by this much, which spares it a timer of its own. */
const DEADLINE_SLACK = 10;
/** The wire tag of `PipelineRequest.operations`. With no `id`, a response has only results. */
const OPERATIONS_TAG = 18;
/** A batch refused with one of these ran nothing, and perhaps for the fault of just one call. */
const REFUSALS = [status.INVALID_ARGUMENT, status.OUT_OF_RANGE, status.PERMISSION_DENIED];

/** One attempt of a call. It may be told of a failure after it has settled. */
export interface Attempt {
  readonly method: Method;
  readonly request: { wait?: Duration; value?: Uint8Array; text?: string };
  readonly deadline: number;
  /** Headers of its own, which belong to a whole RPC. */
  readonly headers: Metadata | undefined;
  readonly settled: boolean;
  rpc: { cancel(): void } | undefined;
  succeed(response: object): void;
  fail(failure: Failure): void;
}

export class Batcher {
  #queue: Attempt[] = [];

  readonly #pipelines: Pipelines;

  constructor(private readonly connection: Connection) {
    this.#pipelines = new Pipelines(connection);
  }

  send(call: Attempt): void {
    if (!fitsBatch(call)) this.#sendAlone(call);
    else if (this.#queue.push(call) === 1) setImmediate(this.#flush);
  }

  #flush = (): void => {
    const queue = this.#queue.filter((call) => !call.settled);
    this.#queue = [];
    for (let start = 0; start < queue.length; start += MAX_OPERATIONS) {
      const calls = queue.slice(start, start + MAX_OPERATIONS);
      const request = this.#pipelines.suits(calls.length) && !this.connection.closed && pack(calls);
      if (request) this.#sendBatch(calls, request);
      else calls.forEach(this.#sendAlone);
    }
  };

  #sendAlone = (call: Attempt): void => {
    if (this.connection.closed)
      call.fail({ code: status.CANCELLED, message: "the client is closed" });
    if (call.settled) return;
    const { path, requestType, responseType } = call.method;
    const headers = call.headers ?? this.connection.headers;
    try {
      const request = requestType.encode(call.request).finish();
      call.rpc = this.connection.send(
        path,
        request,
        call.deadline,
        headers,
        (...[failure, response]) =>
          failure ? call.fail(failure) : call.succeed(responseType.decode(response)),
      );
    } catch (error) {
      call.fail({ code: status.INVALID_ARGUMENT, reason: "INVALID_FIELD", message: String(error) });
    }
  };

  #sendBatch(calls: Attempt[], request: Uint8Array): void {
    const latest = calls.reduce((latest, call) => Math.max(latest, call.deadline), 0);
    const timers = calls
      .filter((call) => call.deadline < latest - DEADLINE_SLACK)
      .map((call) => setTimeout(() => call.fail(timedOut()), call.deadline - performance.now()));
    this.#pipelines.send(request, latest, (...[failure, response]) => {
      timers.forEach(clearTimeout);
      if (!failure) this.#deliver(calls, new BinaryReader(response));
      else if (REFUSALS.includes(failure.code)) calls.forEach(this.#sendAlone);
      else for (const call of calls) call.fail(failure);
    });
  }

  #deliver(calls: Attempt[], results: BinaryReader): void {
    for (const call of calls) {
      results.tag();
      const end = results.uint32() + results.pos;
      if (results.uint32() === call.method.operationTag) {
        call.succeed(call.method.responseType.decode(results, results.uint32()));
      } else {
        const { code, reason, message } = OperationError.decode(results, results.uint32());
        if (reason === "REPLY_TOO_LARGE") this.#sendAlone(call);
        else call.fail({ code, reason: reason as Reason, message });
      }
      results.pos = end;
    }
  }
}

/** An operation never waits, and a large one would hold up the others. */
function fitsBatch({ method, request, headers }: Attempt): boolean {
  if (headers || method.operationTag === undefined) return false;
  if (method.canWait) return request.wait?.seconds === 0n && request.wait.nanos === 0;
  return (request.value ?? request.text ?? "").length <= MAX_VALUE_SIZE;
}

/** A `PipelineRequest`, or nothing if the calls had better go alone. */
function pack(calls: Attempt[]): Uint8Array | undefined {
  const writer = new BinaryWriter();
  try {
    for (const { method, request } of calls) {
      writer.uint32(OPERATIONS_TAG).fork();
      writer.uint32(method.operationTag ?? 0).fork();
      method.requestType.encode(request, writer).join().join();
    }
  } catch {
    return undefined; // Alone, the call at fault hears why.
  }
  const request = writer.finish();
  return request.length <= MAX_BATCH_SIZE ? request : undefined;
}
