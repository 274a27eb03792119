# Compiles on the builder's own platform, since compiling under emulation is very slow.
# Docker's classic builder sets neither BUILDPLATFORM nor TARGETARCH, so both default to the builder's own.
# The default is in an ARG, because buildah refuses a platform without an architecture in FROM.
ARG BUILDPLATFORM=linux
FROM --platform=$BUILDPLATFORM rust:1.95-bookworm AS build
ARG TARGETARCH
RUN if [ -n "$TARGETARCH" ] && [ "$TARGETARCH" != "$(dpkg --print-architecture)" ]; then \
      apt-get update && apt-get install -y --no-install-recommends "crossbuild-essential-$TARGETARCH"; \
    fi
WORKDIR /src
COPY . .
# .cargo/config.toml makes the binaries static. Setting RUSTFLAGS here would replace its flags.
RUN set -eu; \
    case "${TARGETARCH:=$(dpkg --print-architecture)}" in \
      amd64) arch=x86_64 ;; \
      arm64) arch=aarch64 ;; \
      *) echo "Thimble builds for amd64 and arm64, not '$TARGETARCH'." >&2; exit 1 ;; \
    esac; \
    target=$arch-unknown-linux-gnu; \
    rustup target add "$target"; \
    build() { cargo build --locked --target "$target" --config "target.$target.linker='$arch-linux-gnu-gcc'" "$@"; }; \
    build --package thimble --package thimble-server --release; \
    build --package thimbled --profile daemon; \
    install -D -t /out "target/$target/release/thimble" "target/$target/release/thimble-server" \
      "target/$target/daemon/thimbled"

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/ca-certificates.crt
COPY --from=build /out/thimble /out/thimble-server /out/thimbled /
USER 65532:65532
ENTRYPOINT ["/thimble"]
