// Caches a profile, limits a login and keeps a leaderboard in Tallybox, all in one trace.
import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";
import { credentials, Metadata, type ServiceError } from "@grpc/grpc-js";
import { trace } from "@opentelemetry/api";
import { ErrorInfo } from "./gen/google/rpc/error_details";
import { Status } from "./gen/google/rpc/status";
import { GetIntRequest } from "./gen/tallybox/v1/counters";
import { RateLimitRequest, type RateLimitResponse } from "./gen/tallybox/v1/rate_limits";
import {
  FillRequest,
  GetOrLeaseRequest,
  type GetOrLeaseResponse,
  ReleaseLeaseRequest,
} from "./gen/tallybox/v1/read_through";
import { CacheServiceClient } from "./gen/tallybox/v1/service";
import { ZIncrByRequest, ZRangeRequest, type ZRangeResponse } from "./gen/tallybox/v1/sorted_sets";

const { TALLYBOX_ADDRESS = "", SERVICE_CONFIG = "" } = process.env;
const cache = new CacheServiceClient(TALLYBOX_ADDRESS, credentials.createInsecure(), {
  "grpc.service_config": readFileSync(SERVICE_CONFIG, "utf8"),
});

type Callback<Reply> = (error: ServiceError | null, reply: Reply) => void;

/** Makes a call a promise, and names its namespace. A token would go here too. */
function call<Reply>(start: (headers: Metadata, done: Callback<Reply>) => void): Promise<Reply> {
  const headers = new Metadata();
  headers.set("tallybox-namespace", "example-typescript");
  return new Promise((resolve, reject) => {
    start(headers, (error, reply) => (error ? reject(error) : resolve(reply)));
  });
}

/** Of all the callers that miss at once, one gets the lease and loads. The rest wait for it. */
async function getOrLoad(key: string, load: () => Promise<Buffer>): Promise<Buffer> {
  const entry = await call<GetOrLeaseResponse>((...rest) =>
    cache.getOrLease(GetOrLeaseRequest.create({ key }), ...rest),
  );
  if (entry.found) return entry.value;
  const { lease } = entry;
  if (!lease) return load(); // The wait ran out.

  const value = await load().catch(async (error) => {
    await call((...rest) =>
      cache.releaseLease(ReleaseLeaseRequest.create({ key, lease }), ...rest),
    );
    throw error;
  });
  const fill = FillRequest.create({ key, lease, value, ttl: { seconds: 300n } });
  await call((...rest) => cache.fill(fill, ...rest));
  return value;
}

async function loadProfile(): Promise<Buffer> {
  console.log("loading the profile");
  return Buffer.from("Ada Lovelace");
}

async function logIn(user: string): Promise<void> {
  const request = RateLimitRequest.create({
    key: `login:${user}`,
    rules: [{ limit: 3n, period: { seconds: 600n } }],
    requestId: randomUUID(), // With it, a retry cannot charge twice.
  });
  const decision = await call<RateLimitResponse>((...rest) => cache.rateLimit(request, ...rest));
  if (decision.allowed) {
    console.log(`login allowed, ${decision.rules[0].remaining} left`);
  } else {
    console.log(`login denied, retry in ${decision.retryAfterSeconds}s`);
  }
}

async function updateLeaderboard(): Promise<void> {
  const key = "leaderboard";
  const rounds = [
    { member: "ada", by: 70 },
    { member: "grace", by: 95 },
    { member: "ada", by: 50 },
  ];
  for (const round of rounds) {
    const score = ZIncrByRequest.create({ key, ...round, requestId: randomUUID() });
    await call((...rest) => cache.zIncrBy(score, ...rest));
  }
  const topTen = ZRangeRequest.create({ key, stop: 9n, reverse: true });
  const { members } = await call<ZRangeResponse>((...rest) => cache.zRange(topTen, ...rest));
  for (const [i, { member, score }] of members.entries()) {
    console.log(`${i + 1}. ${member} ${score}`);
  }
}

/** Messages may change between versions. Reasons do not. */
function reasonOf(error: ServiceError): string | undefined {
  const [encoded] = error.metadata.get("grpc-status-details-bin");
  if (!Buffer.isBuffer(encoded)) return undefined;
  const { details } = Status.decode(encoded);
  const info = details.find(({ typeUrl }) => typeUrl.endsWith("/google.rpc.ErrorInfo"));
  return info && ErrorInfo.decode(info.value).reason;
}

async function run(): Promise<void> {
  for (let i = 0; i < 2; i++) {
    console.log(`profile: ${await getOrLoad("profile:ada", loadProfile)}`);
  }
  for (let i = 0; i < 4; i++) {
    await logIn("ada");
  }
  await updateLeaderboard();
  await call((...rest) =>
    cache.getInt(GetIntRequest.create({ key: "profile:ada" }), ...rest),
  ).catch((error) => console.log(`a profile is no counter: ${reasonOf(error)}`));
}

trace.getTracer("example").startActiveSpan("example", (span) =>
  run().finally(() => {
    span.end();
    cache.close();
  }),
);
