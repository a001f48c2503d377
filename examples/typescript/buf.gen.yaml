version: v2
clean: true
inputs:
  - directory: ../../proto
    paths: [../../proto/tallybox]
  # The messages that carry an error's reason.
  - directory: node_modules/google-proto-files
    paths:
      - node_modules/google-proto-files/google/rpc/status.proto
      - node_modules/google-proto-files/google/rpc/error_details.proto
plugins:
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: gen
    strategy: all
    # Counters use the whole int64 range, which a number cannot hold.
    opt: [outputServices=grpc-js, forceLong=bigint, env=node, esModuleInterop=true]
