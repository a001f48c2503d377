# Run by clients/generate, from this folder.
version: v2
clean: true
inputs:
  - directory: ../proto
    paths: [../proto/tallybox]
managed:
  enabled: true
  override:
    - file_option: go_package
      value: github.com/tallybox/tallybox/clients/go/tallyboxv1;tallyboxv1
  disable:
    - file_option: java_package
    - path: google
plugins:
  - local: [go, -C, go/dev, tool, protoc-gen-go]
    out: go/tallyboxv1
    opt: module=github.com/tallybox/tallybox/clients/go/tallyboxv1
  - local: [go, -C, go/dev, tool, protoc-gen-go-grpc]
    out: go/tallyboxv1
    opt: module=github.com/tallybox/tallybox/clients/go/tallyboxv1
  - local: typescript/node_modules/.bin/protoc-gen-ts_proto
    out: typescript/src/gen
    strategy: all
    opt:
      - annotateFilesWithVersion=false
      - env=node
      # Counters use the whole int64 range, which a number cannot hold.
      - forceLong=bigint
      - importSuffix=.js
      - outputIndex=true
      - outputJsonMethods=false
      - outputServices=generic-definitions
      - removeEnumPrefix=true
      - useExactTypes=false
