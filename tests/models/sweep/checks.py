"""Comparing raywei's cold and warm loads of one class with its library's own."""

import re
import tempfile
from typing import NamedTuple

import diffusers
import torch
import transformers as hf

import raywei
from tests.models import zoo
from tests.models.sweep import tiny

EXACT, REFUSED, SKIPPED, WRONG = "exact", "refused", "skipped", "WRONG"
PACKAGES = {"transformers": hf, "diffusers": diffusers.models, "pipelines": diffusers.pipelines}
SCALARS = (type(None), bool, int, float, str, torch.dtype)


class Result(NamedTuple):
    """EXACT is cached and equal. REFUSED is equal, but loaded the ordinary way for a stated reason."""

    verdict: str
    detail: str = ""


def names(kind):
    """Of all classes of one kind. A few of the libraries' other classes come along, and are skipped."""
    if kind == "transformers":
        tables = (table for name, table in vars(hf.models.auto.modeling_auto).items() if name.endswith("_NAMES"))
        entries = (entry for table in tables for entry in table.values())
        found = {name for entry in entries for name in ([entry] if isinstance(entry, str) else entry)}
        return sorted(name for name in found if not name.endswith("Config"))
    return sorted(
        name
        for name in PACKAGES[kind]._class_to_module
        if name[0].isupper()
        and ("Pipeline" in name) == (kind == "pipelines")
        and not re.search("^AutoPipe|Output$|Mixin$|Config$|Name$", name)
    )


def describe(value, depth=4):
    if isinstance(value, torch.Tensor):
        return [str(value.dtype), list(value.shape), value.requires_grad, value.is_meta or zoo.digest(value)]
    if isinstance(value, hf.PreTrainedConfig | hf.GenerationConfig):
        return repr(value.to_dict())
    if depth and isinstance(value, dict):
        return {str(name): describe(item, depth - 1) for name, item in value.items()}
    if depth and isinstance(value, list | tuple | set):
        items = [describe(item, depth - 1) for item in value]
        return sorted(items, key=repr) if isinstance(value, set) else items
    return repr(value) if isinstance(value, SCALARS) else type(value).__name__


def portrait(model):
    """Its tensors, their ties and shared storage, and every attribute of every module."""
    found, storages = {"class": type(model), **zoo.portrait(model)}, {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        found[f"storage of {name}"] = tensor.numel() and storages.setdefault(tensor.untyped_storage().data_ptr(), name)
    described = {}  # by id, since many modules hold one config
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if "_hooks" in name and isinstance(value, dict):  # which are kept by numbers that differ between models
                found[f"attribute {path}.{name}"] = len(value)
            elif name not in ("_parameters", "_buffers"):
                described[id(value)] = described.get(id(value)) or describe(value)
                found[f"attribute {path}.{name}"] = described[id(value)]
    return found


def models_in(result):
    if isinstance(result, torch.nn.Module):
        return {"": result}
    return {name: part for name, part in result.components.items() if isinstance(part, torch.nn.Module)}


def seeded(load, *arguments, **options):
    torch.manual_seed(0)
    return load(*arguments, **options)


def compare(cls, ordinary, folder, root, **options):
    """Raises AssertionError for a difference, and returns the reason why a model was not cached, if one was not."""
    expected, reason = {name: portrait(model) for name, model in models_in(ordinary).items()}, None
    for allowed in ({"local_production", "local_hit"}, {"local_hit"}):
        ours = seeded(raywei.from_pretrained, cls, folder, root=root, **options)
        assert (type(ours), models_in(ours).keys()) == (type(ordinary), expected.keys())
        assert describe(ours.config) == describe(ordinary.config), "its config differs"
        whole = raywei.report(ours)
        for name, model in models_in(ours).items():
            report = whole.components.get(name, whole)
            if report.reason:
                assert report.reason.endswith("(producer_unsupported)"), report.reason
                assert (report.outcome, report.carrier) == ("canonical_fallback", "private")
                reason = report.reason
            else:
                assert report.outcome in allowed, f"{name} {report.outcome}"
                files = {path.rpartition("/")[0] for path in zoo.backing(model)}
                assert files <= {f"{root}/artifacts/{report.identity.key}"}, f"{name} lies in {files}"
            found = portrait(model)
            different = {
                key for key in found.keys() | expected[name].keys() if found.get(key) != expected[name].get(key)
            }
            if different and report.reason:  # leave out what two loads by the library itself disagree on
                again = portrait(models_in(cls.from_pretrained(folder, **options))[name])
                different -= {key for key in again if again[key] != expected[name][key]}
            assert not different, f"{name} differs in {sorted(different)[:4]}"
    return reason


def prepare(kind, name, folder):
    """Saves an instance. Returns the options to load it with, and the library's own load through each class."""
    cls = getattr(PACKAGES[kind], name)
    built = seeded(tiny.pipeline if kind == "pipelines" else tiny.model, cls)
    built.save_pretrained(folder)
    loaders, options = [cls], {}
    if kind == "pipelines":
        loaders.insert(0, diffusers.DiffusionPipeline)
        options = {name: None for name, part in built.components.items() if part is None}
    return options, {loader: seeded(loader.from_pretrained, folder, **options) for loader in loaders}


def check(kind, name):
    """SKIPPED is for a class that cannot be built, or that its own library cannot save and load."""
    with tempfile.TemporaryDirectory() as scratch:
        try:
            options, loads = prepare(kind, name, folder := f"{scratch}/source")
        except Exception as fault:
            return Result(SKIPPED, f"{type(fault).__name__}: {fault}")
        try:
            reasons = [compare(cls, loads[cls], folder, f"{scratch}/{cls.__name__}", **options) for cls in loads]
        except Exception as fault:
            return Result(WRONG, f"{type(fault).__name__}: {fault}")
        return Result(REFUSED, reason) if (reason := next(filter(None, reasons), None)) else Result(EXACT)
