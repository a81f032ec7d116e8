"""Where this node's store is."""

import os
import tempfile

from raywei.settings import Settings, user_cache_folder
from raywei.store import mounts
from raywei.store.domain import real_root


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
