import { once } from "node:events";
import type { AddressInfo } from "node:net";
import express from "express";
import { type Options, rateLimit } from "express-rate-limit";
import { expect, onTestFinished, test, vi } from "vitest";
import { TallyboxStore } from "../src/express-rate-limit.js";
import { connect } from "./support.js";

const HOUR = 3_600_000;

/** Starts an app that answers with the status that its path names. */
async function serve(options: Partial<Options>) {
  const limit = rateLimit({ windowMs: HOUR, limit: 2, keyGenerator: () => "ada", ...options });
  const server = express()
    .use(limit)
    .get("/:status", (request, response) => void response.sendStatus(Number(request.params.status)))
    .listen(0, "127.0.0.1");
  await once(server, "listening");
  onTestFinished(() => void server.close());
  const { port } = server.address() as AddressInfo;
  return { limit, get: (status = 200) => fetch(`http://127.0.0.1:${port}/${status}`) };
}

test("apps count together under one name, and apart under two", async () => {
  const client = connect();
  const app = (name: string) => serve({ store: new TallyboxStore(client, name) });
  const [first, second, other] = await Promise.all([app("api"), app("api"), app("login")]);

  expect((await first.get()).headers.get("x-ratelimit-remaining")).toBe("1");
  expect((await second.get()).status).toBe(200);
  const denied = await first.get();
  expect(denied.status).toBe(429);
  expect(Number(denied.headers.get("retry-after"))).toBeGreaterThan(3000);
  expect((await other.get()).status).toBe(200);

  await second.limit.resetKey("ada");
  expect(await first.limit.getKey("ada")).toBeUndefined();
  expect((await first.get()).status).toBe(200);
});

test("a skipped request is given back", async () => {
  const { get, limit } = await serve({
    store: new TallyboxStore(connect(), "api"),
    skipFailedRequests: true,
  });
  await get();
  await get(500);
  await vi.waitFor(async () => expect((await limit.getKey("ada"))?.totalHits).toBe(1), 30_000);
});

test("a decrement does not open a window, and resetAll keeps to its name", async () => {
  const client = connect();
  const [store, other] = [new TallyboxStore(client, "a"), new TallyboxStore(client, "a/b")];
  await store.decrement("ada");
  expect(await store.get("ada")).toBeUndefined();

  await Promise.all([store.increment("ada"), other.increment("ada")]);
  await store.resetAll();
  expect([await store.get("ada"), (await other.get("ada"))?.totalHits]).toEqual([undefined, 1]);
});
