"""A QEMU guest with two NUMA nodes and an ext4 disk with fs-verity. It has no network, and sees this host read-only."""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[3]
KERNEL = (REPOSITORY / ".tools/kernel").resolve()
MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4"

INIT = """#!/busybox sh
for module in {modules}; do /busybox insmod /$module; done
/busybox mkdir /host
/busybox mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
for mount in proc:proc sysfs:sys devtmpfs:dev tmpfs:run; do
    /busybox mount -t ${{mount%:*}} none /host/${{mount#*:}}
done
/busybox mkdir /host/dev/shm /host/run/disk /host/run/tmp
/busybox mount -t tmpfs none /host/dev/shm
/busybox mount -t ext4 /host/dev/vda /host/run/disk
/busybox ip link set lo up
/busybox hostname localhost
/busybox chroot /host /bin/sh -c {command}
/busybox poweroff -f
"""


def run_in_guest(folder, module, seconds):
    """Run `python -m module` as root there, and return what the console showed."""
    tools = {
        name: shutil.which(name, path=os.defpath + ":/sbin:/usr/sbin")
        for name in ("qemu-system-x86_64", "busybox", "mkfs.ext4")
    }
    kernels = [*KERNEL.glob("boot/vmlinuz*")]
    if not (all(tools.values()) and kernels):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("scripts/fetch_tools.sh could not get QEMU and a kernel")
    variables = {"PYTHONPATH": REPOSITORY, "HOME": "/run/tmp", "TMPDIR": "/run/tmp", "PATH": os.defpath}
    words = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable, "-u", "-m", module]
    initramfs = _initramfs(folder, tools["busybox"], shlex.join(words))
    subprocess.run([tools["mkfs.ext4"], "-q", "-b", "4096", "-O", "verity", folder / "disk", "512M"], check=True)

    # With AVX, emulation is slower, and libraries take longer ways to start.
    command = [tools["qemu-system-x86_64"], "-accel", "tcg,thread=multi", "-cpu", "Nehalem", "-smp", "2,sockets=2"]
    for node in range(2):
        command += ["-object", f"memory-backend-ram,id=memory{node},size=2G"]
        command += ["-numa", f"node,nodeid={node},cpus={node},memdev=memory{node}"]
    command += ["-m", "4G", "-nic", "none", "-nographic", "-no-reboot", "-kernel", kernels[0], "-initrd", initramfs]
    command += ["-append", "console=ttyS0 quiet panic=-1 mitigations=off numa_balancing=disable"]
    command += ["-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"]
    command += ["-drive", f"file={folder / 'disk'},format=raw,if=virtio,cache=unsafe"]
    with open(folder / "console", "w+", errors="replace") as console:
        try:
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, timeout=seconds)
        except subprocess.TimeoutExpired:
            print("The guest was ended.", file=console)
        console.seek(0)
        return console.read()


def _initramfs(folder, busybox, command):
    (content := folder / "initramfs").mkdir()
    available = {path.name.split(".")[0].replace("-", "_"): path for path in KERNEL.rglob("*.ko*")}
    ordered = []

    def add(name):
        if name in available and f"{name}.ko" not in ordered:  # otherwise it is built in
            path = available[name]
            code = lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
            for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().replace("-", "_").split(","):
                add(needed)
            (content / f"{name}.ko").write_bytes(code)
            ordered.append(f"{name}.ko")

    for name in MODULES.split():
        add(name)
    shutil.copy(busybox, content / "busybox")
    (content / "init").write_text(INIT.format(modules=" ".join(ordered), command=shlex.quote(command)))
    (content / "init").chmod(0o755)
    names = "\n".join(os.listdir(content)).encode()
    with open(folder / "initramfs.cpio", "wb") as archive:
        subprocess.run([busybox, "cpio", "-o", "-H", "newc"], input=names, stdout=archive, cwd=content, check=True)
    return archive.name
