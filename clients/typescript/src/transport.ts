/** Gives each call its deadline, span, request id and retries. */

import { randomBytes } from "node:crypto";
import { type Metadata, status } from "@grpc/grpc-js";
import { context, SpanKind, SpanStatusCode, TraceFlags, trace } from "@opentelemetry/api";
import { onAbort } from "./abort.js";
import { type Attempt, Batcher } from "./batcher.js";
import { type ClientOptions, Connection } from "./connection.js";
import { CallError, type Failure, toError } from "./errors.js";
import type { Duration } from "./gen/google/protobuf/duration.js";
import type { Method } from "./methods.js";

const RETRIES = 4;
const FIRST_PAUSE = 50;
/** Keeps a request id this many seconds past its deadline, for an attempt that Redis runs late. */
const ID_MARGIN = 5;
/** Node.js fires a longer timer at once. */
const MAX_TIMEOUT = 2 ** 31 - 1;

export interface CallOptions {
  /** Bounds the call and its retries, in milliseconds, in place of the client's `timeout`. */
  timeout?: number | undefined;
  /** Rejects the call with the signal's reason. A write may still be applied. */
  signal?: AbortSignal | undefined;
}

type Request = Attempt["request"] & { requestId?: string; requestIdTtl?: Duration };

export class Transport {
  readonly connection: Connection;
  readonly timeout: number;
  readonly warn: (message: string, cause?: unknown) => void;
  readonly #batcher: Batcher;
  readonly #idPrefix = randomBytes(12).toString("base64url");
  #lastId = 0;

  constructor(address: string, options: ClientOptions) {
    this.connection = new Connection(address, options);
    this.timeout = options.timeout ?? 5000;
    this.warn =
      options.onWarning ?? ((what, cause) => console.warn(`tallybox: ${what}`, cause ?? ""));
    this.#batcher = new Batcher(this.connection);
  }

  /** May write a request id into the request. */
  call<In extends object, Out>(method: Method<In, Out>, request: In, options?: CallOptions) {
    const sampled = (trace.getActiveSpan()?.spanContext().traceFlags ?? 0) & TraceFlags.SAMPLED;
    const rpc = method as Method<object, Out> as Method;
    const response = sampled
      ? this.#trace(rpc, request, options)
      : this.#start(rpc, request, options);
    return response as Promise<Out>;
  }

  async #trace(method: Method, request: Request, options: CallOptions | undefined) {
    const name = method.path.slice(1);
    const attributes = { "rpc.system.name": "grpc", "rpc.method": name };
    const tracer = trace.getTracer("tallybox");
    const span = tracer.startSpan(name, { kind: SpanKind.CLIENT, attributes });
    const { traceId, spanId, traceFlags, traceState } = span.spanContext();
    const headers = this.connection.headers.clone();
    headers.set("traceparent", `00-${traceId}-${spanId}-0${traceFlags & TraceFlags.SAMPLED}`);
    if (traceState) headers.set("tracestate", traceState.serialize());
    try {
      const within = trace.setSpan(context.active(), span);
      return await context.with(within, () => this.#start(method, request, options, headers));
    } catch (error) {
      // The name alone, because a message may quote a key.
      const type = error instanceof CallError ? (error.reason ?? status[error.code]) : "CANCELLED";
      span
        .setAttribute("error.type", type)
        .setStatus({ code: SpanStatusCode.ERROR, message: type });
      throw error;
    } finally {
      span.end();
    }
  }

  #start(method: Method, request: Request, options: CallOptions | undefined, headers?: Metadata) {
    return new Promise<object>((resolve, reject) => {
      options?.signal?.throwIfAborted();
      const timeout = Math.min(options?.timeout ?? this.timeout, MAX_TIMEOUT);
      const ownId = method.takesId && !request.requestId;
      if (ownId) {
        request.requestId = this.#idPrefix + ++this.#lastId;
        request.requestIdTtl = {
          seconds: BigInt(Math.max(0, Math.ceil(timeout / 1000)) + ID_MARGIN),
          nanos: 0,
        };
      }
      const deadline = performance.now() + timeout;
      const call = new Call(
        this.#batcher,
        method,
        request,
        deadline,
        headers,
        ownId,
        resolve,
        reject,
      );
      if (options?.signal) call.abortOn(options.signal);
      this.#batcher.send(call);
    });
  }
}

/** A call and its attempts. It is driven by callbacks, since promises would double its cost. */
class Call implements Attempt {
  settled = false;
  rpc: { cancel(): void } | undefined;
  private retries = 0;
  /** A write may have been applied, which a new call would apply again. */
  private inDoubt = false;
  private unlisten: (() => void) | undefined;

  constructor(
    private readonly batcher: Batcher,
    readonly method: Method,
    readonly request: Request,
    readonly deadline: number,
    readonly headers: Metadata | undefined,
    private readonly ownId: boolean,
    private readonly resolve: (response: object) => void,
    private readonly reject: (error: unknown) => void,
  ) {}

  abortOn(signal: AbortSignal): void {
    this.unlisten = onAbort(signal, () => {
      this.settle();
      this.reject(signal.reason);
      this.rpc?.cancel();
    });
  }

  succeed(response: object): void {
    this.settle();
    this.resolve(response);
  }

  fail(failure: Failure): void {
    if (this.settled) return;
    const passing = failure.code === status.UNAVAILABLE;
    if (passing && this.retry(failure)) return;
    this.settle();
    const unknown = { ...failure, code: status.UNKNOWN, reason: "OUTCOME_UNKNOWN" as const };
    this.reject(toError(passing && this.inDoubt ? unknown : failure));
  }

  private retry({ lost = false, reason, pushback = 0 }: Failure): boolean {
    const repeatable = this.method.harmless || this.method.takesId;
    this.inDoubt ||= lost && (this.ownId || !repeatable);
    // Given an id, the server says this also when Redis's reply was lost.
    this.inDoubt ||= this.ownId && reason === "REDIS_UNAVAILABLE";
    if ((this.inDoubt && !repeatable) || this.retries === RETRIES || pushback < 0) return false;
    const pause = Math.max(FIRST_PAUSE << this.retries++, pushback) * (1 + Math.random() / 2);
    if (performance.now() + pause >= this.deadline) return false;
    setTimeout(() => this.batcher.send(this), pause);
    return true;
  }

  private settle(): void {
    this.settled = true;
    this.unlisten?.();
  }
}
