.PHONY: demo up down test lint unit e2e generate bench

SHELL := bash
TOOLS := source hack/settings.sh &&
# Tests that wait on pods use little CPU, so more of them run at once than there are cores.
WORKERS ?= 4

demo: up
	@hack/demo

up:
	@hack/cluster up
	@echo 'Thimble is up. To use it from this shell:  eval "$$(hack/cluster env)"'

down:
	hack/cluster down

test:
	hack/install checks
	$(MAKE) lint unit e2e

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	hack/generate --check
	$(TOOLS) helm lint --strict --quiet --kube-version 1.34.0 charts/thimble
	$(TOOLS) buf lint
	$(TOOLS) shellcheck -x .ci/run $$(grep -rlE '^#!.*bash|shellcheck shell' hack)
	$(TOOLS) actionlint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	$(MAKE) -C sdk lint

unit:
	cargo test --locked --workspace

# On a cluster of its own, so that one left running by `make up` is not disturbed.
e2e: export TESTBED_DIR = /var/tmp/thimble-test-cluster
e2e: export TESTBED_PORT = 17453
e2e: export THIMBLE_CLUSTER = testbed
e2e:
	trap 'hack/cluster down' EXIT; hack/cluster down && $(MAKE) -C sdk build && PROFILE=dev hack/cluster up && \
	  hack/e2e -q -n $(WORKERS) -m 'not alone' && hack/e2e -q -m alone

bench:
	hack/install checks
	$(MAKE) -C sdk build
	hack/bench/run $(BENCH)

generate:
	hack/generate
