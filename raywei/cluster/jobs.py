"""A client of Ray's Jobs API.

Ray's own needs `ray[default]`, has no time-outs, and lets RAY_ADDRESS override the address that it is given.
"""

from __future__ import annotations

import hashlib
import http.client
import io
import json
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections.abc import Mapping
from typing import Any

from raywei.cluster import ray_private
from raywei.contracts.failures import bad_argument, unavailable

_REQUEST_SECONDS = 30.0


def is_dashboard(address: str | None) -> bool:
    return (address or "").strip().lower().startswith(("http://", "https://"))


class JobsClient:
    """An outage raises a retryable HostWeightError, and a refusal a BadInputError."""

    def __init__(self, address: str) -> None:
        try:
            parts = urllib.parse.urlsplit(address.strip())
            host = (parts.hostname or "").encode("idna")  # which refuses an empty label, as in head..cluster
            is_plain = host and parts.path.isascii() and parts.port != 0 and not (parts.query or "@" in parts.netloc)
        except ValueError:
            is_plain = False
        if not is_plain:  # it is not shown, since it may hold a password
            raise bad_argument("A dashboard's address must have the form http://HEAD:8265.")
        self.address = parts._replace(fragment="").geturl().rstrip("/")
        try:
            self._credentials = ray_private.dashboard_credentials()
        except PermissionError as fault:
            raise bad_argument(str(fault)) from None

    def submit(self, job: str, entrypoint: str, files: Mapping[str, bytes], variables: Mapping[str, str]) -> None:
        """Start a job on the head, in a folder that has these files."""
        if "ray_version" not in self._json("GET", "/api/version"):
            raise self._not_a_dashboard()
        with zipfile.ZipFile(archive := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as zipped:
            for name, data in files.items():
                zipped.writestr(zipfile.ZipInfo(name), data)
        package = f"_ray_pkg_{hashlib.sha256(archive.getvalue()).hexdigest()[:32]}.zip"
        self._request("PUT", f"/api/packages/gcs/{package}", archive.getvalue())
        runtime_env = {"working_dir": f"gcs://{package}", "env_vars": variables}
        self._json("POST", "/api/jobs/", {"submission_id": job, "entrypoint": entrypoint, "runtime_env": runtime_env})

    def info(self, job: str) -> dict[str, Any]:
        return self._json("GET", f"/api/jobs/{job}")

    def logs(self, job: str) -> str:
        return str(self._json("GET", f"/api/jobs/{job}/logs").get("logs", ""))

    def stop(self, job: str) -> None:
        self._json("POST", f"/api/jobs/{job}/stop", {})

    def _json(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        data = self._request(method, path, None if body is None else json.dumps(body).encode())
        try:
            answer = json.loads(data)
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise self._not_a_dashboard()
        return answer

    def _request(self, method: str, path: str, data: bytes | None) -> bytes:
        kind = "application/octet-stream" if method == "PUT" else "application/json"
        request = urllib.request.Request(self.address + path, data, {"Content-Type": kind}, method=method)
        for name, value in self._credentials.items():
            request.add_unredirected_header(name, value)
        try:
            with urllib.request.urlopen(request, timeout=_REQUEST_SECONDS) as answer:
                return bytes(answer.read())
        except urllib.error.HTTPError as refusal:
            if refusal.code in (401, 403):
                raise bad_argument(
                    f"The Ray dashboard at {self.address} refuses this machine's token, or its lack of one. "
                    "Set RAY_AUTH_MODE as on the head, and RAY_AUTH_TOKEN to what `ray get-auth-token` prints there."
                ) from None
            if refusal.code == 404 and path == "/api/version":
                raise self._not_a_dashboard() from None
            last = refusal.read().decode(errors="replace").strip().rpartition("\n")[2][:300]
            raise unavailable(f"The Ray dashboard at {self.address} answered {refusal.code}: {last}") from None
        except (OSError, http.client.HTTPException) as fault:
            cause = getattr(fault, "reason", fault)
            raise unavailable(f"The Ray dashboard at {self.address} does not answer: {cause}.") from None

    def _not_a_dashboard(self) -> Exception:
        return bad_argument(f"{self.address} is not a Ray dashboard, whose port is usually 8265.")
