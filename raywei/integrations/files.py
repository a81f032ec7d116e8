"""A model's files: the ones that its library would choose, and a stub folder that has no weights."""

from __future__ import annotations

import codecs
import contextlib
import functools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from raywei.common.activity import counted_as_progress
from raywei.contracts.failures import BadInputError, FailureCode, HostWeightError, ResolutionStage, bad_source, fail
from raywei.integrations.call import LoadCall, OpenedSource
from raywei.integrations.library import Library, LoaderHook
from raywei.sources.checkpoint import Checkpoint
from raywei.sources.folder import Folder, is_damage, read_json_file
from raywei.sources.selection import Selection, is_index

log = logging.getLogger("raywei")

_NO_TENSORS = (8).to_bytes(8, "little") + b"{}      "


class ModelFiles:
    """Only `real` reads or downloads weights, so a node that gets a hit needs none."""

    def __init__(self, source: OpenedSource, call: LoadCall, library: Library) -> None:
        self.source, self.call, self._library, folder = source, call, library, source.folder
        self._side = _side_files(folder, call, library)
        config = self._side.get("config.json", {})
        if not isinstance(config, dict):
            raise bad_source(f"{folder.label}/config.json is not a JSON object.")
        library.check(call, folder, config)
        self.config = config

        named = library.named_file(call, folder)
        safe, pickled = library.weight_files(call.kwargs.get("variant"))
        wanted = call.kwargs.get("use_safetensors")
        names = [named] if named else safe + pickled if wanted is None else safe if wanted else pickled
        if (name := next(filter(folder.has, names), None)) is None:
            raise bad_source(f"{folder.label} has none of {', '.join(names)}.")
        self._first = name
        self.checkpoint = Checkpoint(
            folder.label, folder, Selection(name, []) if is_index(name) else Selection(None, [name])
        )
        source.fingerprinted = self.checkpoint.files
        self._stub_name = named or library.weights_name
        self._write_stub = library.stub_of(named, self) if named else _write_no_tensors

    @contextlib.contextmanager
    def stub(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="raywei-") as folder:
            for name, content in self._side.items():
                Path(folder, name).write_text(json.dumps(content))
            os.makedirs(os.path.dirname(path := os.path.join(folder, self._stub_name)), exist_ok=True)
            self._write_stub(path)
            yield folder

    def run_on_stub(self, hook: LoaderHook) -> Any:
        """Run the library's loader on the stub in `hook.folder`."""
        call, hook.is_stub = self.call.at(hook.folder).changed("variant", "use_safetensors"), True
        with hook.opened():
            return self._library.prepare(call, hook.earlier).fresh().run()

    @contextlib.contextmanager
    def real(self) -> Iterator[str]:
        beside = [*self._side, self._first]
        with verified(self.source.folder, self.checkpoint.files, beside) as folder, _unmarked(folder, beside) as plain:
            yield plain


def read_once(source: OpenedSource, name: str, what: object, read: Callable[[str], Any]) -> Any:
    """Return `read(path)` of a file, as JSON. One process in the cluster runs it, and each node keeps the result."""
    metadata, folder, has_read = source.metadata, source.folder, False
    topic = (what, *folder.digests([name]))

    def compute() -> Any:
        nonlocal has_read
        with verified(folder, [name]) as local, counted_as_progress(f"Reading {name}"):
            has_read = True
            return read(os.path.join(local, name))

    if (value := metadata.get(*topic)) is None:
        metadata.put(*topic, value=(value := metadata.compute_once(*topic, compute=compute)))
        if not (has_read or folder.is_local):  # so that the node that has just downloaded the file produces
            metadata.yield_election()
    return value


def _write_no_tensors(path: str) -> None:
    Path(path).write_bytes(_NO_TENSORS)


def _side_files(folder: Folder, call: LoadCall, library: Library) -> dict[str, Any]:
    """Read the JSON files beside the weights. Like the library, skip a malformed one unless it is the config."""
    readers = {name: functools.partial(folder.read_json, name) for name in library.side_files if folder.has(name)}
    if apart := library.side_file_apart(call):
        readers[os.path.basename(apart)] = functools.partial(read_json_file, apart, strict=False)
    contents = {}
    for name, read in readers.items():
        try:
            contents[name] = read()
        except BadInputError as error:
            if is_damage(error) or (name == "config.json" and call.kwargs.get("config") is None):
                raise
            log.warning("raywei ignores a file, as %s does: %s", library.name, error)
    return contents


@contextlib.contextmanager
def _unmarked(folder: str, names: Sequence[str]) -> Iterator[str]:
    """Yield the folder, or a view of it whose JSON files have no BOM, which the libraries refuse."""
    paths = [Path(folder, name) for name in names if name.endswith(".json")]
    if not (marked := [path for path in paths if path.is_file() and path.read_bytes().startswith(codecs.BOM_UTF8)]):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="raywei-") as plain:
        for path in Path(folder).iterdir():
            if path in marked:
                Path(plain, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(plain, path.name).symlink_to(path)
        yield plain


@contextlib.contextmanager
def verified(folder: Folder, names: Sequence[str], beside: Sequence[str] = ()) -> Iterator[str]:
    """Yield a local folder with these files. Leaving the block raises unless `names` matched their digests."""
    finished = False
    try:
        with folder.open(names) as arrivals:
            # A library cannot be made to read a file again, so a damaged one must be replaced before it begins.
            for arrival in arrivals:
                arrival()
            yield folder.fetch([name for name in beside if name not in names])
            finished = True
    except HostWeightError as error:
        if finished or is_damage(error):
            raise fail(ResolutionStage.CANONICAL_LOADING, FailureCode.CHECKSUM_MISMATCH, str(error)) from None
        raise
