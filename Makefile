# Each target does its own set-up. ARGS goes to the server, the tests or the benchmark.

SHELL := bash
# It builds in little over half the time that `release` takes, and serves more slowly.
PROFILE = dev
CLIPPY = cargo clippy --locked
SCRIPTS = $(shell grep -lsE '^.!/usr/bin/env bash' scripts/* .ci/*)

# Where scripts/ensure-tools puts what the machine lacks.
export PATH := $(PATH):$(CURDIR)/.tools/bin

.PHONY: help run test test-clients faults bench stress lint redis

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

run: redis ## Serve on 127.0.0.1:50051, with a private Redis
	cargo run --locked --profile $(PROFILE) -- $(ARGS)

test: redis ## Run the tests, which need only Rust and Redis
	cargo test --locked $(ARGS)

test-clients: ## Test the clients, which needs Go, Python, Node.js, a JDK and Maven too
	$(MAKE) -C clients test

faults: redis ## Run a long round of the fault suite, and show recovery times
	TALLYBOX_FAULT_SEED=$${TALLYBOX_FAULT_SEED:-$$RANDOM} TALLYBOX_FAULT_STRIKES=$${TALLYBOX_FAULT_STRIKES:-10} \
		cargo test --locked --test integration $(ARGS) faults:: -- --nocapture --test-threads 1

bench: redis ## Measure the release build against its baselines
	cargo bench --locked --bench bench -- $(ARGS)

stress: redis ## Overload the release build, and soak it for ten minutes
	cargo bench --locked --bench stress -- $(ARGS)

lint: ## Check the Rust, the protos and the shell scripts
	@cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
	@cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
	@scripts/ensure-tools buf shellcheck
	cargo fmt --check
	$(CLIPPY) --all-targets -- -D warnings
	$(CLIPPY) --no-default-features --features client -- -D warnings
	buf lint
	buf breaking --against proto/released.binpb # 0.1.0, by `buf build --exclude-source-info`
	shellcheck $(SCRIPTS)

redis:
	@scripts/ensure-redis
