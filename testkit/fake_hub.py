"""As much of the Hub's HTTP API as its real client needs, on loopback."""

import collections
import contextlib
import functools
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

PIECE_SECONDS = 0.005  # of the capped link, for which one connection sends before it is the next one's turn


@functools.lru_cache  # the benchmarks serve gigabytes
def git_sha1(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@functools.lru_cache
def sha256(data):
    return hashlib.sha256(data).hexdigest()


class FakeHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repo, commit): {path: bytes}
        self.refs = {}  # (repo, branch): commit
        self.gated = set()  # repos that need the token "secret"
        self.requests = collections.Counter()  # that reached a repo, by action: "revision", "tree" or "resolve"
        self.downloads = []
        self.ranges = []  # the paths of which only a part was read
        self.heads = []
        self.rate = None  # bytes a second, for all connections together
        self._link, self._busy_until = threading.Lock(), 0.0
        self.lfs = True
        self.outage = None  # None, an HTTP status, or an Event for which requests hang
        self.fault = lambda action: None  # gives a request's HTTP status, or "drop" to close its connection
        self.siblings = None  # what a model's description lists: nothing, "names" or "digests"
        self.corrupt = lambda data: data
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()  # or its thread would spin on the closed socket
        self.server_close()

    def listen_again(self):
        """Come back on the same port, after `shutdown` and `server_close`."""
        super().__init__(self.server_address, Handler)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @staticmethod
    @contextlib.contextmanager
    def reached_at(url):
        """Point this process's Hub client at it, for the length of a block."""
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        with (
            mock.patch.multiple(constants, ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_OFFLINE=False),
            mock.patch("huggingface_hub.hf_api.api.endpoint", url),  # which its module-level functions use
        ):
            yield

    def push(self, repo, folder, branch="main"):
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = self.refs[repo, branch] = git_sha1(
            repr([(n, git_sha1(files[n]), sha256(files[n])) for n in sorted(files)]).encode()
        )
        self.commits[repo, commit] = files
        return commit

    def send(self, stream, body):
        """Write a body. Under `rate`, the connections take turns, so each gets an equal share."""
        body = memoryview(body)
        while body and (rate := self.rate):
            size = min(len(body), max(1, int(rate * PIECE_SECONDS)))
            with self._link:  # a sleep that ran over is made up for, but an idle link saves up next to nothing
                due = self._busy_until = max(self._busy_until, time.monotonic() - 4 * PIECE_SECONDS) + size / rate
            time.sleep(max(0, due - time.monotonic()))
            stream.write(body[:size])
            body = body[size:]
        stream.write(body)

    def is_lfs(self, path):
        return self.lfs and path.endswith(".safetensors")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        if isinstance(hub.outage, threading.Event):
            return hub.outage.wait(60)
        if hub.outage:
            return self.reply(hub.outage)
        route = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", urlsplit(self.path).path)
        if not route or not any(repo == route[1] for repo, _ in hub.refs):
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        repo, action, revision, path = route[1], route[2], unquote(route[3] or "main"), unquote(route[4] or "")
        with hub._link:
            hub.requests[action] += 1
        if fault := hub.fault(action):
            return None if fault == "drop" else self.reply(fault)
        commit = hub.refs.get((repo, revision), revision)
        if (repo, commit) not in hub.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[repo, commit]
        barred = repo in hub.gated and self.headers["Authorization"] != "Bearer secret"
        if action == "tree":
            return self.reply(200, json.dumps([self.entry(*file, barred) for file in files.items()]).encode())
        if action != "resolve":
            siblings = {"siblings": [self.sibling(*file) for file in files.items()]} if hub.siblings else {}
            return self.reply(200, json.dumps({"id": repo, "sha": commit, **siblings}).encode())
        if barred:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        if path not in files:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.serve_file(path, files[path], commit)

    do_HEAD = do_GET

    def serve_file(self, path, data, commit):
        hub = self.server
        headers = {"ETag": f'"{sha256(data) if hub.is_lfs(path) else git_sha1(data)}"', "X-Repo-Commit": commit}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        is_part = asked and asked[2]  # a range with no end resumes a download
        (hub.heads if self.command == "HEAD" else hub.ranges if is_part else hub.downloads).append(path)
        body = hub.corrupt(data)
        if not asked:
            return self.reply(200, body, headers)
        first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
        if first > last:
            return self.reply(416, headers={"Content-Range": f"bytes */{len(body)}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
        return self.reply(206, memoryview(body)[first : last + 1], headers)

    def entry(self, path, data, masked):
        entry = {"type": "file", "path": path, "size": len(data), "oid": git_sha1(data)}
        if self.server.is_lfs(path):
            digest = "*" * 64 if masked else sha256(data)
            entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 134}
        return entry

    def sibling(self, path, data):
        if self.server.siblings == "names":
            return {"rfilename": path}
        lfs = {"sha256": sha256(data), "size": len(data), "pointerSize": 134} if self.server.is_lfs(path) else None
        return {"rfilename": path, "size": len(data), "blobId": git_sha1(data), "lfs": lfs}

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.send(self.wfile, body)

    def log_message(self, *_):
        pass
