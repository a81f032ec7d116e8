"""Reading one weight file's tensors in pieces."""

from __future__ import annotations

import errno
import functools
import hashlib
import os
import pickle
import re
import threading
from collections.abc import Callable, Mapping
from io import FileIO
from typing import TYPE_CHECKING, Any, Protocol

from raywei.contracts.dtypes import DTYPES
from raywei.contracts.failures import FailureCode, HostWeightError, bad_source, remote_error, resource_limit
from raywei.contracts.manifest import MAX_DIMENSIONS
from raywei.memory.views import as_bytes
from raywei.sources.folder import Arrival, SourceFile, unreadable
from raywei.sources.hashing import SHA256
from raywei.store.header import StoredTensor, read_header

if TYPE_CHECKING:
    import torch

_PICKLED = (".bin", ".pt", ".pth", ".ckpt")
_STEP_BYTES = 1 << 20
_MAX_EXPANDED_BYTES = 16 << 30  # a view with a stride of 0 is stored in full


class Reader(Protocol):
    tensors: list[StoredTensor]

    def read(self, tensor: StoredTensor, start: int, into: torch.Tensor) -> None:
        """Fill `into`, which is flat uint8, with the tensor's row-major bytes from `start` on. It is thread-safe."""

    def load(self, tensor: StoredTensor) -> torch.Tensor:
        """Read the whole tensor into this process's own memory, contiguous."""

    def metadata(self) -> dict[str, str]:
        """Return the strings in the file's header."""


class FileOpener:
    """Opens a checkpoint's files as they are read, and keeps only the latest open. It is for one thread."""

    def __init__(self) -> None:
        self._open: tuple[SourceFile, FileIO, Reader] | None = None

    def reader_of(self, source: SourceFile) -> Reader:
        if self._open is None or self._open[0] is not source:
            self.close()
            file = source.open()
            try:
                self._open = source, file, (TorchReader if source.path.endswith(_PICKLED) else SafetensorsReader)(file)
            except BaseException:
                file.close()
                raise
        return self._open[2]

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None


class Shard:
    """One weight file. Its tensors are known from the start, or else it waits for the file to arrive."""

    def __init__(self, files: FileOpener, name: str, arrival: Arrival, early: list[StoredTensor] | None = None) -> None:
        self.name, self._arrival, self._files = name, arrival, files
        self.tensors = files.reader_of(arrival()).tensors if early is None else early
        self._is_confirmed = early is None

    def open(self) -> Reader:
        """Wait for the file, and return its reader. That is valid until another shard is opened."""
        reader = self._files.reader_of(source := self._arrival())
        if not self._is_confirmed and reader.tensors != self.tensors:
            message = (
                f"The header of {source.path} was damaged when it was first read. The file is sound, so try again."
            )
            raise remote_error(FailureCode.REMOTE_UNAVAILABLE, message)
        self._is_confirmed = True
        return reader

    def confirm(self) -> None:
        """Raise unless `tensors` are those of the file that has arrived."""
        if not self._is_confirmed:
            self.open()


