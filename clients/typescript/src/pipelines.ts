/**
 * Sends batches on Pipeline streams, since in Node.js a message costs a fraction of what an RPC does.
 *
 * A stream carries one batch at a time, and another is opened if all are busy. So a slow batch holds
 * up no other, and the failure of a stream is the failure of just that batch.
 */

import { type ClientDuplexStream, type StatusObject, status } from "@grpc/grpc-js";
import { asBuffer, type Connection, type Done } from "./connection.js";
import { fromGrpc, timedOut } from "./errors.js";
import { cacheMethods } from "./methods.js";

/** An open stream keeps the process alive, so an idle one is soon ended. */
const MAX_IDLE = 50;
/** New streams spread over the replicas, and let a connection that the server has retired close. */
const MAX_AGE = 1000;

class Stream {
  readonly #opened = performance.now();
  readonly #grpc: ClientDuplexStream<Buffer, Buffer>;
  readonly #idleTimer = setTimeout(() => this.idle.has(this) && this.#end(), MAX_IDLE);
  #deadlineTimer: NodeJS.Timeout | undefined;
  #done: Done | undefined;

  constructor(
    connection: Connection,
    private readonly idle: Set<Stream>,
  ) {
    this.#grpc = connection.open(cacheMethods.pipeline.path);
    this.#grpc.on("data", (response) => this.#answered(response));
    this.#grpc.on("error", (ending: StatusObject) => this.#ended(ending));
    this.#grpc.on("status", (ending) => {
      // An answer may still be in the stream's buffer, ahead of the end.
      if (ending.code === status.OK)
        setImmediate(() => this.#ended({ ...ending, code: status.UNAVAILABLE }));
    });
  }

  send(request: Uint8Array, deadline: number, done: Done): void {
    this.idle.delete(this);
    this.#done = done;
    this.#deadlineTimer = setTimeout(
      () => {
        this.#finish()?.(timedOut());
        this.#grpc.cancel();
      },
      Math.max(0, Math.ceil(deadline - performance.now())),
    );
    this.#grpc.write(asBuffer(request));
  }

  #answered(response: Buffer): void {
    const done = this.#finish();
    if (!done || performance.now() - this.#opened > MAX_AGE) {
      this.#end();
    } else {
      this.idle.add(this);
      this.#idleTimer.refresh();
    }
    done?.(undefined, response);
  }

  #ended(ending: StatusObject): void {
    this.idle.delete(this);
    this.#finish()?.(fromGrpc(ending));
  }

  #finish(): Done | undefined {
    const done = this.#done;
    this.#done = undefined;
    clearTimeout(this.#deadlineTimer);
    return done;
  }

  #end(): void {
    this.idle.delete(this);
    this.#grpc.end();
  }
}

export class Pipelines {
  readonly #idle = new Set<Stream>();
  #lastDeparture = -Infinity;

  constructor(private readonly connection: Connection) {}

  /** Notes that calls are about to leave. One call after a quiet spell is not worth a stream. */
  suits(calls: number): boolean {
    const previous = this.#lastDeparture;
    this.#lastDeparture = performance.now();
    return calls > 1 || this.#idle.size > 0 || this.#lastDeparture - previous < MAX_IDLE;
  }

  /** Sends a `PipelineRequest`. `deadline` is on the clock of `performance.now`. */
  send(request: Uint8Array, deadline: number, done: Done): void {
    const [idle] = this.#idle;
    (idle ?? new Stream(this.connection, this.#idle)).send(request, deadline, done);
  }
}
