/** What the generated definitions say of each RPC, so that a new one needs no code here. */

import { BinaryReader, type BinaryWriter } from "@bufbuild/protobuf/wire";
import {
  AdminServiceDefinition,
  CacheServiceDefinition,
  Operation,
} from "./gen/index.tallybox.v1.js";

/** The RPCs that need no request id to be safe to run twice. */
const HARMLESS = [
  ...["Get", "MGet", "TTL", "Inspect", "Scan", "GetInt", "InspectRateLimit", "ZRank", "ZCard"],
  ...["ZRange", "ZRangeByScore", "HGet", "HGetAll", "GetOrLease", "RenewLease", "Acquire"],
  ...["Status", "Top"],
];

export interface MessageType<T> {
  encode(message: T, writer?: BinaryWriter): BinaryWriter;
  decode(input: BinaryReader | Uint8Array, length?: number): T;
  create(base?: object): T;
}

interface Definition<Request = object, Response = object> {
  name: string;
  requestType: MessageType<Request>;
  responseType: MessageType<Response>;
  requestStream: boolean;
  responseStream: boolean;
}

export interface Method<Request = object, Response = object> extends Definition<Request, Response> {
  path: string;
  /** The wire tag of its case in an `Operation` and an `OperationResult`, if it has one. */
  operationTag: number | undefined;
  harmless: boolean;
  takesId: boolean;
  canWait: boolean;
}

type MethodsOf<Definitions> = {
  [Name in keyof Definitions]: Definitions[Name] extends Definition<infer Request, infer Response>
    ? Method<Request, Response>
    : never;
};

function operationTag({ name, requestType }: Definition): number | undefined {
  const wanted = name === "Del" ? "delete" : name.toLowerCase();
  const field = Object.keys(Operation.create()).find((field) => field.toLowerCase() === wanted);
  if (!field) return undefined;
  return new BinaryReader(Operation.encode({ [field]: requestType.create() }).finish()).uint32();
}

function methodsOf<Definitions extends Record<string, Definition>>(service: {
  fullName: string;
  methods: Definitions;
}): MethodsOf<Definitions> {
  const describe = (definition: Definition): Method => ({
    ...definition,
    path: `/${service.fullName}/${definition.name}`,
    operationTag: operationTag(definition),
    harmless: HARMLESS.includes(definition.name),
    takesId: "requestId" in definition.requestType.create(),
    canWait: "wait" in definition.requestType.create(),
  });
  const entries = Object.entries(service.methods).map(([name, rpc]) => [name, describe(rpc)]);
  return Object.fromEntries(entries);
}

export const cacheMethods = methodsOf(CacheServiceDefinition);
export const adminMethods = methodsOf(AdminServiceDefinition);
