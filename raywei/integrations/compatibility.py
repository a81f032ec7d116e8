"""Whether a new source differs from the running one in its weights alone.

Saving rewrites a config or a tokenizer in the saving library's own form. So files that differ are compared again
as transformers reads them.
"""

from __future__ import annotations

import codecs
import contextlib
import copy
import json
import logging
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from raywei.contracts.failures import bad_source
from raywei.contracts.text import brief
from raywei.sources.folder import unreadable

log = logging.getLogger("raywei")

# A folder has a tokenizer if it has one of these.
_VOCABULARIES = frozenset(
    "tokenizer.json tokenizer.model tekken.json tiktoken.model spiece.model sentencepiece.bpe.model spm.model "
    "source.spm target.spm vocab.json vocab.txt".split()
)
TOKENIZER_FILES = _VOCABULARIES | frozenset(
    "tokenizer_config.json special_tokens_map.json added_tokens.json merges.txt chat_template.jinja "
    "chat_template.json".split()
)
# These say who saved a model and how, or what a call returns by default. So does a name that begins with "_".
_IDLE = frozenset(
    "transformers_version dtype torch_dtype use_cache output_attentions output_hidden_states return_dict "
    "gradient_checkpointing distributed_config problem_type label2id unsloth_version".split()
)
_CURE = "Only weights can be swapped, so load it afresh."


def require_same_config(
    running: Mapping[str, Any], new: Mapping[str, Any], label: str, *, with_defaults: bool = True
) -> None:
    """Raise BadInputError unless two configs, of transformers or diffusers, build the same model.

    Each is a parsed config.json or a config's `to_dict()`. `label` names the new one's source.
    """
    if (found := _difference(running, new)) and with_defaults:
        found = _difference(_with_defaults(running), _with_defaults(new))
    if found:
        name, ours, theirs = found
        kind = "architecture" if name in ("model_type", "architectures", "_class_name") else "config"
        raise bad_source(
            f"{label} has another {kind} than the running model: its {name} is {brief(theirs)}, "
            f"not {brief(ours)}. {_CURE}"
        )


def require_same_tokenizer(running: str, new: str, label: str) -> None:
    """Raise BadInputError if two local folders have tokenizers that differ. One that has none passes."""
    require_same_tokenizer_files(tokenizer_files(running), tokenizer_files(new), label)


def require_same_tokenizer_files(running: Mapping[str, bytes], new: Mapping[str, bytes], label: str) -> None:
    """As `require_same_tokenizer`, for what `tokenizer_files` returned."""
    if not (running and new):
        return
    names = sorted((running.keys() | new.keys()) & TOKENIZER_FILES)
    differing = [name for name in names if _parsed(name, running.get(name)) != _parsed(name, new.get(name))]
    if differing and (ours := _behaviour(running)) and (theirs := _behaviour(new)):
        differing = [part for part in ours | theirs if ours.get(part) != theirs.get(part)]
    if differing:
        raise bad_source(f"{label} has another tokenizer than the running model: its {differing[0]} differs. {_CURE}")


def has_tokenizer(names: Iterable[str]) -> bool:
    return not _VOCABULARIES.isdisjoint(names)


def tokenizer_files(folder: str) -> dict[str, bytes]:
    """Read what a folder's tokenizer is made of, or nothing if it has none. The config may name its class."""
    paths = [path for name in (*TOKENIZER_FILES, "config.json") if (path := Path(folder, name)).is_file()]
    if not has_tokenizer(path.name for path in paths):
        return {}
    try:
        return {path.name: path.read_bytes().removeprefix(codecs.BOM_UTF8) for path in paths}
    except OSError as fault:
        raise unreadable(str(fault.filename or folder), fault) from None


def _difference(ours: Mapping[Any, Any], theirs: Mapping[Any, Any]) -> tuple[str, Any, Any] | None:
    """Return the first field that differs, with both values. An absent field equals None."""
    ours, theirs = ({str(name): value for name, value in config.items()} for config in (ours, theirs))
    first = ("model_type", "_class_name", "architectures")
    for name in (*first, *sorted((ours.keys() | theirs.keys()) - {*first})):
        one, other = ours.get(name), theirs.get(name)
        if name in _IDLE or (name.startswith("_") and name not in first):
            continue
        if name in first and not (one and other):  # a config that was never saved lacks them
            continue
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            if inner := _difference(one, other):
                return f"{name}.{inner[0]}", inner[1], inner[2]
        elif _listed(one) != _listed(other):
            return name, one, other
    return None


def _listed(value: Any) -> Any:
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def _with_defaults(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a config as transformers would save it, or unchanged if transformers cannot read it."""
    if "model_type" not in config:
        return config
    try:
        import transformers

        kind = transformers.CONFIG_MAPPING[config["model_type"]]
        return kind.from_dict(copy.deepcopy(dict(config))).to_dict()  # type: ignore[no-any-return]
    except Exception:
        log.debug("transformers cannot read a config", exc_info=True)
        return config


def _parsed(name: str, content: bytes | None) -> Any:
    if content is None or not name.endswith((".json", ".txt", ".jinja")):
        return content
    with contextlib.suppress(ValueError, RecursionError):
        if name.endswith(".json"):
            return json.loads(content)
    return content.replace(b"\r\n", b"\n").rstrip(b"\n")


def _behaviour(files: Mapping[str, bytes]) -> dict[str, Any] | None:
    """Return what decides how a tokenizer encodes and decodes, or None if it cannot be loaded without remote code.

    Padding and truncation are left out: trainers set them, and a server chooses its own.
    """
    try:
        import transformers

        with tempfile.TemporaryDirectory(prefix="raywei-") as folder:
            for name, content in files.items():
                Path(folder, name).write_bytes(content)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        steps = json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception:
        log.debug("transformers cannot load a tokenizer", exc_info=True)
        return None
    template = tokenizer.chat_template
    return {
        "vocabulary": tokenizer.get_vocab(),
        **{name: step for name, step in steps.items() if name not in ("version", "padding", "truncation")},
        **{name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "unk_token")},
        "chat template": template.replace("\r\n", "\n").rstrip("\n") if isinstance(template, str) else template,
    }
