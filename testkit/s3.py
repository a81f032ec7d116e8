"""A real S3 server on loopback, SeaweedFS, and a relay in front of it that can fail. The benchmarks use it too."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path
from unittest import mock
from urllib.parse import quote

import pyarrow.fs

from testkit.helpers import eventually

KEY, SECRET = "AKIAFORTESTS", "very/secret+words"
BUCKET = "models"
_PORTS = [f"{server}.port{kind}" for server in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class Server:
    def __init__(self, port):
        self.port = port
        self.fs = pyarrow.fs.S3FileSystem(
            request_timeout=30,
            retry_strategy=pyarrow.fs.AwsStandardS3RetryStrategy(1),
            access_key=KEY,
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )

    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def variables(self):
        """With these, a URI needs only its bucket and path."""
        keys = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
        return keys | {"AWS_ENDPOINT_URL_S3": self.endpoint, "AWS_REGION": "us-east-1"}

    def uri(self, path, secret=SECRET, port=None):
        place = f"scheme=http&endpoint_override=127.0.0.1:{port or self.port}&region=us-east-1"
        return f"s3://{KEY}:{quote(secret, safe='')}@{BUCKET}/{path}?{place}"

    def upload(self, folder, path):
        for file in Path(folder).rglob("*"):
            if file.is_file():
                self.write(f"{path}/{file.relative_to(folder)}", file.read_bytes())
        return self.uri(path)

    def write(self, path, data):
        with self.fs.open_output_stream(f"{BUCKET}/{path}", compression=None) as stream:
            stream.write(data)

    def read(self, path):
        with self.fs.open_input_file(f"{BUCKET}/{path}") as file:
            return file.read()

    def paths(self, path):
        found = self.fs.get_file_info(pyarrow.fs.FileSelector(f"{BUCKET}/{path}", True, True))
        return sorted(info.path.removeprefix(f"{BUCKET}/") for info in found if info.is_file)

    def is_ready(self):
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
            self.fs.create_dir(BUCKET)
            self.write("ready", bytes(1 << 16))
            return True


@contextlib.contextmanager
def s3_server(folder):
    weed = shutil.which("weed")
    assert weed, "SeaweedFS's `weed` is not on PATH. The Makefile installs it."
    folder.mkdir(parents=True, exist_ok=True)
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    with contextlib.ExitStack() as stack:
        ports = {name: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in _PORTS}
    options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"}
    options |= {"s3": "true", "s3.config": "users.json", "s3.port.iceberg": 0, "volume.max": 64}
    options |= {"master.raftHashicorp": "true", "master.electionTimeout": "500ms", "master.heartbeatInterval": "100ms"}
    options |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
        mock.patch.dict(os.environ, AWS_EC2_METADATA_DISABLED="true"),
    ):
        try:
            server = Server(ports["s3.port"])
            server.filer = f"127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"  # for `weed mount`
            eventually(lambda: process.poll() is not None or server.is_ready())
            assert process.poll() is None, (folder / "log").read_text()
            yield server
        finally:
            process.kill()


class Relay(contextlib.ExitStack):
    """Passes bytes on and counts the answers'. Past `limit` it will "hang", "refuse" all, or "drop" one connection."""

    def __init__(self, server, limit=float("inf"), then=None):
        super().__init__()
        self._target, self._limit, self._then, self.sent, self.faults = server.port, limit, then, 0, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets, self.port = [self._listener], self._listener.getsockname()[1]
        self.callback(self._stop)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._target))
                self._sockets += [client, server]
                for ends in ((client, server, False), (server, client, True)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_answer):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.sent += len(data) * is_answer
                if is_answer and self.sent > self._limit:
                    self.faults += 1
                    if self._then == "hang":
                        return
                    if self._then == "refuse":
                        self._stop()
                        return
                    self._limit = float("inf")
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)

    def _stop(self):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()
