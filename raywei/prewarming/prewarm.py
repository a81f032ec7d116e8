"""`raywei.prewarm`."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from raywei.cluster import ray_private
from raywei.cluster.connection import RUN_ON_A_NODE
from raywei.cluster.kv import KVError
from raywei.cluster.nodes import alive_nodes
from raywei.contracts.failures import bad_argument, unavailable
from raywei.contracts.parallel import Parallel
from raywei.prewarming.checking import as_report, check_tasks
from raywei.prewarming.distribution import Observer, run_prewarm
from raywei.prewarming.options import PrewarmOptions
from raywei.prewarming.pinning import with_owners
from raywei.prewarming.plans import read_plan
from raywei.prewarming.results import NodeResult, PrewarmReport
from raywei.prewarming.serve_config import is_llm_config, loaders_of, read_serve_config
from raywei.prewarming.tasks import PrewarmTask, Selector
from raywei.runtime.connection import joined
from raywei.settings import Settings, ray_address, read_settings
from raywei.sources.hub_api import Token

if TYPE_CHECKING:
    import torch
    from ray.serve.llm import LLMConfig

log = logging.getLogger("raywei")


def prewarm(
    source: str | os.PathLike[str] | LLMConfig | Sequence[LLMConfig] | None = None,
    *,
    dtype: str | torch.dtype | None = None,
    keep_dtype: str | Sequence[str] | None = None,
    tp_size: int = 1,
    tp_plan: Mapping[str, Any] | Literal["auto"] | None = None,
    parallel: Parallel | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    for_: str = "tensors",
    cls: type | str | None = None,
    kwargs: Mapping[str, Any] | None = None,
    keys: Sequence[str] | Literal["all"] = (),
    plan: str | os.PathLike[str] | None = None,
    serve_config: str | os.PathLike[str] | None = None,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    pin: bool | None = None,
    push: bool = False,
    watch: bool = False,
    check: bool = False,
    root: str | os.PathLike[str] | None = None,
    observer: Observer | None = None,
) -> PrewarmReport:
    """Warm one `source`, some `keys` or a YAML `plan` on all nodes, or those that have `labels` and `resources`.

    One node reads the checkpoint and the others import from it. With no Ray, this node is warmed. A node that
    fails stops no other: check `report.ok`. `observer` hears of each result as it comes; without one, failures
    are logged. Bad input that leaves nothing to warm raises.

    `for_` is "tensors", for `raywei.load`, or "transformers" or "diffusers", for
    `raywei.from_pretrained(cls, source, **kwargs)`. `cls` is by default the class that the source was saved from.
    For "vllm", `kwargs` are the engine's arguments, which a `serve_config` file may give in the source's place.
    The source may also be an `LLMConfig` from `raywei.for_serve`, or a list of them.

    `keys="all"` stands for every artifact that any node has, vLLM-Omni's too.

    `pin=True` keeps the artifacts in memory until `pin=False`, or until the same call finds a new commit or version
    and moves the pin there. `watch` goes on to warm nodes as they join, and returns when it is interrupted. `push`
    uploads the artifacts to RAYWEI_REMOTE: see `report.pushed`.

    `check=True` changes nothing. Each node that would not hit gets a failure with the reason, and none has `artifacts`.
    """
    if not isinstance(push, bool):
        raise bad_argument("push must be True or False. RAYWEI_REMOTE says where to.")
    if check and (watch or push):
        raise bad_argument("check changes nothing, so it cannot go with watch or push.")
    if ray_private.is_client():  # it would warm the client's machine, and report success
        raise bad_argument(f"A prewarm cannot run through Ray Client. {RUN_ON_A_NODE}")
    settings = read_settings(root=root)
    wanted = PrewarmOptions(
        dtype, tp_size, tp_plan, revision, subfolder, variant, parallel, for_, cls, kwargs, keep_dtype
    )
    tasks = make_tasks(source, keys, plan, pin, Selector.of(labels, resources), token, wanted, serve_config)
    with joined(settings):
        warn_of_unknown_nodes(tasks)
        if check:
            _require_named_cluster(settings)
            return as_report(check_tasks(tasks, settings, root, alone=False))
        return run_prewarm(tasks, settings, root, watch=watch, observer=observer or _log_failure, push=push)


def make_tasks(
    source: Any,
    keys: Sequence[str],
    plan: str | os.PathLike[str] | None,
    pin: bool | None,
    selector: Selector,
    token: Token,
    wanted: PrewarmOptions,
    serve_config: str | os.PathLike[str] | None,
) -> list[PrewarmTask]:
    if (source is not None) + bool(keys) + (plan is not None) + (serve_config is not None) != 1:
        raise bad_argument("Give one of these: a source, keys, a plan or a Serve config.")
    if is_llm_config(config := serve_config if source is None else source):
        if wanted not in (PrewarmOptions(), PrewarmOptions(for_="vllm")):
            raise bad_argument("An LLMConfig has all of the engine's arguments, so give no others with it.")
        loaders = loaders_of(config, token)
        return with_owners([PrewarmTask(None, (), pin, (selector,), loader=one) for one in loaders], None)
    if source is not None:
        _require_no_plan(source)
        return with_owners([dataclasses.replace(wanted.task(source, token), pin=pin, selectors=(selector,))], None)
    if serve_config is not None and wanted in (PrewarmOptions(), PrewarmOptions(for_="vllm")):
        loaders = read_serve_config(os.fsdecode(serve_config), token)
        tasks = [PrewarmTask(None, pin=pin, selectors=(selector,), loader=loader) for loader in loaders]
        return with_owners(tasks, os.fsdecode(serve_config))
    if given := [name for name, value in vars(wanted).items() if value != getattr(PrewarmOptions, name)]:
        raise bad_argument(f"{given[0].rstrip('_')} goes with a source, not with keys, a plan or a Serve config.")
    if plan is not None:
        return with_owners(read_plan(os.fsdecode(plan), token, pin, selector), os.fsdecode(plan))
    if keys == "all":
        return [PrewarmTask(None, pin=pin, selectors=(selector,), everything=True)]
    return [PrewarmTask(None, (keys,) if isinstance(keys, str) else tuple(keys), pin, (selector,))]


def warn_of_unknown_nodes(tasks: list[PrewarmTask]) -> None:
    """Say what the nodes have, where a task asks for what none has. A watch would otherwise wait in silence."""
    if (selectors := [one for task in tasks for one in task.selectors if one]) and ray_private.connected_node():
        with contextlib.suppress(KVError):  # which the prewarm itself reports
            nodes = [*alive_nodes().values()]
            for message in dict.fromkeys(miss for selector in selectors for miss in selector.misses(nodes)):
                log.warning("%s", message)


def _require_named_cluster(settings: Settings) -> None:
    """A check of this node alone must not pass for a check of the cluster that the environment names."""
    if ray_private.connected_node() or (settings.address or ray_address() or "local") == "local":
        return
    if settings.address:
        raise unavailable(f"The Ray cluster at {settings.address} does not answer.")
    raise unavailable("RAY_ADDRESS names a cluster that this process has not joined. Call ray.init() before the check.")


def _require_no_plan(source: object) -> None:
    path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
    if path.lower().endswith((".yaml", ".yml")) and os.path.isfile(os.path.expanduser(path)):
        raise bad_argument(
            f"{path} is a YAML file, not a model. Give a plan with -f (plan= in Python), "
            "and a Serve config with --serve-config (serve_config=)."
        )


def _log_failure(result: NodeResult) -> None:
    if result.failure:
        where = f" on {result.host}" if result.host else ""
        log.warning("raywei could not prewarm %s%s: %s", result.model, where, result.failure.message)
