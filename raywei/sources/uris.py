"""URIs, which may hold credentials, and keeping those out of all text."""

from __future__ import annotations

import re
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote

from typing_extensions import Self

from raywei.contracts.failures import bad_argument
from raywei.contracts.text import brief

T = TypeVar("T")

SCHEMES = ("s3", "gs", "gcs", "file", "raywei")

# A secret key that was pasted as it is may hold slashes. Serve LLM knows the prefix.
_URI = re.compile(
    r"(?:pyarrow-)?(?P<scheme>[a-z][a-z0-9+.-]*)://(?:(?P<user>[^/?:@]*)(?::(?P<password>[^@]*))?@)?"
    r"(?P<place>[^?]*)(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_VERSION = re.compile(r"raywei://(?P<name>[^/@]*)(?:@(?P<number>[^/]*))?(?:/(?P<path>.*))?", re.IGNORECASE | re.DOTALL)
_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)
_BUCKET = re.compile(r"[\w.-]+(/|$)")
_HARMLESS = ("region", "scheme", "endpoint_override")
_IN_TEXT = re.compile(r"(?<=://)(?<!raywei://)[^\s/:@]*(?::[^\s@]*)?@|\?\w[^\s'\"]*=[^\s'\"]*|\bA[KS]IA[A-Z0-9]{8,}")


class VersionUri(NamedTuple):
    """The parts of raywei://name@7/path."""

    name: str
    number: int | None  # None stands for the current version
    path: str = ""

    def __str__(self) -> str:
        return f"raywei://{self.name}{'' if self.number is None else f'@{self.number}'}/{self.path}".rstrip("/")

    @staticmethod
    def number_of(text: str) -> int | None:
        return int(text) if re.fullmatch(r"[0-9]{1,18}", text) else None


def version_uri(source: object) -> VersionUri | None:
    """Parse a raywei:// URI, or return None for any other source."""
    if not (isinstance(source, str) and (parts := _VERSION.fullmatch(source.strip()))):
        return None
    number = None if parts["number"] is None else VersionUri.number_of(parts["number"])
    if parts["number"] is not None and number is None:
        raise bad_argument(f"A version is a number, as in raywei://name@7, and not {brief(parts['number'])}.")
    return VersionUri(version_name(parts["name"]), number, (parts["path"] or "").strip("/"))


def version_name(name: object) -> str:
    """Check the name of a published model, which may be given with its raywei://."""
    if isinstance(name, str) and _NAME.fullmatch(bare := name.strip().removeprefix("raywei://")):
        return bare
    raise bad_argument(
        f"A published name is up to 100 letters, digits, dots, hyphens and underscores, and not {brief(name)}."
    )


class Uri(str):
    """A string without credentials or query, safe for any label or message. Only `whole` has those."""

    scheme: str
    whole: str
    _secrets: list[str]

    def __new__(cls, text: str) -> Self:
        text = text.whole if isinstance(text, Uri) else text.strip()
        if version := version_uri(text):
            self = super().__new__(cls, str(version))
            self.scheme, self.whole, self._secrets = "raywei", str(version), []
            return self
        if (parts := _URI.fullmatch(text)) is None:
            raise bad_argument("That is not a URI such as s3://bucket/folder.")
        scheme, user, password, place, query = parts.groups("")
        scheme, place = scheme.lower(), unquote(place).rstrip("/") or "/"
        # These show no more than the scheme: in a mistyped URI, any other part may be a key.
        if scheme not in SCHEMES:
            raise bad_argument(
                f"raywei cannot read a URI that begins {scheme}://. Use s3://, gs://, file:// or raywei://."
            )
        if scheme == "file" and (user or not place.startswith("/")):
            raise bad_argument("A folder's URI must have the form file:///shared/folder.")
        if scheme != "file" and (not _BUCKET.match(place) or (password and "@" in parts["place"])):
            raise bad_argument(
                f"A bucket's URI must have the form {scheme}://bucket/folder or {scheme}://key:secret@bucket/folder, "
                "with any other @ written as %40."
            )
        self = super().__new__(cls, f"{scheme}://{place}")
        login = ":".join(quote(unquote(part), safe="") for part in (user, password) if part)
        self.scheme = scheme
        self.whole = f"{scheme}://{login}{'@' * bool(login)}{quote(place, safe='/:')}{'?' * bool(query)}{query}"
        pairs = [pair.partition("=") for pair in query.split("&")]
        given = [password, user, *(value for name, _, value in pairs if name not in _HARMLESS)]
        forms = {form for part in given for form in (part, unquote(part), quote(unquote(part), safe=""))}
        self._secrets = sorted((form for form in forms if len(form) > 5), key=len, reverse=True)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Uri, (self.whole,)

    @property
    def name(self) -> str:
        return self.rpartition("/")[2]

    @property
    def parent(self) -> Uri:
        place, mark, query = self.whole.partition("?")
        return Uri(place.rpartition("/")[0] + mark + query)

    def scrub(self, text: str) -> str:
        text = scrub(text)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text


def as_source(source: T) -> T | Uri:
    """Wrap a URI in `Uri`. Any other value is returned unchanged."""
    return Uri(source) if isinstance(source, str) and _URI.match(source.lstrip()) else source


def is_readable(text: str) -> bool:
    return bool((parts := _URI.match(text)) and parts["scheme"].lower() in SCHEMES)


def scrub(text: str) -> str:
    """Another library's message, in one line and without its URIs' logins and queries."""
    return " ".join(_IN_TEXT.sub("", text).split())
