#!/bin/sh
# daemon.sh THIMBLED CA ROOT: becomes the daemon, in an empty ROOT that borrows this machine's programs.
# It must be PID 1 of new PID and mount namespaces.
set -eu
mount -t tmpfs tmpfs "$3"
cd "$3"
mkdir -p workspace tmp home/sandbox proc .thimble/bin .thimble/trust .thimble/state/kept
for borrowed in bin lib lib64 usr dev; do
  if [ -d "/$borrowed" ]; then
    mkdir "$borrowed"
    mount --rbind "/$borrowed" "$borrowed"
  fi
done
mount -t proc proc proc
cp "$1" .thimble/bin/thimbled
printf %s "$2" >.thimble/trust/internal-ca.crt
exec chroot . /.thimble/bin/thimbled serve 192.0.2.3
