version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  # Envoy chose these names, and its clients call them.
  ignore_only:
    ENUM_VALUE_PREFIX: [proto/envoy]
    ENUM_ZERO_VALUE_SUFFIX: [proto/envoy]
    RPC_REQUEST_STANDARD_NAME: [proto/envoy]
    RPC_RESPONSE_STANDARD_NAME: [proto/envoy]
breaking:
  use:
    - FILE
