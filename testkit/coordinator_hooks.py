"""Functions for a coordinator's `__ray_call__`. Nothing here imports torch, as a coordinator must not."""

import contextlib
import errno
import os
import time
from pathlib import Path

from raywei.store.persistence import SealedDraft
from raywei.transfer.sender import Sender


def hold_persistence(_, path):
    """It persists nothing while `path` exists, and meets a full disk once that says "fail"."""

    def persist(*arguments):
        with contextlib.suppress(FileNotFoundError):
            while Path(path).read_text() != "fail":
                time.sleep(0.02)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return _persist(*arguments)

    SealedDraft.persist = persist


def flip_pieces(_, path):
    """While `path` exists, each piece that it sends has a flipped bit, as if the network had done it."""

    async def read(*arguments):
        data = await _read(*arguments)
        if data is not None and os.path.exists(path):
            data = bytearray(data)
            data[-1] ^= 1
        return data

    Sender._read = read


_persist, _read = SealedDraft.persist, Sender._read
