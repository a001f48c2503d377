import keyvTestSuite, { keyvIteratorTests } from "@keyv/test-suite";
import Keyv from "keyv";
import * as vitest from "vitest";
import { KeyvTallybox } from "../src/keyv.js";
import { connect } from "./support.js";

const client = connect();
const store = () => new KeyvTallybox(client);

// The suite reads back entries that live for a second, which a stalled machine can outlast.
vitest.describe("Keyv's own suite", { retry: 2 }, () => {
  keyvTestSuite(vitest, Keyv, store);
  keyvIteratorTests(vitest, Keyv, store);
});

vitest.test("clear leaves alone a longer namespace, and what is not Keyv's", async () => {
  const [short, long] = ["a", "a/b"].map(
    (namespace) => new Keyv({ store: store(), namespace, useKeyPrefix: false }),
  );
  await Promise.all([short?.set("b/key", 1), long?.set("key", 2), client.set("key", "3")]);
  await short?.clear();
  vitest
    .expect(await Promise.all([short?.get("b/key"), long?.get("key"), client.get("key")]))
    .toEqual([undefined, 2, "3"]);
});
