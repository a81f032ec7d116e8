"""The layout of a store. What is not vLLM-Omni's format lies under `raywei/`."""

from pathlib import Path

MANIFEST = "manifest.json"
MARKER = "READY.json"


class StorePaths:
    """Paths as plain strings, because building Path objects would slow a warm attach.

    A NUMA domain's root lies in a `base`, which has what all of its domains share.
    """

    def __init__(self, root: str | Path, base: str | None = None) -> None:
        self.root = str(root)
        self.base = base or self.root
        self.descriptor = f"{root}/domain.json"
        self.policy = f"{root}/domain-policy.json"
        self.artifacts = f"{root}/artifacts"
        self.locks = f"{root}/locks"
        self.tmp = f"{root}/tmp"
        self.deny = f"{root}/deny"
        self.quarantine = f"{root}/quarantine"

        self.own = f"{root}/raywei"
        self.indexes = f"{self.own}/indexes"
        self.labels = f"{self.own}/labels"
        self.maintenance = f"{self.own}/policy.json"
        self.leases = f"{self.own}/leases"
        self.sessions = f"{self.own}/tickets"
        self.staging = f"{self.own}/staging"
        self.drafts = f"{self.own}/drafts"
        self.unpersisted = f"{self.own}/unpersisted"
        self.pieces = f"{self.own}/pieces"
        self.coordinators = f"{self.own}/coordinators"
        self.plasma = f"{self.own}/plasma"
        self.pins = f"{self.own}/pins"
        self.kept = f"{self.own}/kept"
        self.names = f"{self.own}/names"
        self.scrubbed = f"{self.own}/scrubbed"
        self.verity = f"{self.own}/verity"
        self.usage = f"{self.own}/usage.v1"
        self.recency = f"{self.own}/recency.v1"
        self.swept = f"{self.own}/swept"

        self.shared = f"{self.base}/raywei"
        self.sources = f"{self.shared}/sources"
        self.kv_stores = f"{self.shared}/boards"
        self.numa_locks = f"{self.shared}/numa-locks"

    @property
    def folders(self) -> tuple[str, ...]:
        """The folders that always exist. Those inside `raywei/` are made when first written to."""
        shared = () if self.base == self.root else (self.base, self.shared)
        return (*shared, self.root, self.artifacts, self.locks, self.tmp, self.deny, self.quarantine, self.own)

    def artifact(self, key: str) -> str:
        return f"{self.artifacts}/{key}"

    def denial(self, key: str) -> str:
        return f"{self.deny}/{key}.json"

    def artifact_lock(self, key: str) -> str:
        return f"{self.locks}/{key}.artifact.lock"

    def build_lock(self, key: str) -> str:
        return f"{self.locks}/{key}.build.lock"

    def index(self, key: str) -> str:
        return f"{self.indexes}/{key}.v1"

    def pin(self, key: str) -> str:
        return f"{self.pins}/{key}"

    def sidecars(self, key: str) -> list[str]:
        """Return the paths of all sidecars of an artifact."""
        folders = (self.labels, self.pins, self.scrubbed, self.verity, self.pieces)
        return [self.index(key), *(f"{folder}/{key}" for folder in folders)]

    def unpersisted_record(self, key: str) -> str:
        return f"{self.unpersisted}/{key}"

    def label(self, key: str) -> str:
        return f"{self.labels}/{key}"
