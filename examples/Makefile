# `make go`, `make python`, `make typescript` or `make java` installs that example's dependencies,
# generates its stubs and runs it. `make stubs` stops short of running, and `make lint` checks all four.

SHELL := bash
PROTOS = $(wildcard ../proto/tallybox/v1/*.proto)
MVN = MAVEN_OPTS="$$MAVEN_OPTS -Djansi.noreset=true" mvn --batch-mode --quiet

export TALLYBOX_ADDRESS ?= localhost:50051
export SERVICE_CONFIG ?= $(abspath ../deploy/grpc-service-config-request-id.json)
export PATH := $(PATH):$(abspath ../.tools/bin)
# With nowhere to send spans, the exporters would wait for a collector on localhost.
export OTEL_TRACES_EXPORTER ?= $(if $(OTEL_EXPORTER_OTLP_ENDPOINT),otlp,none)

.PHONY: stubs go python typescript java lint buf
.SILENT:

stubs: go/gen python/tallybox typescript/gen java/target/classes

go: go/gen
	cd go && go run .

python: python/tallybox
	cd python && .venv/bin/python main.py

typescript: typescript/gen
	cd typescript && npm --silent start

java: java/target/classes
	cd java && $(MVN) compile exec:exec

lint: stubs
	cd go && ! gofmt -d main.go | grep . && go vet . && go tool staticcheck .
	cd python && .venv/bin/ruff format --check main.py && .venv/bin/ruff check main.py && .venv/bin/mypy main.py
	cd typescript && npm --silent run lint
	cd java && $(MVN) compile checkstyle:check

go/gen: $(PROTOS) go/go.mod go/buf.gen.yaml | buf
	cd go && buf generate
	touch $@

python/tallybox: $(PROTOS) python/.venv
	rm -rf $@
	PATH="$(CURDIR)/python/.venv/bin:$$PATH" python -m grpc_tools.protoc -I../proto $(PROTOS) \
	  --python_out=python --grpc_python_out=python --mypy_out=quiet:python --mypy_grpc_out=quiet:python

typescript/gen: $(PROTOS) typescript/node_modules typescript/buf.gen.yaml | buf
	cd typescript && buf generate
	touch $@

java/target/classes: $(PROTOS) java/pom.xml
	cd java && $(MVN) compile
	touch $@

python/.venv: python/requirements.txt
	python3 -m venv $@
	$@/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

typescript/node_modules: typescript/package-lock.json
	cd typescript && npm --silent ci

buf:
	../scripts/ensure-tools buf
