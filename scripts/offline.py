"""Run a command in a new network namespace that has only loopback.

    python scripts/offline.py COMMAND [ARG...]

Where namespaces are forbidden, the command runs as it is, except in CI.
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 0x1


def leave_the_network() -> None:
    user, group = os.geteuid(), os.getegid()
    unshare = ctypes.CDLL(None, use_errno=True).unshare
    if unshare(CLONE_NEWNET):
        if os.waitstatus_to_exitcode(os.waitpid(try_in_child(), 0)[1]):
            raise PermissionError("this user may not create network namespaces")
        enter_user_namespace(user, group)
    raise_loopback()


def try_in_child() -> int:
    """Some systems grant the namespace but not the right to raise its loopback, and there is no way back."""
    user, group = os.geteuid(), os.getegid()
    if pid := os.fork():
        return pid
    try:
        enter_user_namespace(user, group)
        raise_loopback()
    except OSError:
        os._exit(1)
    os._exit(0)


def enter_user_namespace(user: int, group: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWUSER | CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "unshare failed")
    for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
        Path("/proc/self", name).write_text(text)


def raise_loopback() -> None:
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


if __name__ == "__main__":
    try:
        leave_the_network()
    except PermissionError as fault:
        if os.environ.get("CI"):
            sys.exit(f"Cannot confine the command to loopback: {fault}.")
        print(f"Running without a network namespace: {fault}. Ray still stays on loopback.", file=sys.stderr)
    os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    # A shell starts background jobs with Ctrl-C ignored, and the tests of Ctrl-C would inherit that.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execvp(sys.argv[1], sys.argv[1:])
