/** Runs the commands of clients/conformance through the TypeScript client. */

import { readFileSync } from "node:fs";
import { createInterface } from "node:readline";
import { status } from "@grpc/grpc-js";
import { context, propagation } from "@opentelemetry/api";
import { NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { bytes, CallError, Client, type Codec, fixedWindow, json, text } from "../src/index.js";

// biome-ignore lint/suspicious/noExplicitAny: the scenarios give each command its own fields
type Command = Record<string, any>;

const FAILURES: Record<string, string> = {
  AbortError: "CANCELLED",
  LoaderError: "LOADER",
  LoadError: "LOAD_FAILED",
  LockBusyError: "LOCK_BUSY",
  LockLostError: "LOCK_LOST",
};
const ofType = (type: string) =>
  json((parsed) => {
    if (typeof parsed !== type) throw new TypeError(`expected a ${type}`);
    return parsed;
  });
const CODECS: Record<string, Codec<unknown>> = {
  text,
  bytes: {
    encode: (value: string) => bytes.encode(Buffer.from(value, "base64")),
    decode: (stored) => bytes.decode(stored).toString("base64"),
  },
  integer: ofType("number"),
  record: ofType("object"),
};

let client: Client;
const resumes = new Map<number, (resume: Command) => void>();
const cancellers = new Map<number, AbortController>();

const say = ({ id }: Command, message: object) => console.log(JSON.stringify({ id, ...message }));

function pause(
  command: Command,
  running: unknown,
  signal: AbortSignal,
): Promise<Map<string, string>> {
  say(command, { running });
  return new Promise((resolve, reject) => {
    signal.onabort = () => reject(signal.reason);
    resumes.set(command.id, ({ error, values = {} }) =>
      error
        ? reject(Object.assign(new Error("é".repeat(2000)), { name: "LoaderError" }))
        : resolve(new Map(Object.entries(values))),
    );
  });
}

async function limit({
  do: action,
  key,
  limit,
  policy,
  timeout,
  fallback,
  cost,
  subkey,
  peek,
  settle,
}: Command) {
  const rules = policy ? [] : [fixedWindow(limit, 3_600_000)];
  const limiter = client.limiter({ rules, policy, timeout, whenUnreachable: fallback });
  if (action === "reserve") {
    const reservation = await limiter.reserve(key, { cost, subkey });
    return { allowed: reservation.allowed, settled: await reservation.settle({ cost: settle }) };
  }
  const decision = await limiter[peek ? "peek" : "allow"](key, { cost, subkey });
  return { allowed: decision.allowed, remaining: decision.rules[0]?.remaining ?? null };
}

async function perform(command: Command, signal: AbortSignal): Promise<unknown> {
  const { key, keys, tags, wait, timeout } = command;
  const ttl = command.ttl === "forever" ? Infinity : command.ttl;
  const cache = () =>
    client.cache(CODECS[command.type] ?? text, {
      ttl,
      wait,
      leaseTtl: command.lease_ttl,
      refreshBefore: command.refresh_before,
      failureTtl: command.failure_ttl,
    });
  switch (command.do) {
    case "connect": {
      client?.close();
      const { address, namespace, token, ca } = command;
      client = new Client(address, {
        namespace,
        token,
        timeout,
        tls: ca && { ca: readFileSync(ca) },
      });
      return;
    }
    case "resume":
      return resumes.get(command.target)?.(command);
    case "cancel":
      return cancellers.get(command.target)?.abort();
    case "get":
      return command.type ? cache().get(key) : client.get(key);
    case "get_many":
      return Object.fromEntries(await cache().getMany(keys));
    case "set":
      return cache().set(key, command.value);
    case "set_many":
      return client.setMany(Object.entries(command.values), { ttl });
    case "delete":
      return client.delete(keys);
    case "expire":
      return client.expire(key, ttl);
    case "ttl":
      return client.ttl(key).then((ttl) => (ttl === Infinity ? "forever" : ttl));
    case "incr":
      return client.incr(key, { by: command.by, ttl, timeout, signal });
    case "zincr_by":
      return (await client.rpc.zIncrBy({ key, member: "ada" })).score;
    case "invalidate":
      return client.invalidateTags(tags);
    case "limit":
    case "reserve":
      return limit(command);
    case "load": {
      const load = async (signal: AbortSignal) => (await pause(command, [key], signal)).get(key);
      return cache().getOrLoad(key, load, { tags, signal });
    }
    case "load_many": {
      const load = (keys: string[], signal: AbortSignal) => pause(command, keys, signal);
      return Object.fromEntries(await cache().getOrLoadMany(keys, load, { tags, signal }));
    }
    case "lock":
      await client.withLock(key, (lock) => pause(command, String(lock.fence), lock.signal), {
        ttl,
        wait,
        limit: command.limit,
        signal,
      });
      return;
    default:
      throw new Error("unknown command");
  }
}

function nameOf(error: Error): string {
  if (error instanceof CallError) return error.reason ?? status[error.code];
  return FAILURES[error.name] ?? String(error.stack);
}

new NodeTracerProvider().register();
for await (const line of createInterface(process.stdin)) {
  for (const command of JSON.parse(line) as Command[]) {
    const canceller = new AbortController();
    cancellers.set(command.id, canceller);
    const parent = propagation.extract(context.active(), { traceparent: command.parent });
    context.with(parent, perform, undefined, command, canceller.signal).then(
      (result) => say(command, { gives: result ?? null }),
      (error) => say(command, { fails: nameOf(error) }),
    );
  }
}
