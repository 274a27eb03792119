.PHONY: generate lint build

export PATH := $(CURDIR)/node_modules/.bin:$(PATH)
MODULES := node_modules/.package-lock.json
SOURCES := $(shell find src -type f) tsconfig.json

generate: $(MODULES)
	buf generate

lint: dist/index.js
	tsc -p tests --noEmit
	eslint --max-warnings 0 .
	prettier --log-level warn --check .

# Tests reach no package registry, so the tarball's one dependency is packed beside it.
build: build/tests build/packs

$(MODULES): package.json package-lock.json
	npm ci --loglevel error

dist/index.js: $(MODULES) $(SOURCES)
	rm -rf dist
	tsc --noEmitOnError

# Node 20 does not run TypeScript itself.
build/tests: dist/index.js $(wildcard tests/*)
	rm -rf $@
	tsc -p tests --noCheck

build/packs: dist/index.js
	rm -rf $@ && mkdir -p $@
	npm pack --loglevel error --ignore-scripts --pack-destination $@ . ./node_modules/@bufbuild/protobuf
