"""`raywei prewarm`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raywei.cli import output
from raywei.cli.checks import run_checks
from raywei.cli.common import Address, Json, Root, reporting
from raywei.cli.pairs import parse_kwargs, parse_pairs
from raywei.cli.push import describe_pushed, print_pushed
from raywei.cli.remote import stoppable

if TYPE_CHECKING:
    from raywei.contracts.parallel import Parallel


def prewarm(
    source: Annotated[str | None, typer.Argument(help="A Hub id, folder, file or URI.", show_default=False)] = None,
    plan: Annotated[Path | None, typer.Option("--file", "-f", help="A YAML plan of several models.")] = None,
    serve_config: Annotated[Path | None, typer.Option(help="A Serve YAML, whose vLLM engines to warm.")] = None,
    key: Annotated[list[str] | None, typer.Option(help="An artifact of a node or the remote. Repeatable.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every artifact that any node has.")] = False,
    dtype: Annotated[str | None, typer.Option(help="bf16, fp16, fp32 or fp64.", show_default="as saved")] = None,
    keep_dtype: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Tensors that --dtype leaves as saved. Repeatable.")
    ] = None,
    tp: Annotated[int, typer.Option(help="The tensor-parallel size.")] = 1,
    tp_plan: Annotated[Path | None, typer.Option(help="A YAML or JSON plan, or auto for the library's.")] = None,
    pp: Annotated[int, typer.Option(help="The number of pipeline stages.")] = 1,
    dp: Annotated[int, typer.Option(help="The data-parallel size, which matters only to experts.")] = 1,
    expert_parallel: Annotated[
        bool, typer.Option("--expert-parallel", help="Spread the experts over the TP and DP ranks.")
    ] = False,
    hsdp: Annotated[int, typer.Option(help="The number of HSDP shards.")] = 1,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    subfolder: Annotated[str | None, typer.Option(help="Where in the source the weights are, such as unet.")] = None,
    variant: Annotated[str | None, typer.Option(help="The weights' variant, such as fp16.")] = None,
    purpose: Annotated[str, typer.Option("--for", help="tensors, transformers, diffusers or vllm.")] = "tensors",
    cls: Annotated[
        str | None, typer.Option("--class", help="The class that loads it.", show_default="the one it was saved from")
    ] = None,
    kwarg: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="An argument of that loader. Repeatable.")
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only nodes with this Ray label. Repeatable.")
    ] = None,
    resource: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=AMOUNT]", help="Only nodes with this resource. Repeatable.")
    ] = None,
    pin: Annotated[bool | None, typer.Option(help="Keep the artifacts in memory, or stop doing so.")] = None,
    push: Annotated[bool, typer.Option("--push", help="Upload the artifacts to RAYWEI_REMOTE too.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Go on to warm nodes as they join, until stopped.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Validate it, and show what would be done.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 0 only if every chosen node is ready.")] = False,
    root: Root = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Make a model's artifacts once, and put them on every node. Each rank's first load is then a hit."""
    with reporting(as_json):
        from raywei.cli.bars import progress_bars
        from raywei.cli.cluster import reaching_or_embedded
        from raywei.prewarming.distribution import run_prewarm
        from raywei.prewarming.options import PrewarmOptions
        from raywei.prewarming.prewarm import make_tasks, warn_of_unknown_nodes
        from raywei.prewarming.pushing import remote_of
        from raywei.prewarming.tasks import Selector
        from raywei.settings import read_settings, read_yaml

        started, settings = time.monotonic(), read_settings(root=root, address=address)
        rules = tp_plan and ("auto" if str(tp_plan) == "auto" else read_yaml(str(tp_plan), "The plan"))
        selector = Selector.of(parse_pairs("--label", label, None), parse_pairs("--resource", resource, "1"))
        kwargs = parse_kwargs(kwarg)
        parallel, where = _parallel(tp, pp, dp, expert_parallel, hsdp), (revision, subfolder, variant)
        wanted = PrewarmOptions(dtype, tp, rules, *where, parallel, purpose, cls, kwargs or None, keep_dtype or None)
        if everything and key:
            raise _bad("Give --all or --key, not both.")
        tasks = make_tasks(source, "all" if everything else key or (), plan, pin, selector, None, wanted, serve_config)
        remote = remote_of(settings).name if push else None
        if dry_run or check:
            if (dry_run and check) or watch or (check and push):
                raise _bad("Give --dry-run or --check alone: neither goes with --watch, nor --check with --push.")
            with stoppable():
                raise typer.Exit(run_checks(tasks, settings, root, remote, is_gate=check, as_json=as_json))
        with reaching_or_embedded(settings.address) as reach, stoppable(), progress_bars() as finished:
            if cluster := reach.cluster:
                warn_of_unknown_nodes(tasks)
            else:  # an embedded Ray's plasma ends with this command, so staging there would be wasted
                settings = settings.model_copy(update={"carrier": "file", "address": None})
            report = run_prewarm(tasks, settings, root, watch=watch, observer=finished, alone=not cluster, push=push)
        seconds, results = round(time.monotonic() - started, 3), [*map(output.describe_result, report.results)]
        result = {**reach._asdict(), "ok": report.ok, "seconds": seconds, "results": results}
        result |= {"pushed": [*map(describe_pushed, report.pushed)]} if push else {}
        (output.print_json if as_json else output.print_prewarmed)(result)
        if not (cluster or as_json):
            output.say(reach.only("this node"))
        if remote and not as_json:
            print_pushed(report.pushed, remote)
    if not report.ok:
        raise typer.Exit(1)


def _parallel(tp: int, pp: int, dp: int, experts: bool, hsdp: int) -> Parallel | None:
    from raywei.contracts.parallel import Parallel

    if (pp, dp, experts, hsdp) == (1, 1, False, 1):
        return None
    if hsdp < 1:
        raise _bad(f"--hsdp must be 1 or more, not {hsdp}.")
    try:
        return Parallel(
            tp,
            pipeline_parallel_size=pp,
            data_parallel_size=dp,
            enable_expert_parallel=experts,
            use_hsdp=hsdp > 1,
            hsdp_shard_size=hsdp,
        )
    except ValueError as fault:
        raise _bad(f"--tp, --pp, --dp, --expert-parallel and --hsdp make no valid {fault}.") from None


def _bad(message: str) -> Exception:
    from raywei.contracts.failures import bad_argument

    return bad_argument(message)
