"""`raywei.publish`, `raywei.versions` and `raywei.promote`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import os
import weakref
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from numbers import Real
from typing import TYPE_CHECKING, Any

from raywei.checkpoint.request import whole_number
from raywei.contracts.cohort import Cohort
from raywei.contracts.config import RuntimeMode
from raywei.contracts.failures import BadInputError, HostWeightError, bad_argument, bad_source
from raywei.contracts.text import brief
from raywei.publishing.registry import Registry, version_in
from raywei.runtime.connection import joined
from raywei.runtime.resolver import report_bad_input, require_cohort
from raywei.runtime.shared_metadata import metadata_of
from raywei.settings import Settings, read_settings
from raywei.sources.hub_api import Access
from raywei.sources.uris import VersionUri, version_name, version_uri
from raywei.transfer.names import NameRecord, VersionRecord

if TYPE_CHECKING:
    from raywei.contracts.config import CarrierChoice
    from raywei.publishing.contents import Contents

log = logging.getLogger("raywei")

MAX_KEPT = 256
_MAX_LABEL_CHARACTERS = 2048  # of one version's, since a name's record is written whole at each change

# By model. The checkpoint or the version that a trainer resumed from is usually removed while it still runs.
_origin_files: weakref.WeakKeyDictionary[Any, dict[str, bytes]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Version:
    name: str
    number: int
    time: datetime
    size: int  # of its tensors, in bytes
    labels: Mapping[str, str]
    is_current: bool

    @property
    def uri(self) -> str:
        return str(VersionUri(self.name, self.number))


@joined()
def publish(
    name: str,
    model: Any,
    *,
    promote: bool = True,
    labels: Mapping[str, object] | None = None,
    config_from: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    keep: int | None = None,
    push: bool = False,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    root: str | os.PathLike[str] | None = None,
    mode: RuntimeMode | str | None = None,
    carrier: CarrierChoice | None = None,
    cohort: Cohort | None = None,
) -> Version:
    """Store a module, a pipeline, a state dict or a source as the next version of `name`, and make it current.

    Every rank of a trainer calls it and writes only its own shards. All get the same version, or the same error. A
    model with DTensors or in DistributedDataParallel needs no `cohort`. It returns once all is on disk, so the trainer
    may then change its weights, or end. There is no ordinary way to fall back on, so it raises in every `mode`.

    The version also gets the config and the tokenizer of `config_from`, which is by default where the model was loaded
    from. A module's own config, and a `tokenizer` or processor, replace those.
    Versions before the newest `keep` are removed, unless they are current or rolled out. The name remembers that
    number, which is at first 8.
    `push` also uploads it to RAYWEI_REMOTE. `revision`, `subfolder` and `variant` go with a source.
    """
    from raywei.publishing import checkpoints, modules
    from raywei.publishing.contents import Contents
    from raywei.publishing.publication import Publication, PublishOptions

    is_source = isinstance(model, str | os.PathLike)

    def gather(registry: Registry, stack: contextlib.ExitStack) -> Contents:
        contents, metadata, is_first = Contents(), metadata_of(registry.store), not (cohort and cohort.rank)
        saved = functools.partial(checkpoints.SavedModel, metadata=metadata, stack=stack)
        if is_first and config_from is not None:
            saved(config_from, None, Access(token)).add_small_files(contents)
        elif is_first and (origin := modules.origin_of(model)):
            try:
                saved(*origin, Access(token)).add_small_files(contents)
                _origin_files[model] = dict(contents.files)
            except HostWeightError as error:
                contents.files = dict(_origin_files.get(model, {}))
                level = logging.INFO if tokenizer or contents.files else logging.WARNING
                log.log(level, "raywei cannot read the tokenizer of %s for %s: %s", origin[0], name, error)
        if is_source and is_first:
            saved(model, revision, Access(token)).add_all(contents, subfolder, variant)
        elif not is_source:
            modules.add_model(contents, model)
        if is_first and tokenizer is not None:
            modules.add_tokenizer(contents, tokenizer)
        return contents

    require_cohort(cohort)
    cohort = cohort or modules.default_cohort(model)
    try:
        settings = read_settings(root=root, mode=mode, carrier=carrier).model_copy(
            update={"mode": RuntimeMode.REQUIRED}
        )
        kept = None if keep is None else whole_number("keep", keep)
        name, options = version_name(name), PublishOptions(promote, _labels(labels), kept, push)
        if kept is not None and not 1 <= kept <= MAX_KEPT:
            raise bad_argument(f"keep must be from 1 to {MAX_KEPT}, not {keep}.")
        if not isinstance(promote, bool) or not isinstance(push, bool):
            raise bad_argument("promote and push must be True or False.")
        if push and not settings.remote:
            raise bad_argument("There is no remote store to push to. Set RAYWEI_REMOTE, as in s3://bucket/raywei.")
        if not is_source and (revision or subfolder or variant):
            raise bad_argument("revision, subfolder and variant go with a source, and not with a model.")
        if not isinstance(config_from, str | os.PathLike | None):
            raise bad_argument(f"config_from must be a Hub id, a folder or a URI, not {brief(config_from)}.")
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise bad_argument(f"tokenizer must be a tokenizer or a processor, not {brief(tokenizer)}.")
    except HostWeightError as error:
        report_bad_input(cohort, error, root, None)
        raise
    return _public(name, *Publication(name, options, settings, cohort).run(gather))


@joined()
def versions(name: str | None = None, *, root: str | os.PathLike[str] | None = None) -> list[Version]:
    """List the versions that a name keeps, oldest first, or those of every name."""
    name, registry = None if name is None else version_name(name), Registry(read_settings(root=root))
    records = {name: registry.read_known(name)} if name else {one: registry.read(one) for one in registry.all_names()}
    return [_public(one, record, version) for one, record in records.items() for version in record.versions]


@joined()
def promote(name: str, number: int, *, root: str | os.PathLike[str] | None = None) -> Version:
    """Make a version the current one, which is also how to roll back. Running models stay as they are."""
    name, number = version_name(name), whole_number("number", number)
    registry = Registry(read_settings(root=root))
    version = _stored(registry, name, number)

    def moved(record: NameRecord) -> NameRecord:
        return record.model_copy(update={"current": version_in(record, name, number).number})

    record = registry.change(name, moved)
    registry.tell_holders(version)
    return _public(name, record, version)


def hold(holder: str, sources: Iterable[object], settings: Settings) -> None:
    """Keep those sources that are versions, in place of what this holder kept before. Others are ignored."""
    with joined(settings):
        registry, wanted = Registry(settings), dict[str, set[int]]()
        for uri in filter(None, map(version_uri, sources)):
            with contextlib.suppress(BadInputError):  # one that has gone must not cost the others
                wanted.setdefault(uri.name, set()).add(registry.find(uri.name, uri.number).number)
        for name in registry.all_names():
            numbers = sorted(wanted.get(name, ()))
            if registry.read(name).holds.get(holder, []) != numbers:
                record = registry.change(name, functools.partial(_held, name, holder, numbers))
                for number in numbers:
                    registry.tell_holders(version_in(record, name, number))


def version_keys(source: object, settings: Settings) -> list[str]:
    """Return the keys of a version's own artifacts, and none for another source."""
    if (uri := version_uri(source)) is None:
        return []
    with joined(settings):
        return Registry(settings).find(uri.name, uri.number).keys


