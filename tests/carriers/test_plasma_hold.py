import os
import socket
from concurrent.futures import ThreadPoolExecutor

from raywei.carriers.plasma_hold import hold_connections


def test_a_thread_never_gets_a_connection_that_another_is_closing(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("pin") / "s")
    with socket.create_server(path, family=socket.AF_UNIX), socket.socket(socket.AF_UNIX) as client:
        client.connect(path)
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(lambda _: hold_connections(path)[0].store_pid, range(5000))) == {os.getpid()}
