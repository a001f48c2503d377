/** Measures the TypeScript client beside ioredis, as clients/bench.py describes. */

import { credentials, Client as GrpcClient } from "@grpc/grpc-js";
import { Redis } from "ioredis";
import { RateLimiterRedis } from "rate-limiter-flexible";
import { asBuffer } from "../src/connection.js";
import { Client, fixedWindow, v1 } from "../src/index.js";

const [IN_FLIGHT, KEY_COUNT, ALLOWANCE] = [64, 1000, 1_000_000];
const [tallybox = "", redis, warmUp, duration] = process.argv.slice(2);

/** Spelled as Redis has them, so that the client and the library read the same ones. */
const keys = (kind: string) => Array.from({ length: KEY_COUNT }, (_, i) => `default:${kind}:${i}`);

async function measure(
  name: string,
  callers: number,
  kind: string,
  operation: (key: string) => Promise<unknown>,
) {
  const names = keys(kind);
  const run = async (seconds: number) => {
    let [done, running] = [0, true];
    setTimeout(() => {
      running = false;
    }, seconds * 1000);
    const call = async () => {
      while (running) await operation(names[done++ % KEY_COUNT] ?? "");
    };
    await Promise.all(Array.from({ length: callers }, call));
    return done;
  };
  await run(Number(warmUp));
  const [started, cpuBefore] = [performance.now(), process.cpuUsage()];
  const operations = await run(Number(duration));
  const { user, system } = process.cpuUsage(cpuBefore);
  console.log(
    `${name} ${operations} ${(performance.now() - started) / 1000} ${(user + system) / 1e6}`,
  );
}

const stub = new GrpcClient(tallybox, credentials.createInsecure());
const stubGet = (key: string) =>
  new Promise((resolve, reject) => {
    stub.makeUnaryRequest(
      "/tallybox.v1.CacheService/Get",
      (request: v1.GetRequest) => asBuffer(v1.GetRequest.encode(request).finish()),
      (response) => v1.GetResponse.decode(response),
      { key, asText: true },
      { deadline: Date.now() + 5000 },
      (error, response) => (error ? reject(error) : resolve(response)),
    );
  });

const client = new Client(tallybox);
const library = new Redis(`redis://${redis}`);
const limiter = client.limiter({ rules: [fixedWindow(ALLOWANCE, 3_600_000)] });
const libraryLimiter = new RateLimiterRedis({
  storeClient: library,
  points: ALLOWANCE,
  duration: 3600,
});
await client.setMany(keys("value").map((key) => [key, "x".repeat(100)]));

await measure("get/client", IN_FLIGHT, "value", (key) => client.get(key));
await measure("get/library", IN_FLIGHT, "value", (key) => library.get(key));
await measure("incr/client", IN_FLIGHT, "count", (key) => client.incr(key));
await measure("incr/library", IN_FLIGHT, "count", (key) => library.incr(key));
await measure("limit/client", IN_FLIGHT, "node", (key) => limiter.allow(key));
await measure("limit/library", IN_FLIGHT, "node", (key) => libraryLimiter.consume(key));
await measure("lone/client", 1, "value", (key) => client.get(key));
await measure("lone/library", 1, "value", (key) => library.get(key));
await measure("lone/stub", 1, "value", stubGet);
library.disconnect();
