// Caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace.

import { trace } from "@opentelemetry/api";
import { OTLPTraceExporter } from "@opentelemetry/exporter-trace-otlp-proto";
import { BatchSpanProcessor, NodeTracerProvider } from "@opentelemetry/sdk-trace-node";
import { type CallError, Client, fixedWindow, text } from "tallybox";

async function loadProfile(): Promise<string> {
  console.log("loading the profile");
  return "Ada Lovelace";
}

async function run(client: Client): Promise<void> {
  const profiles = client.cache(text, { ttl: 300_000 });
  for (let i = 0; i < 2; i++) {
    console.log("profile:", await profiles.getOrLoad("profile:ada", loadProfile));
  }

  const logins = client.limiter({ rules: [fixedWindow(3, 600_000)] });
  for (let i = 0; i < 4; i++) {
    const { allowed, rules, retryAfter } = await logins.allow("login:ada");
    if (allowed) console.log(`login allowed, ${rules[0].remaining} left`);
    else console.log(`login denied, retry in ${Math.ceil(retryAfter / 1000)}s`);
  }

  for (const [member, by] of Object.entries({ ada: 120, grace: 95 })) {
    await client.rpc.zIncrBy({ key: "leaderboard", member, by });
  }
  const topTen = await client.rpc.zRange({ key: "leaderboard", stop: 9, reverse: true });
  for (const [index, { member, score }] of topTen.members.entries()) {
    console.log(`${index + 1}. ${member} ${score}`);
  }

  await client
    .incr("profile:ada")
    .catch((error: CallError) => console.log("a profile is no counter:", error.reason));
}

const exporting = process.env.OTEL_TRACES_EXPORTER !== "none";
const spanProcessors = exporting ? [new BatchSpanProcessor(new OTLPTraceExporter())] : [];
const provider = new NodeTracerProvider({ spanProcessors });
provider.register();

const client = new Client(process.env.TALLYBOX_ADDRESS, { namespace: "example-typescript" });
await trace
  .getTracer("example")
  .startActiveSpan("example", (span) => run(client).finally(() => span.end()));
await provider.shutdown();
