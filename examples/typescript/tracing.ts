// Loaded before main.ts, so that gRPC is instrumented by the time it is imported.
import { GrpcInstrumentation } from "@opentelemetry/instrumentation-grpc";
import { NodeSDK } from "@opentelemetry/sdk-node";

const sdk = new NodeSDK({
  instrumentations: [new GrpcInstrumentation()],
  metricReaders: [],
  logRecordProcessors: [],
});
sdk.start();
process.once("beforeExit", () => sdk.shutdown());
