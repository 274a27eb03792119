.PHONY: generate lint build

BIN := $(abspath ../.venv/bin)
DOWNLOAD := $(BIN)/pip download -q --disable-pip-version-check
OUT := python/build
VERSIONS := $(wildcard python/versions/*.txt)
SOURCES := python/pyproject.toml python/README.md $(shell find python/src -type f -not -name '*.pyc')

# The SDK calls methods through their descriptors, so it needs messages and no service stubs.
generate:
	$(BIN)/python -m grpc_tools.protoc -I ../proto --plugin=$(BIN)/protoc-gen-mypy \
	  --python_out=python/src --mypy_out=quiet:python/src ../proto/thimble/v1/*.proto
	$(BIN)/python python/make_sync.py
	$(BIN)/ruff check -q --fix --select I python/src/thimble/_sync
	$(BIN)/ruff format -q python/src/thimble/_sync
	$(MAKE) -C typescript generate

lint:
	cd python && $(BIN)/mypy --strict src ../../examples/coding_agent/agent.py
	$(MAKE) -C typescript lint

# Tests reach no package registry, so all that they install is gathered here.
build: $(OUT)/dist $(OUT)/wheelhouse
	$(MAKE) -C typescript build

$(OUT)/wheelhouse: python/pyproject.toml $(VERSIONS)
	rm -rf $@ $@.new
	$(DOWNLOAD) -d $@.new -c ../tests/requirements.txt hatchling
	for versions in $(VERSIONS); do $(DOWNLOAD) -d $@.new -r $$versions || exit; done
	mv $@.new $@

$(OUT)/dist: $(SOURCES)
	rm -rf $@
	$(BIN)/pip wheel -q --disable-pip-version-check --no-deps --no-build-isolation -w $@ ./python
