/** The gRPC channel, and what goes with every call on it. */

import {
  type ChannelCredentials,
  type ChannelOptions,
  type ClientDuplexStream,
  credentials,
  Client as GrpcClient,
  Metadata,
} from "@grpc/grpc-js";
import { type Failure, fromGrpc } from "./errors.js";

export interface ClientOptions {
  /** Holds every key. The default is the server's choice. */
  namespace?: string;
  /** The credential, if the server asks for one. */
  token?: string;
  /** Turns TLS on. `true` trusts the usual roots. Otherwise give PEM, or gRPC's own credentials. */
  tls?: boolean | { ca?: Buffer; cert?: Buffer; key?: Buffer } | ChannelCredentials;
  /** Bounds a call and its retries, in milliseconds. The default is 5000. */
  timeout?: number;
  /** Hears of failures that no call returns. The default is `console.warn`. */
  onWarning?: (message: string, cause?: unknown) => void;
  /** Go to the gRPC channel, over the client's own. */
  channelOptions?: ChannelOptions;
}

const CHANNEL_OPTIONS: ChannelOptions = {
  "grpc.service_config": JSON.stringify({ loadBalancingConfig: [{ round_robin: {} }] }),
  // gRPC's own pauses grow to two minutes, which would outlast the outage that caused them.
  "grpc.initial_reconnect_backoff_ms": 50,
  "grpc.max_reconnect_backoff_ms": 1000,
  "grpc.keepalive_time_ms": 30_000,
  // The server's max_reply_size is the limit.
  "grpc.max_receive_message_length": -1,
  "grpc.enable_channelz": 0,
  "grpc.use_local_subchannel_pool": 1,
};

export type Done = (...outcome: [Failure] | [undefined, Buffer]) => void;

const asIs = (bytes: Buffer) => bytes;

export const asBuffer = (bytes: Uint8Array) =>
  Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);

export class Connection {
  readonly grpc: GrpcClient;
  readonly headers = new Metadata();
  closed = false;

  constructor(address: string, { namespace, token, tls, channelOptions }: ClientOptions) {
    if (namespace) this.headers.set("tallybox-namespace", namespace);
    if (token) this.headers.set("authorization", `Bearer ${token}`);
    this.grpc = new GrpcClient(address, security(tls), { ...CHANNEL_OPTIONS, ...channelOptions });
  }

  close(): void {
    this.closed = true;
    this.grpc.close();
  }

  /** `deadline` is on the clock of `performance.now`. Returns what cancels the call. */
  send(path: string, request: Uint8Array, deadline: number, headers: Metadata, done: Done) {
    const options = { deadline: Math.ceil(Date.now() + deadline - performance.now()) };
    const body = asBuffer(request);
    return this.grpc.makeUnaryRequest(
      path,
      asIs,
      asIs,
      body,
      headers,
      options,
      (error, response) => (error ? done(fromGrpc(error)) : done(undefined, response as Buffer)),
    );
  }

  open(path: string): ClientDuplexStream<Buffer, Buffer> {
    return this.grpc.makeBidiStreamRequest(path, asIs, asIs, this.headers);
  }
}

function security(tls: ClientOptions["tls"]): ChannelCredentials {
  if (!tls) return credentials.createInsecure();
  if (tls === true) return credentials.createSsl();
  return "compose" in tls ? tls : credentials.createSsl(tls.ca, tls.key, tls.cert);
}
