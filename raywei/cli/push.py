"""`raywei push`."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raywei.cli import output
from raywei.cli.common import Address, Json, Root, reporting

if TYPE_CHECKING:
    from raywei.admin.revisions import StoredModel
    from raywei.prewarming.results import PushedArtifact


def push(
    keys: Annotated[list[str] | None, typer.Argument(help="Artifacts' keys, or their first digits.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="NAME or NAME@REVISION, as in `ls`. Repeatable.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every artifact and compile cache.")] = False,
    to: Annotated[str | None, typer.Option(help="A URI or a shared folder.", show_default="RAYWEI_REMOTE")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what is there already.")] = False,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Upload artifacts to the remote store. A new cluster then starts from them."""
    with reporting(as_json):
        from raywei.cli.bars import progress_bars
        from raywei.cli.cluster import reaching
        from raywei.contracts.failures import bad_argument
        from raywei.prewarming import pushing
        from raywei.settings import read_settings
        from raywei.store.keys import full_key

        if everything == bool(keys or model):
            raise bad_argument("Say what to push: keys and --model, or else --all.")
        if to == "":
            raise bad_argument("--to is empty.")
        to = os.path.abspath(to) if to and to.startswith(".") else to
        started, settings = time.monotonic(), read_settings(root=root, address=address, remote=to)
        remote = pushing.remote_of(settings).name
        with reaching(settings.address) as reach, progress_bars():
            inventory = pushing.take_inventory(settings)
            chosen = sorted(inventory.names) if everything else [full_key(key, inventory.names) for key in keys or ()]
            for name in model or ():
                chosen += _keys_named(name, inventory.models)
            pushed = pushing.push([*dict.fromkeys(chosen)], inventory, settings, force=force)
        ok = not (inventory.problems or any(artifact.failure for artifact in pushed))
        if as_json:
            facts = {**reach._asdict(), "remote": remote, "ok": ok, "seconds": round(time.monotonic() - started, 3)}
            output.print_json(facts | {"pushed": [*map(describe_pushed, pushed)], "problems": inventory.problems})
        else:
            for problem in inventory.problems:
                output.error(problem)
            print_pushed(pushed, remote)
            if reach.silent_head:
                output.say(reach.only("this node's store"))
    if not ok:
        raise typer.Exit(1)


def describe_pushed(artifact: PushedArtifact) -> dict[str, Any]:
    failure = artifact.failure
    error = failure and {"code": failure.code, "message": failure.message, "retryable": failure.retryable}
    return {name: getattr(artifact, name) for name in ("key", "name", "size_bytes", "uploaded")} | {"error": error}


def print_pushed(pushed: Sequence[PushedArtifact], remote: str) -> None:
    from raywei.common.progress import readable_size

    if done := [artifact for artifact in pushed if not artifact.failure]:
        rows = [
            (a.key[:12], a.name, readable_size(a.size_bytes), "pushed" if a.uploaded else "already there") for a in done
        ]
        output.table(("KEY", "MODEL", "SIZE", "OUTCOME"), rows)
    for artifact in pushed:
        if artifact.failure:
            output.error(f"{artifact.key[:12]}: {artifact.failure.message}")
    sizes = [artifact.size_bytes for artifact in done if artifact.uploaded]
    line = f"Pushed {output.count(len(sizes), 'artifact')} to {remote}: {readable_size(sum(sizes))}."
    output.say(f"{line} {len(pushed) - len(done)} of {len(pushed)} failed." if len(done) < len(pushed) else line)


def _keys_named(text: str, models: dict[str, set[StoredModel]]) -> list[str]:
    from raywei.cli.names import choose_model
    from raywei.contracts.failures import bad_argument

    choice, mismatch = choose_model(text, set().union(*models.values()))
    if mismatch:
        raise bad_argument(mismatch)
    return sorted(key for key, stored in models.items() if any(map(choice.matches, stored)))
