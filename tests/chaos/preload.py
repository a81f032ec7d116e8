"""Each of Ray's workers imports this as it starts, and so does the parent of the ranks."""

from tests.chaos import probes

probes.install()
