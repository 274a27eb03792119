.PHONY: demo up down test test-platforms lint unit e2e packages generate bench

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

test: export THIMBLE_CLUSTER = testbed
test:
	hack/install checks
	$(MAKE) lint unit e2e

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	hack/generate --check
	$(TOOLS) helm lint --strict --quiet --kube-version 1.34.0 charts/thimble
	$(TOOLS) buf lint
	$(TOOLS) shellcheck -x .ci/run crates/daemon/tests/services/daemon.sh $$(grep -rlE '^#!.*bash|shellcheck shell' hack)
	$(TOOLS) actionlint
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	MYPYPATH=sdk/python/src:tests .venv/bin/mypy --strict --allow-untyped-calls --no-warn-return-any --follow-imports=silent hack
	$(MAKE) -C sdk lint

unit:
	cargo test --locked --workspace
	.venv/bin/pytest -q hack/bench

# On a cluster of its own, so that one left running by `make up` is not disturbed.
e2e: export TESTBED_DIR = /var/tmp/thimble-test-cluster
e2e: export TESTBED_PORT = 17453
e2e: export THIMBLE_CLUSTER = testbed
e2e: packages
	trap 'hack/cluster down' EXIT; hack/cluster down && PROFILE=dev hack/cluster up && \
	  hack/e2e -q -n $(WORKERS) -m 'not alone' && hack/e2e -q -m alone

# Also on a cluster of its own. PLATFORMS names some of those in docs/platforms.md; the default is all.
test-platforms: export TESTBED_DIR = /var/tmp/thimble-platforms-cluster
test-platforms: export TESTBED_PORT = 17463
test-platforms: export THIMBLE_CLUSTER = testbed
test-platforms:
	hack/install checks
	hack/platforms/test $(PLATFORMS)

# What the tests install as users would. The CLI is that of the last commit, built on the checkout's own dependencies.
packages:
	$(MAKE) -C sdk build
	cargo install --quiet --locked --debug --force --config .cargo/config.toml --target-dir target \
	  --root target/installed --git file://$(CURDIR) --rev $$(git rev-parse HEAD) thimble

bench:
	hack/install checks
	hack/install debs zstd
	$(MAKE) -C sdk build
	hack/bench/run $(BENCH)

generate:
	hack/generate