def _held(name: str, holder: str, numbers: list[int], record: NameRecord) -> NameRecord:
    holds = record.holds | {holder: [version_in(record, name, number).number for number in numbers]}
    return record.model_copy(update={"holds": {one: held for one, held in holds.items() if held}})


def _stored(registry: Registry, name: str, number: int) -> VersionRecord:
    if not registry.is_stored(version := registry.find(name, number)):
        raise bad_source(f"{VersionUri(name, number)} is on no live node any more. Publish it again.")
    return version


def _labels(labels: object) -> dict[str, str]:
    labels = {} if labels is None else labels
    if not isinstance(labels, Mapping) or not all(
        isinstance(key, str) and isinstance(value, str | Real) for key, value in labels.items()
    ):
        raise bad_argument(f"labels must map strings to strings or numbers, not {brief(labels)}.")
    texts = {key: str(value) for key, value in labels.items()}
    if sum(map(len, (*texts, *texts.values()))) > _MAX_LABEL_CHARACTERS:
        raise bad_argument(f"labels are past the limit of {_MAX_LABEL_CHARACTERS:,} characters in all.")
    return texts


def _public(name: str, record: NameRecord, version: VersionRecord) -> Version:
    time = datetime.fromtimestamp(version.time, timezone.utc)
    return Version(name, version.number, time, version.size, version.labels, version.number == record.current)
