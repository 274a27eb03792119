# What the testbed's scripts share. $D is the folder of the node in hand.
# shellcheck shell=bash

daemon() { # name, then a command that is started again a second after it ends
  mkdir -p "$D/daemons"
  while true; do
    "${@:2}" &
    echo $! >"$D/daemons/$1"
    wait $! || true
    sleep 1
  done >>"$D/log/$1.log" 2>&1 &
}

own_state_folders() {
  local dir
  for dir in /var/lib/kubelet /var/lib/containerd /var/lib/cni /var/log; do
    mkdir -p "$dir" "$D/node$dir"
    mount --bind "$D/node$dir" "$dir"
  done
}

network_daemons() { # the range of the node's pods
  daemon kube-proxy kube-proxy --kubeconfig "$KUBECONFIG" --proxy-mode iptables --cluster-cidr 10.244.0.0/16 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 --oom-score-adj 0
  daemon api-proxy kubectl proxy --port 8001
  daemon netpol /usr/bin/python3 "${BASH_SOURCE[0]%/*}/netpol.py" http://127.0.0.1:8001 "$TESTBED_DIR/netpol-mode" "$1"
}
