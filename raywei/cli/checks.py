"""`raywei prewarm --dry-run` and `--check`."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from raywei.cli import output
from raywei.common.progress import readable_size

if TYPE_CHECKING:
    from raywei.prewarming.checking import ModelCheck
    from raywei.prewarming.tasks import PrewarmTask
    from raywei.settings import Settings

_ACTIONS = {
    "nothing": "nothing",
    "complete": "complete what it has",
    "import": "import",
    "produce": "produce or import",
    "unknown": "unknown",
}
_PRODUCERS = {
    "tensors": "One node would read it, and the others import.",
    "vllm": "One vLLM engine would start, and the other nodes import.",
}


def run_checks(
    tasks: list[PrewarmTask], settings: Settings, root: object, remote: str | None, *, is_gate: bool, as_json: bool
) -> int:
    """Print the result, and return the exit code. `is_gate` stands for --check."""
    from raywei.cli.cluster import reaching
    from raywei.contracts.failures import BAD_INPUT_CODES, unavailable
    from raywei.prewarming.checking import check_tasks
    from raywei.prewarming.prewarm import warn_of_unknown_nodes
    from raywei.settings import ray_address

    with reaching(settings.address) as reach:
        if reach.cluster:
            warn_of_unknown_nodes(tasks)
        elif is_gate and (settings.address or ray_address()) != "local":
            head = reach.silent_head
            cause = f"The Ray head at {head} does not answer" if head else "No Ray cluster was found"
            raise unavailable(f"{cause}, so no node is known to be ready. `--address local` checks only this one.")
        own = settings if reach.cluster else settings.model_copy(update={"address": None})
        checks = check_tasks(tasks, own, root, alone=not reach.cluster)
    is_ready = all(check.is_ready for check in checks)
    failures = [check.failure for check in checks if check.failure]
    is_silent = any(node.action == "unknown" for check in checks for node in check.nodes)
    is_ok = is_ready if is_gate else not (failures or is_silent)
    if as_json:
        output.print_json({**reach._asdict(), "ok": is_ok, "ready": is_ready, "models": [*map(_describe, checks)]})
    else:
        _print(checks, remote, is_gate=is_gate)
        if not reach.cluster:
            output.say(reach.only("this node"))
    return 0 if is_ok else 2 if any(failure.code in BAD_INPUT_CODES for failure in failures) else 1


def _describe(check: ModelCheck) -> dict[str, Any]:
    facts = {"model": check.model, "for": check.library, "commit": check.commit, "source_bytes": check.source_bytes}
    nodes = [{**dataclasses.asdict(node), "ready": not node.reasons} for node in check.nodes]
    error = check.failure and output.describe_failure(check.failure)
    return {**facts, "ready": check.is_ready, "nodes": nodes, "error": error}


def _print(checks: list[ModelCheck], remote: str | None, *, is_gate: bool) -> None:
    rows = [
        (
            check.model,
            output.node_name(node.host, node.node),
            *("-" if size is None else readable_size(size) for size in (node.size_bytes, node.free_bytes)),
            ("no" if node.reasons else "yes") if is_gate else _ACTIONS[node.action],
            " ".join(node.reasons),
        )
        for check in checks
        for node in check.nodes
        if is_gate or not check.failure
    ]
    if rows:
        output.table(("MODEL", "NODE", "SIZE", "FREE DISK", "READY" if is_gate else "WOULD DO", "REASON"), rows)
    for check in checks:
        if check.failure:
            output.error(f"{check.model}: {check.failure.message}")
        elif not is_gate:
            output.say(_plan_for(check))
    if is_gate:
        nodes = {node.node for check in checks for node in check.nodes}
        unready = sum(not check.is_ready for check in checks)
        models, where = output.count(len(checks), "model"), output.count(len(nodes), "node")
        output.say(f"Not ready: {unready} of {models}." if unready else f"Ready: {models} on {where}.")
    else:
        output.say(f"{f'The artifacts would be pushed to {remote}. ' if remote else ''}Nothing was changed.")


def _plan_for(check: ModelCheck) -> str:
    facts = [f"at {check.commit[:7]}"] if check.commit else []
    facts += [f"{readable_size(check.source_bytes)} of weights"] if check.source_bytes is not None else []
    if any(node.action == "produce" for node in check.nodes):
        plan = _PRODUCERS.get(check.library, f"{check.library} would load it once, and the other nodes import.")
    elif all(node.action == "unknown" for node in check.nodes):
        plan = "No node could be examined."
    else:
        plan = "Its artifacts exist, so no engine would start." if check.library == "vllm" else "Its artifacts exist."
    return f"{', '.join([check.model, *facts])}: {plan}"
