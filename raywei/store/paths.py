"""The layout of a store. What is not vLLM-Omni's format lies under `raywei/`."""

from pathlib import Path

MANIFEST = "manifest.json"
MARKER = "READY.json"


class StorePaths:
    """Plain strings, because building Path objects would show in a warm attach."""

    def __init__(self, root: str | Path) -> None:
        self.root = str(root)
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
        self.sources = f"{self.own}/sources"
        self.leases = f"{self.own}/leases"
        self.tickets = f"{self.own}/tickets"
        self.staging = f"{self.own}/staging"
        self.coordinators = f"{self.own}/coordinators"
        self.plasma = f"{self.own}/plasma"
        self.pins = f"{self.own}/pins"
        self.boards = f"{self.own}/boards"

    @property
    def folders(self) -> tuple[str, ...]:
        """Those that always exist. The ones inside `raywei/` are made when first written to."""
        return (self.root, self.artifacts, self.locks, self.tmp, self.deny, self.quarantine, self.own)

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

    def label(self, key: str) -> str:
        return f"{self.labels}/{key}"
