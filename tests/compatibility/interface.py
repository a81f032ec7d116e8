"""Describes the imported raywei's public interface as JSON, and finds what a later description breaks."""

import dataclasses
import enum
import inspect
import pkgutil
import re
from pathlib import Path

import typer

import raywei
from testkit.helpers import IDENTITY, producer, runtime

# Documented, named by an entry point, or found in what users have pickled.
IMPORT_PATHS = (
    "raywei.cli.main:main",
    "raywei.cluster.connection:embedded_ray",
    "raywei.integrations.vllm.mirror:MirrorCallback",
    "raywei.integrations.vllm.plugin:register",
    "raywei.models.offload:_Hook",
    "raywei.offloading.offload:_Hook",
    "raywei.runtime.outside.uris:Uri",
    "raywei.sources.uris:Uri",
    "raywei.settings:read_settings",
)
MADE_BY_RAYWEI = ("HostWeightLease", "CompileCache")  # so their constructors are not public
STORE_METHODS = ("lookup", "get_or_build", "inspect_domain", "inspect_artifact", "cleanup")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
REQUIRED = "<required>"


def describe(root):
    """Maps each public name to its facts. `root` is a scratch store, for the attributes that only instances have."""
    found = {}
    for name in raywei.__all__:
        found |= _describe(f"raywei.{name}", getattr(raywei, name))
    for path in IMPORT_PATHS:
        found[path] = _facts_of_path(path)
    return found | _instances(root) | _commands() | _settings()


def breaks(released, current):
    """One line for each way in which a program written against `released` could fail on `current`."""
    lines = []
    for name, facts in released.items():
        if name not in current:
            lines.append(f"{name} is gone")
            continue
        for fact, before in facts.items():
            now = current[name].get(fact)
            if fact == "parameters":
                lines += [f"{name}: {line}" for line in _parameter_breaks(before, now or [])]
            elif not (set(before) <= set(now or ()) if isinstance(before, list) else before == now):
                lines.append(f"{name}: {fact} was {before}, and is {now}")
    return lines


def _parameter_breaks(before, now):
    by_name = {name: (position, kind, default) for position, (name, kind, default) in enumerate(now)}
    for position, (name, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            if kind not in [kind for _, kind, _ in now]:
                yield f"*{name} is gone"
        elif name not in by_name:
            yield f"{name} is gone"
        elif kind in POSITIONAL and (by_name[name][0] != position or by_name[name][1] not in POSITIONAL):
            yield f"{name} is no longer positional argument {position}"
        elif default not in (REQUIRED, by_name[name][2]):
            yield f"the default of {name} was {default}, and is {by_name[name][2]}"
    for name, kind, default in now:
        if default == REQUIRED and not kind.startswith("VAR_") and name not in [name for name, _, _ in before]:
            yield f"{name} is new, and has no default"


def _describe(name, value):
    if not inspect.isclass(value):
        return {name: _signature(value)}
    if issubclass(value, enum.Enum):
        return {name: {}} | {f"{name}.{member.name}": {"value": member.value} for member in value}
    bases = [base.__name__ for base in value.__mro__ if base.__module__ == "builtins" or base.__name__ in dir(raywei)]
    found = {name: {"bases": bases}}
    has_constructor = dataclasses.is_dataclass(value) or "__init__" in vars(value) or issubclass(value, tuple)
    if has_constructor and value.__name__ not in MADE_BY_RAYWEI:
        found[f"{name}()"] = _signature(value)
    own = [base for base in value.__mro__ if base.__module__.startswith("raywei")]
    for member in {member for base in own for member in (*vars(base), *vars(base).get("__annotations__", ()))}:
        if not member.startswith("_") or member in ("__enter__", "__exit__"):
            found[f"{name}.{member}"] = _signature(getattr(value, member, None))
    return found


def _signature(value):
    if not (inspect.isfunction(value) or inspect.ismethod(value) or inspect.isclass(value)):
        return {}
    parameters = inspect.signature(value).parameters.values()
    return {"parameters": [[one.name, one.kind.name, _default(one)] for one in parameters]}


def _default(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    is_plain = isinstance(parameter.default, str | int | float | tuple | None)
    return repr(parameter.default) if is_plain else "<object>"


def _facts_of_path(path):
    if path.endswith("MirrorCallback"):  # Importing it needs Serve LLM, and tests/system does that.
        module, _, name = path.partition(":")
        source = Path(raywei.__file__).parent.parent.joinpath(*module.split(".")).with_suffix(".py")
        return {"exists": source.exists() and bool(re.search(rf"^(class|from) .*\b{name}\b", source.read_text(), re.M))}
    try:
        return {"exists": callable(pkgutil.resolve_name(path))}
    except (ImportError, AttributeError):
        return {"exists": False}


def _instances(root):
    opened = runtime(root)
    with opened.resolve(IDENTITY, producer=producer()).lease as lease, raywei.compile_cache("x", root=root) as cache:
        instances = {
            "runtime": (opened, dir(opened)),
            "runtime.store": (opened.store, STORE_METHODS),
            "lease": (lease, dir(lease)),
            "compile_cache": (cache, dir(cache)),
        }
        return {
            f"<{name}>.{member}": _signature(getattr(instance, member))
            for name, (instance, members) in instances.items()
            for member in members
            if not member.startswith("_")
        }


def _commands():
    from raywei.cli.main import app

    group, found = typer.main.get_command(app), {}
    for words, command in {"raywei": group, **{f"raywei {n}": c for n, c in group.commands.items()}}.items():
        found[words] = {}
        for one in command.params:
            facts = {"default": repr(one.default), "repeatable": one.multiple or one.nargs < 0, "needed": one.required}
            if one.param_type_name == "argument":
                found[f"{words} ARGUMENT"] = facts
            else:
                found |= {f"{words} {flag}": facts | {"switch": one.is_flag} for flag in one.opts + one.secondary_opts}
    return found


def _settings():
    from raywei.settings import read_settings

    defaults = read_settings(root="/store").model_dump(mode="json")
    return {f"RAYWEI_{name.upper()}": {"default": default} for name, default in defaults.items()}
