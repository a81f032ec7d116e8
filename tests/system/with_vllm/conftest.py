import pytest

from testkit.s3 import s3_server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """One for all, since a new server holds uploads back for its first 15 s."""
    with s3_server(tmp_path_factory.mktemp("s3")) as server:
        yield server
