import { randomUUID } from "node:crypto";
import { Client } from "../src/index.js";

/** A client with a namespace of its own. */
export function connect(): Client {
  const address = process.env.TALLYBOX_ADDRESS;
  if (!address)
    throw new Error("TALLYBOX_ADDRESS must name a server; `make test-clients` starts one");
  return new Client(address, { namespace: randomUUID(), timeout: 30_000 });
}
