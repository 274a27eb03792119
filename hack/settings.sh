# Where the local cluster and its tools live. The scripts in hack/ source this.
# shellcheck shell=bash disable=SC2034
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export TESTBED_DIR=${TESTBED_DIR:-/var/tmp/thimble-cluster} TESTBED_TOOLS=${TESTBED_TOOLS:-/var/tmp/thimble-tools}
export TESTBED_PORT=${TESTBED_PORT:-17443}
export GATEWAY_PORT=$((TESTBED_PORT + 1))
export PATH=$TESTBED_TOOLS/bin:$PATH KUBECONFIG=$TESTBED_DIR/kubeconfig
# Seconds to wait for each step of a start, and between two looks at it.
export TESTBED_TIMEOUT=${TESTBED_TIMEOUT:-300} TESTBED_POLL=${TESTBED_POLL:-0.3}
VENV=$ROOT/.venv
# What the testbed needs from Debian or Ubuntu, besides containerd and runc.
CLUSTER_DEBS=(containernetworking-plugins etcd-server nftables iptables iproute2 conntrack busybox-static socat procps
  python3 mmdebstrap debian-archive-keyring ca-certificates binutils)

die() { echo "$*" >&2; exit 1; }
step() { printf '\033[1m==> %s\033[0m\n' "$*" >&2; }
has() { command -v "$1" >/dev/null; }
has_cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }
uses_kind() { [[ ${THIMBLE_CLUSTER:-} != testbed ]] && has kind && docker info >/dev/null 2>&1; }

await() { # what, then a command to retry for $TESTBED_TIMEOUT seconds
  local what=$1 deadline=$((SECONDS + TESTBED_TIMEOUT)); shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || die "timed out waiting for $what; see $TESTBED_DIR/log"
    sleep "$TESTBED_POLL"
  done
}

binaries() { # the folder of the build in $PROFILE, by default release
  local profile=${PROFILE:-release}
  echo "${CARGO_TARGET_DIR:-$ROOT/target}/$(rustc --print host-tuple)/${profile/dev/debug}"
}
