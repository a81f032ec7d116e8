"""The path under which release 0.1.0 pickled a `Uri`."""

from raywei.sources.uris import Uri

__all__ = ["Uri"]
