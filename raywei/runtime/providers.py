"""The providers of artifacts from outside the cluster."""

from __future__ import annotations

import re

from raywei.contracts.config import RemoteImportPolicy, RemoteOnMiss
from raywei.contracts.failures import bad_argument
from raywei.contracts.protocols import RemoteArtifactProvider
from raywei.settings import Settings
from raywei.store.domain import Domain
from raywei.transfer.provider_adapter import ProviderAdapter
from raywei.transfer.receiver import PROVIDER as PEERS
from raywei.transfer.remote_import import ArtifactRemote, import_from
from raywei.transfer.remote_store import PROVIDER as OBJECT_STORE
from raywei.transfer.remote_store import RemoteStore, remote_uri

_registered: dict[str, RemoteArtifactProvider] = {}


def register_provider(provider: RemoteArtifactProvider) -> None:
    """Let this process import from `provider` what no node has. It replaces any with the same `provider_id`.

    `load`, `from_pretrained` and the plugins ask RAYWEI_REMOTE and then all providers, in the order of
    registration. A `HostWeightRuntime` asks those that its `RemoteImportPolicy` names.
    """
    if isinstance(provider, type) or not isinstance(provider, RemoteArtifactProvider):
        raise bad_argument(f"A provider is an object with provider_id, probe and fetch, not {type(provider).__name__}.")
    name = provider.provider_id
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]*", name)):
        raise bad_argument("A provider_id must be one plain word, such as my-registry.")
    if name in (PEERS, OBJECT_STORE):
        raise bad_argument(f"The provider_id {name} is raywei's own. Choose another.")
    _registered[name] = provider


def remote_policy(settings: Settings) -> RemoteImportPolicy:
    if settings.remote:
        remote_uri(settings.remote)  # so that a mistake shows before the first miss
    if names := (*[OBJECT_STORE] * bool(settings.remote), *_registered):
        return RemoteImportPolicy(RemoteOnMiss(settings.remote_on_miss), names)
    if settings.remote_on_miss == "require":
        raise bad_argument("remote_on_miss is require, but there is no remote store. Set RAYWEI_REMOTE.")
    return RemoteImportPolicy()


def remotes_of(policy: RemoteImportPolicy, settings: Settings, timeout: float) -> list[ArtifactRemote]:
    remotes: list[ArtifactRemote] = []
    for name in policy.providers if policy.on_local_miss is not RemoteOnMiss.DISABLED else ():
        if name in _registered:
            remotes.append(ProviderAdapter(_registered[name], timeout))
        elif name == OBJECT_STORE and settings.remote:
            remotes.append(RemoteStore(settings.remote, timeout))
        elif name != PEERS:  # who are always asked
            mend = "Set RAYWEI_REMOTE" if name == OBJECT_STORE else "Call raywei.register_provider() in this process"
            raise bad_argument(f"The remote policy names the provider {name}, and there is none. {mend}.")
    return remotes


def import_from_remote(domain: Domain, key: str, settings: Settings) -> None:
    """Import by key alone, since a corrupt artifact's own manifest may be what is damaged."""
    remote = RemoteStore(settings.remote, settings.timeout_seconds)
    import_from([remote], domain, remote.identity_of(key), settings.timeout_seconds, settings.idle_seconds)