class SafetensorsReader:
    """Reads a safetensors file without mapping it, so a file that shrinks gives an error and not a SIGBUS."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        try:
            self.tensors = read_header(file.fileno())
        except OSError as fault:
            raise unreadable(str(file.name), fault) from None
        except ValueError as fault:
            raise bad_source(f"{file.name} {fault}.") from None

    def read(self, tensor: StoredTensor, start: int, into: torch.Tensor) -> None:
        self._read_at(tensor.offset + start, into.numpy().data)

    def _read_at(self, position: int, rest: memoryview) -> None:
        while rest:
            try:
                count = os.preadv(self._file.fileno(), [rest], position)
            except OSError as fault:
                raise unreadable(str(self._file.name), fault) from None
            if not count:
                raise bad_source(f"{self._file.name} was truncated while it was being read.")
            rest, position = rest[count:], position + count

    def load(self, tensor: StoredTensor) -> torch.Tensor:
        import torch

        if tensor.dtype.code == "F4":  # safetensors' pread backend forgets that torch packs two values in an element
            self.read(tensor, 0, packed := torch.empty(tensor.nbytes, dtype=torch.uint8))
            return packed.view(tensor.dtype.torch).view(tensor.shape)
        try:
            return self._library_file.get_tensor(tensor.name)  # type: ignore[no-any-return]
        except Exception as fault:
            raise _limit_in(fault) or bad_source(f"{self._file.name} cannot be read: {fault}.") from None

    def metadata(self) -> dict[str, str]:
        try:
            return self._library_file.metadata() or {}
        except Exception as fault:
            raise _limit_in(fault) or bad_source(f"{self._file.name} cannot be read: {fault}.") from None

    @functools.cached_property
    def _library_file(self) -> Any:
        from safetensors import safe_open

        return safe_open(f"/proc/self/fd/{self._file.fileno()}", "pt", backend="pread")


class HashingReader(SafetensorsReader):
    """Hashes the file from the reads that fetch its tensors. Those must come from one thread, in file order."""

    def __init__(self, file: FileIO, advance: Callable[[int], None]) -> None:
        super().__init__(file)
        self._hasher, self._size, self._advance = hashlib.sha256(), os.fstat(file.fileno()).st_size, advance
        self._hashed = self._reported = 0

    def digest(self) -> str:
        self._hash_up_to(self._size)
        return f"{SHA256}:{self._hasher.hexdigest()}"

    def _read_at(self, position: int, rest: memoryview) -> None:
        self._hash_up_to(position)
        assert position == self._hashed
        super()._read_at(position, rest)
        self._hasher.update(rest)
        self._hashed += len(rest)
        if self._hashed - self._reported >= _STEP_BYTES or self._hashed == self._size:  # not for each tiny tensor
            self._advance(self._hashed - self._reported)
            self._reported = self._hashed

    def _hash_up_to(self, end: int) -> None:
        """Read what nobody asks for: the header, and tensors that the index leaves out."""
        while self._hashed < end:
            self._read_at(self._hashed, memoryview(bytearray(min(_STEP_BYTES, end - self._hashed))))


class TorchReader:
    """Reads a state dict from `torch.save`, which is never allowed to run code."""

    def __init__(self, file: FileIO) -> None:
        import torch

        try:
            is_zip = os.pread(file.fileno(), 4, 0) == b"PK\x03\x04"  # the older format cannot be mapped
            state = torch.load(f"/proc/self/fd/{file.fileno()}", map_location="cpu", weights_only=True, mmap=is_zip)
        except Exception as fault:
            if limit := _limit_in(fault):
                raise limit from None
            named = re.search(r"GLOBAL (\S+)", str(fault)) if isinstance(fault, pickle.UnpicklingError) else None
            if named:
                problem = f"refers to {named[1]}, which weights_only=True forbids. Save its tensors as safetensors"
            elif "Unsupported operand" in str(fault):
                problem = "is no PyTorch checkpoint, or has a pickle protocol that weights_only=True cannot read"
            else:
                problem = f"is truncated, or is not a PyTorch checkpoint ({type(fault).__name__} from torch.load)"
            raise bad_source(f"{file.name} {problem}.") from None
        if not isinstance(state, Mapping):
            raise bad_source(f"{file.name} holds a {type(state).__name__}, not a state dict.")
        for name, value in state.items():
            plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
            if not (isinstance(name, str) and plain and not value.is_meta and str(value.dtype) in DTYPES):
                raise bad_source(
                    f"{file.name} is not a flat state dict: {name!r} is not a tensor that safetensors can hold."
                )
            if value.ndim > MAX_DIMENSIONS:
                raise bad_source(f"{file.name}: {name} is past the limit of {MAX_DIMENSIONS} dimensions.")
            if value.numel() * value.element_size() > max(_MAX_EXPANDED_BYTES, value.untyped_storage().nbytes()):
                raise bad_source(f"{file.name}: {name} is a view that expands past the limit of 16 GiB.")
        self._state = state
        self._flat: tuple[str, torch.Tensor] | None = None
        self._flattening = threading.Lock()
        self.tensors = [StoredTensor(name, DTYPES[str(t.dtype)], tuple(t.shape)) for name, t in state.items()]

    def read(self, tensor: StoredTensor, start: int, into: torch.Tensor) -> None:
        with self._flattening:
            if self._flat is None or self._flat[0] != tensor.name:  # a strided tensor is made contiguous once
                self._flat = tensor.name, as_bytes(self._state[tensor.name])
            into.copy_(self._flat[1][start : start + len(into)])

    def load(self, tensor: StoredTensor) -> torch.Tensor:
        return as_bytes(self._state[tensor.name]).clone().view(tensor.dtype.torch).view(tensor.shape)

    def metadata(self) -> dict[str, str]:
        return {}


def _limit_in(fault: Exception) -> HostWeightError | None:
    """Recognise a limit of the process. torch and safetensors give its cause only in the error's text."""
    for number in (errno.ENOMEM, errno.ENFILE, errno.EMFILE):
        if os.strerror(number) in str(fault):
            return resource_limit(OSError(number, os.strerror(number)))
    return resource_limit(fault)
