"""Paths in a Hugging Face folder, and which of its files a loader takes for the weights."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

import msgspec

from tracing.formats.catalogue import format_of_suffix
from tracing.formats.contents import encodable
from tracing.formats.damage import blaming, parsed
from tracing.formats.limits import Limits
from zkcred.errors import MalformedInput

Parsed = TypeVar("Parsed")

_INDEX = re.compile(r"\.index(\.\w+)?\.json$")  # a variant's is model.safetensors.index.fp16.json
_PIPELINE = "model_index.json"
_LONGEST_PATH = 255
# In the order in which `from_pretrained` looks for them.
_USUAL_WEIGHTS = [
    name + index
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
    )
    for index in ("", ".index.json")
]
_TRAINING_STATE = re.compile(r"optimizer|scheduler|scaler|rng_state|training_args")
_SHARD = re.compile(r"-\d+-of-\d+\.")
# Such as model.safetensors, model.fp16-00001-of-00002.safetensors and the indexes of both.
_USUAL_SET = re.compile(
    r"""(model|pytorch_model|diffusion_pytorch_model|adapter_model) (-\d+-of-\d+)?
    (\.(?P<variant>\w+))? (-\d+-of-\d+)? \.(safetensors|bin)
    (\.index (\.(?P<indexed_variant>\w+))? \.json)?""",
    re.VERBOSE,
)
_DWARFED = 20  # a file that is so many times smaller than another is no rival to it


class WeightSet(NamedTuple):
    """One file of weights, or shards and their index."""

    files: tuple[Path, ...]
    index_file: Path | None = None
    variant: str = ""

    @property
    def paths(self) -> tuple[Path, ...]:
        return (*self.files, self.index_file) if self.index_file else self.files


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


def is_plain(relative: str) -> bool:
    """Whether a path, as a file spells it, stays below its folder on every system."""
    path = PurePosixPath(relative)
    escapes = path.is_absolute() or ".." in path.parts or re.search(r"[\\:\0]", relative)
    return bool(path.parts) and len(relative.encode()) <= _LONGEST_PATH and not escapes


def is_confined(folder: Path, path: Path) -> bool:
    """Whether links leave `path` in `folder`, or among the blobs of its own Hugging Face cache.

    A link in a suspect could otherwise point at the copy issued to somebody innocent.
    """
    root, target = Path(os.path.realpath(folder)), Path(os.path.realpath(path))
    blobs = (parent / "blobs" for parent in root.parents)
    return any(target.is_relative_to(place) for place in (root, *blobs))


def walk(folder: Path) -> Iterator[Path]:
    """Every file below `folder`, the nearest first. Links to folders are not followed."""
    pending = [os.fspath(folder)]  # os.walk recurses, and so fails on folders that nest deeply
    while pending:
        parent, folders, names = next(os.walk(pending.pop()), ("", [], []))
        yield from (Path(parent, name) for name in sorted(names))
        below = (f"{parent}{os.sep}{name}" for name in sorted(folders, reverse=True))
        pending += [path for path in below if _is_plain_folder(path)]


def _is_plain_folder(path: str) -> bool:
    return not path.endswith(f"{os.sep}.git") and not os.path.islink(path)  # noqa: PTH114


def weight_sets(folder: Path, limits: Limits, *, alone: bool) -> list[WeightSet]:
    """The weights that a loader would take from this folder, and then one set for each variant.

    Where no loader would know which file to take, a folder that must stand `alone` is refused, and
    any other has no set.
    """
    if (folder / _PIPELINE).is_file():  # its weights are in its components
        return []
    candidates = [
        path
        for path in sorted(folder.iterdir())
        if looks_like_weights(Path(_INDEX.sub("", path.name)))
        if not (path.name.startswith(".") or path.is_dir() or is_training_state(path))
    ]
    variants: dict[str, Path] = {}
    for path in sorted(candidates, key=lambda path: ".safetensors" not in path.name):
        if (variant := _variant(path)) and not _SHARD.search(path.name):
            variants.setdefault(variant, path)
    default = _named_weights(folder / "config.json", limits) or usual_weights(folder)
    if default is None and variants:
        adapters = (folder / name for name in ("adapter_model.safetensors", "adapter_model.bin"))
        default = next(filter(os.path.lexists, adapters), None)
    elif default is None:
        default = _only_weights(folder, candidates, alone)
    sets = [_weight_set(default, limits)] if default else []
    others = {variant: path for variant, path in sorted(variants.items()) if path != default}
    return sets + [_weight_set(path, limits, variant) for variant, path in others.items()]


def _only_weights(folder: Path, candidates: list[Path], alone: bool) -> Path | None:
    choices = (
        list(filter(is_index, candidates))
        or [path for path in candidates if path.suffix == ".safetensors"]
        or candidates
    )
    if not choices:
        return None
    if _SHARD.search(choices[0].name):
        raise MalformedInput(f"{choices[0]} is a shard, but its index is missing; restore it")
    if len(choices) > 1 and not is_index(choices[0]):
        largest = max(path.stat().st_size for path in choices)
        choices = [path for path in choices if _DWARFED * path.stat().st_size >= largest]
    if len(choices) == 1:
        return choices[0]
    if alone:
        names = ", ".join(path.name for path in choices[:3])
        raise MalformedInput(f"{folder} holds several models ({names}); give the one file to use")
    return None


def _weight_set(chosen: Path, limits: Limits, variant: str = "") -> WeightSet:
    if not is_index(chosen):
        return WeightSet((chosen,), None, variant)
    shards = shard_paths(chosen, limits)
    for shard in shards:
        if not shard.is_file():
            raise MalformedInput(f"the shard {shard} is missing; copy or download it again")
    return WeightSet(tuple(shards), chosen, variant)


def _variant(path: Path) -> str | None:
    found = _USUAL_SET.fullmatch(path.name)
    return (found["variant"] or found["indexed_variant"]) if found else None


def is_of_a_set(path: Path) -> bool:
    """Whether it is a shard, an index, or a file that a loader could take for the weights."""
    is_shard = bool(_SHARD.search(path.name)) and looks_like_weights(path)
    return is_shard or is_index(path) or path.name in _USUAL_WEIGHTS or bool(_variant(path))


def is_training_state(path: Path) -> bool:
    """Whether it is one of the files that a trainer saves beside a model, to resume from."""
    return looks_like_weights(path) and bool(_TRAINING_STATE.match(path.name))


def usual_weights(folder: Path) -> Path | None:
    """The file or index that `from_pretrained` would take."""
    return next(filter(os.path.lexists, (folder / name for name in _USUAL_WEIGHTS)), None)


def looks_like_weights(path: Path) -> bool:
    return format_of_suffix(path.suffix) is not None


def is_index(path: Path) -> bool:
    return bool(_INDEX.search(path.name))


def weight_map(index: Path, limits: Limits) -> dict[str, str]:
    return _read_json(index, _ShardIndex, limits).weight_map


def shard_paths(index: Path, limits: Limits) -> list[Path]:
    names = sorted(set(weight_map(index, limits).values()))
    for name in names:
        if not is_plain(name):
            raise MalformedInput(f"{index} names the shard {name!r}, outside its folder; mend it")
    return list(dict.fromkeys(index.parent / name for name in names))


def _named_weights(config: Path, limits: Limits) -> Path | None:
    """The file or index that a configuration has `from_pretrained` take instead of the usual."""
    name = _setting(config, "transformers_weights", limits)
    if not isinstance(name, str):
        return None
    if not is_plain(encodable(name)):
        raise MalformedInput(f"{config} names the weights {name!r}, outside its folder; mend it")
    return config.parent / name


def _setting(config: Path, key: str, limits: Limits) -> object:
    """Transformers reads and writes with Python's `json`, which unlike msgspec allows Infinity."""
    if not config.is_file():
        return None
    limits.check_header(config, config.stat().st_size)
    if f'"{key}"'.encode() not in config.read_bytes():
        return None
    with blaming(config):
        settings = parsed(json.loads, parsed(config.read_text, encoding="utf-8-sig"))
        return parsed(msgspec.convert, settings, dict[str, Any]).get(key)


def _read_json(path: Path, kind: type[Parsed], limits: Limits) -> Parsed:
    limits.check_header(path, path.stat().st_size)
    with blaming(path):
        return parsed(msgspec.json.Decoder(kind).decode, parsed(path.read_text, "utf-8-sig"))
