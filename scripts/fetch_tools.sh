#!/usr/bin/env bash
# Puts what the system tests run in the folder $1: SeaweedFS, Prometheus and a kernel for QEMU. What cannot be had is
# skipped, and so are its tests, except in CI.
set -euo pipefail
mkdir -p "$1"
tools=$(realpath "$1")

if command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$tools/seaweedfs" --override-channels --channel conda-forge seaweedfs
    micromamba create --yes --quiet --prefix "$tools/prometheus" --override-channels --channel conda-forge prometheus
    mkdir -p "$tools/bin"
    ln -sf ../prometheus/bin/prometheus "$tools/bin/prometheus"
    ln -sf ../seaweedfs/bin/weed "$tools/bin/weed"
else
    echo "Without micromamba, put SeaweedFS's weed and prometheus on PATH for the tests of S3 and the dashboard." >&2
fi

if [ "$(uname -m)" = x86_64 ] && command -v apt-get >/dev/null; then
    packages="qemu-system-x86 busybox-static e2fsprogs"
    if [ "$(id -u)" = 0 ]; then
        apt-get update -qq
        # shellcheck disable=SC2086
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends --no-upgrade $packages >/dev/null
    elif ! dpkg --status $packages >/dev/null 2>&1; then
        echo "For the tests in a QEMU guest: apt-get install $packages" >&2
    fi
    if kernel=$(apt-cache depends linux-image-amd64 2>/dev/null | awk '/Depends/ {print $2; exit}') && [ -n "$kernel" ]; then
        rm -rf "$tools/kernel"
        mkdir "$tools/kernel"
        cd "$tools/kernel"
        apt-get download -qq "$kernel" 2>/dev/null
        dpkg-deb --fsys-tarfile ./*.deb | tar --extract --wildcards '*/vmlinuz*' '*/kernel/fs/*' '*/kernel/net/9p/*' \
            '*/kernel/drivers/virtio/*' '*/kernel/drivers/block/*' '*/kernel/crypto/*' '*/kernel/lib/*'
        rm ./*.deb
    fi
fi
