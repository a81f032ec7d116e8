"""Where this node's store is."""

import os
import re
import tempfile

from raywei.settings import Settings, user_cache_folder
from raywei.store import mounts
from raywei.store.domain import real_root
from raywei.store.paths import StorePaths

_NUMA_FOLDER = re.compile(r"numa[0-9]+")


def root_of(settings: Settings) -> str:
    """The root that was set, else one in the user's cache, else a local one where that is a network mount."""
    if settings.root is not None:
        return real_root(settings.root)
    root = real_root(user_cache_folder() / "raywei")
    if mounts.is_network(mounts.filesystem_type(root)):
        # The last part stays unresolved, so that open_domain refuses a link that another user planted.
        local = "/var/tmp" if os.access("/var/tmp", os.W_OK) else tempfile.gettempdir()
        return f"{real_root(local)}/raywei-{os.geteuid()}"
    return root


def stores_in(root: str) -> list[str]:
    """Return the stores that exist under a root: its own, and one for each of its NUMA domains."""
    try:
        inner = [f"{root}/{name}" for name in sorted(os.listdir(root)) if _NUMA_FOLDER.fullmatch(name)]
    except OSError:
        inner = []
    return [folder for folder in (root, *inner) if os.path.exists(StorePaths(folder).descriptor)]
