import json

import pytest

from tests.compatibility.record import RELEASES


@pytest.fixture(params=sorted(folder.name for folder in RELEASES.iterdir()))
def release(request):
    """The folder of a release's fixtures."""
    return RELEASES / request.param


@pytest.fixture
def recorded(release):
    return lambda name: json.loads((release / f"{name}.json").read_text())
