"""`raywei publish`, `raywei versions` and `raywei promote`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.common import Address, Json, Root, reporting

if TYPE_CHECKING:
    from raywei.publishing.api import Version

Name = Annotated[str, typer.Argument(help="The name that raywei://NAME refers to.")]


def publish(
    name: Name,
    source: Annotated[str, typer.Argument(help="A Hub id, a folder, a file or a URI.")],
    promote: Annotated[bool, typer.Option(help="Make it the current version.")] = True,
    label: Annotated[list[str] | None, typer.Option(help="A note to keep with it, as NAME=VALUE. Repeatable.")] = None,
    config_from: Annotated[str | None, typer.Option(help="A source of the config and tokenizer that it lacks.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the source.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="The folder inside the source that has the model.")] = None,
    variant: Annotated[str | None, typer.Option(help="Such as fp16, for model.fp16.safetensors.")] = None,
    keep: Annotated[
        int | None, typer.Option(help="How many versions to keep.", show_default="as before, else 8")
    ] = None,
    push: Annotated[bool, typer.Option("--push", help="Also upload it to RAYWEI_REMOTE.")] = False,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Store a checkpoint on this node as the next version of a name."""
    with reporting(as_json):
        from raywei.cli.bars import progress_bars
        from raywei.common.progress import readable_size
        from raywei.contracts.failures import bad_argument
        from raywei.publishing import api

        if bad := [one for one in label or () if "=" not in one[1:]]:
            raise bad_argument(f"--label takes NAME=VALUE, and not {bad[0]!r}.")
        options: dict[str, Any] = {"revision": revision, "subfolder": subfolder, "variant": variant, "root": root}
        options |= {"labels": dict(one.split("=", 1) for one in label or ()), "config_from": config_from}
        with _cluster(address) as cluster, progress_bars():
            version = api.publish(name, source, promote=promote, keep=keep, push=push, **options)
        if as_json:
            output.print_json({"cluster": cluster, "version": _describe(version)})
            return
        state = (
            "It is current."
            if version.is_current
            else f"`raywei promote {version.name} {version.number}` makes it current."
        )
        output.say(f"Published {version.uri}: {readable_size(version.size)}. {state}")


def versions(
    name: Annotated[str | None, typer.Argument(help="Only this name.")] = None,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """List published versions, and which are current."""
    with reporting(as_json):
        from raywei.common.progress import readable_size
        from raywei.publishing import api

        with _cluster(address) as cluster:
            found = api.versions(name, root=root)
        if as_json:
            output.print_json({"cluster": cluster, "versions": [*map(_describe, found)]})
            return
        if not found:
            output.say("Nothing is published.")
            return
        rows = [
            (
                one.uri,
                "yes" if one.is_current else "",
                f"{one.time:%Y-%m-%d %H:%M:%S} UTC",
                readable_size(one.size),
                " ".join(f"{key}={value}" for key, value in one.labels.items()),
            )
            for one in found
        ]
        output.table(("VERSION", "CURRENT", "PUBLISHED", "SIZE", "LABELS"), rows)


def promote(
    name: Name,
    number: Annotated[int, typer.Argument(help="The version's number.")],
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Make a version the current one, or go back to an earlier one."""
    with reporting(as_json):
        from raywei.publishing import api

        with _cluster(address) as cluster:
            version = api.promote(name, number, root=root)
        if as_json:
            output.print_json({"cluster": cluster, "version": _describe(version)})
            return
        output.say(f"{version.uri} is current. `raywei rollout` moves a running Serve application to it.")


@contextlib.contextmanager
def _cluster(address: str | None) -> Iterator[str | None]:
    from raywei.cli.cluster import joined
    from raywei.settings import read_settings

    with joined(read_settings(address=address).address) as cluster:
        if cluster is None:
            output.notice("No Ray cluster was found, so only this node's store is used.")
        yield cluster


def _describe(version: Version) -> dict[str, Any]:
    facts = {name: getattr(version, name) for name in ("name", "number", "uri", "labels", "is_current")}
    return facts | {"time": version.time.timestamp(), "size_bytes": version.size}
