"""The providers of artifacts from outside the cluster."""

from raywei.contracts.config import RemoteImportPolicy
from raywei.settings import Settings


def remote_policy(settings: Settings) -> RemoteImportPolicy:
    return RemoteImportPolicy()
