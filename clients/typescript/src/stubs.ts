/** Every RPC as a method, which takes any part of its generated request. */

import type { ClientDuplexStream, ClientReadableStream } from "@grpc/grpc-js";
import { asBuffer } from "./connection.js";
import type { Method } from "./methods.js";
import type { CallOptions, Transport } from "./transport.js";

type Partly<Rpc> = Rpc extends { requestType: { fromPartial(request: infer Part): unknown } }
  ? Part
  : never;
type Answer<Rpc> = Rpc extends { responseType: { create(): infer Response } } ? Response : never;

export type Stub<Service extends { methods: object }> = {
  [Name in keyof Service["methods"]]: StubMethod<Service["methods"][Name]>;
};

type StubMethod<Rpc> = Rpc extends { requestStream: true }
  ? () => ClientDuplexStream<Partly<Rpc>, Answer<Rpc>>
  : Rpc extends { responseStream: true }
    ? (request: Partly<Rpc>) => ClientReadableStream<Answer<Rpc>>
    : (request: Partly<Rpc>, options?: CallOptions) => Promise<Answer<Rpc>>;

export function stubOf<Service extends { methods: object }>(
  transport: Transport,
  methods: Record<keyof Service["methods"], Method>,
): Stub<Service> {
  const { grpc, headers } = transport.connection;
  const bind = (method: Method) => {
    const { path, requestType, responseType } = method;
    const encode = (part: object) =>
      asBuffer(requestType.encode(requestType.create(part)).finish());
    const decode = (bytes: Buffer) => responseType.decode(bytes);
    if (method.requestStream)
      return () => grpc.makeBidiStreamRequest(path, encode, decode, headers);
    if (method.responseStream) {
      return (part: object) => grpc.makeServerStreamRequest(path, encode, decode, part, headers);
    }
    return async (part: object, options?: CallOptions) =>
      transport.call(method, requestType.create(part), options);
  };
  const entries = Object.entries<Method>(methods).map(([name, method]) => [name, bind(method)]);
  return Object.fromEntries(entries);
}
