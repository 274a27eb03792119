# A Debian 12 machine with Linux 6.12 and cgroup v2, emulated in software so that it runs on any host.
# vm-node and vm-host source this.
# shellcheck shell=bash
ROOTFS=$TESTBED_TOOLS/rootfs-vm

add_kernel() { # with an initrd that only mounts the disk
  local unpacked=$ROOTFS/kernel package modules
  package=$(apt-cache depends linux-image-6.12-cloud-amd64 | awk '$1 == "Depends:" { print $2 }')
  [[ $package ]] || die "The emulated machine takes its kernel from Debian 12's packages, which apt does not list here."
  mkdir -p "$unpacked"/initrd/{dev,new}
  (cd "$unpacked" && apt-get download -qq -o APT::Sandbox::User=root "$package" && dpkg -x ./*.deb .)
  mv "$unpacked/lib/modules" "$ROOTFS/usr/lib/"
  modules=$(echo "$ROOTFS"/usr/lib/modules/*)
  # Unpacked beforehand, since the emulated processor is slow.
  find "$modules"/kernel/{net,fs/overlayfs,lib,drivers/net/*.xz,drivers/block/virtio_blk*} -name '*.xz' -exec xz -d {} +
  depmod -b "$ROOTFS" "${modules##*/}"
  cp "$ROOTFS/bin/busybox" "$modules/kernel/drivers/block/virtio_blk.ko" "$unpacked/initrd/"
  install /dev/stdin "$unpacked/initrd/init" <<'INIT'
#!/busybox sh
/busybox insmod /virtio_blk.ko
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /new
exec /busybox switch_root /new /init
INIT
  (cd "$unpacked/initrd" && find . | ./busybox cpio -o -H newc) >"$ROOTFS/boot/initrd" 2>/dev/null
  mv "$unpacked"/boot/vmlinuz-* "$ROOTFS/boot/vmlinuz"
  rm -rf "$unpacked"
}

install_machine() {
  "$ROOT/hack/install" debs qemu-system-x86 mmdebstrap kmod xz-utils e2fsprogs
  if [[ -e $ROOTFS/boot/vmlinuz ]]; then return; fi
  step "Building the emulated machine's file system"
  rm -rf "$ROOTFS"
  mmdebstrap --quiet --variant=essential --dpkgopt='path-exclude=/usr/share/'{doc,man,locale}'/*' \
    --include="${CLUSTER_DEBS[*]} containerd runc kmod mount systemd" bookworm "$ROOTFS"
  add_kernel
}

make_disk() { # FOLDER: turns FOLDER/root, a copy of $ROOTFS with an /init, into FOLDER/disk
  mke2fs -q -t ext4 -d "$1/root" "$1/disk" 30G >/dev/null
  rm -rf "$1/root"
}

emulator() { # FOLDER: sets `qemu` to the command that boots FOLDER/disk
  # shellcheck disable=SC2034,SC2054
  qemu=(qemu-system-x86_64 -accel tcg -cpu max -smp "${VM_CPUS:-1}" -m 4G -display none -nodefaults -no-reboot
    -pidfile "$1/pid" -serial "file:$1/console.log" -kernel "$ROOTFS/boot/vmlinuz" -initrd "$ROOTFS/boot/initrd"
    -append 'console=ttyS0 quiet panic=-1 mitigations=off apparmor=0' -device virtio-rng-pci
    -drive "file=$1/disk,format=raw,if=virtio,cache=unsafe")
}
