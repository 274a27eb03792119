# Where the local cluster and its tools live. The scripts in hack/ source this.
# shellcheck shell=bash disable=SC2034
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export TESTBED_DIR=${TESTBED_DIR:-/var/tmp/thimble-cluster} TESTBED_TOOLS=${TESTBED_TOOLS:-/var/tmp/thimble-tools}
export TESTBED_PORT=${TESTBED_PORT:-17443}
export GATEWAY_PORT=$((TESTBED_PORT + 1))
export PATH=$TESTBED_TOOLS/bin:$PATH KUBECONFIG=$TESTBED_DIR/kubeconfig
VENV=$ROOT/.venv

die() { echo "$*" >&2; exit 1; }
step() { printf '\033[1m==> %s\033[0m\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }
uses_kind() { [[ ${THIMBLE_CLUSTER:-} != testbed ]] && has kind && docker info >/dev/null 2>&1; }

binaries() { # the folder of the build in $PROFILE, by default release
  local profile=${PROFILE:-release}
  echo "${CARGO_TARGET_DIR:-$ROOT/target}/$(rustc --print host-tuple)/${profile/dev/debug}"
}
