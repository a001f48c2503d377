# `make go`, `make python`, `make typescript` or `make java` builds that language's client and example, and runs it.
# `make stubs` generates Go stubs and runs the example that uses no client. `make lint` checks all five.

SHELL := bash
PROTOS = $(wildcard ../proto/tallybox/v1/*.proto)
MVN = MAVEN_OPTS="$$MAVEN_OPTS -Djansi.noreset=true -XX:TieredStopAtLevel=1" mvn --batch-mode --quiet
CLIENTS = $(abspath ../clients)

export TALLYBOX_ADDRESS ?= localhost:50051
export SERVICE_CONFIG ?= $(abspath ../deploy/grpc-service-config-request-id.json)
export PATH := $(PATH):$(abspath ../.tools/bin)
# With nowhere to send spans, the exporters would wait for a collector on localhost.
export OTEL_TRACES_EXPORTER ?= $(if $(OTEL_EXPORTER_OTLP_ENDPOINT),otlp,none)

.PHONY: go python typescript java stubs lint java-client typescript-client
.SILENT:

go:
	cd go && go run .

python: python/.venv
	cd python && .venv/bin/python main.py

typescript: typescript/node_modules
	cd typescript && npm --silent start

java: java-client
	cd java && $(MVN) compile exec:exec

stubs: stubs/gen
	cd stubs && go run .

# With the clients' own linters and settings.
lint: stubs/gen python/.venv typescript/node_modules java-client
	$(MAKE) --silent -C $(CLIENTS) .venv/installed
	! gofmt -d go/main.go stubs/main.go | grep .
	staticcheck=$$(go -C $(CLIENTS)/go/dev tool -n staticcheck) && \
	  for example in go stubs; do (cd $$example && go vet . && $$staticcheck .) || exit; done
	cd $(CLIENTS) && for check in 'format --check' check; do \
	  .venv/bin/ruff $$check --config pyproject.toml $(CURDIR)/python/main.py || exit; done
	cd python && $(CLIENTS)/.venv/bin/mypy --strict --python-executable .venv/bin/python main.py
	cd typescript && npx tsc --noEmit && \
	  $(CLIENTS)/typescript/node_modules/.bin/biome ci --colors=off --indent-style=space --line-width=100 main.ts
	cd java && $(MVN) compile checkstyle:check

stubs/gen: $(PROTOS) stubs/go.mod stubs/buf.gen.yaml
	../scripts/ensure-tools buf
	cd stubs && buf generate
	touch $@

python/.venv: python/requirements.txt $(shell find $(CLIENTS)/python/src -name '*.py')
	python3 -m venv $@
	cd python && .venv/bin/pip install --quiet --no-compile --disable-pip-version-check --requirement requirements.txt
	touch $@

typescript/node_modules: typescript/package-lock.json | typescript-client
	cd typescript && npm --silent ci --ignore-scripts

typescript-client:
	$(MAKE) --silent -C $(CLIENTS) typescript

java-client:
	$(MAKE) --silent -C $(CLIENTS) .build/java.args
