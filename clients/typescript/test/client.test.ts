/** The scenarios in clients/conformance test what all clients share. These test the rest. */

import { expect, test } from "vitest";
import { connect } from "./support.js";

test("a count past 2^53 is exact as a bigint, and never a wrong number", async () => {
  const client = connect();
  expect(await client.incr("n", { by: 2n ** 62n })).toBe(2n ** 62n);
  await expect(client.incr("n")).rejects.toThrow(RangeError);
});

test("a call that cannot be encoded or is aborted fails no other of its turn", async () => {
  const client = connect();
  const canceller = new AbortController();
  const calls = Promise.allSettled([
    client.incr("n", { by: 2n ** 64n }),
    client.incr("n", { signal: canceller.signal }),
    client.incr("n"),
  ]);
  canceller.abort();
  expect(await calls).toMatchObject([
    { reason: { reason: "INVALID_FIELD" } },
    { reason: { name: "AbortError" } },
    { value: 1 },
  ]);
});

test("a stream is in the client's namespace", async () => {
  const client = connect();
  for await (const event of client.rpc.subscribe({ channels: ["today"] })) {
    if (event.ready) await client.rpc.publish({ channel: "today", value: Buffer.from("hello") });
    else return expect(String(event.message.value)).toBe("hello");
  }
  expect.unreachable();
});

test("a closed client refuses calls", async () => {
  const client = connect();
  client.close();
  await expect(client.get("key")).rejects.toThrow("the client is closed");
});
