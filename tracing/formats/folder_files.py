"""Which files of a Hugging Face folder are the model, and which may travel with a copy.

Only files known to be harmless travel. Any other could be a second, unmarked set of weights, or
something private.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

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
_SIDE_FILE = re.compile(
    r"""
      ( (generation|(audio_)?tokenizer|processor|(video_)?preprocessor|quantize|quantization
        |scheduler|sentence_bert|open_clip)_ )? config\.json
    | (config_sentence_transformers|modules|model_index|params)\.json
    | (tokenizer|vocab|target_vocab|added_tokens|special_tokens_map|normalizer|tekken)\.json
    | (entity_vocab|vocab-src|vocab-tgt|word_shape|word_pronunciation|emoji|byte_maps)\.json
    | prophetnet\.tokenizer | spm_char\.model
    | (vocab|merges|dict)\.txt | bpe\.codes | chat_template\.(json|jinja)
    | (tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\d)? | .+\.(spm|tiktoken)
    | (?i: (readme|licen[cs]e|notice|use_policy)(\.(md|txt))? )
    """,
    re.VERBOSE,
)
_TEMPLATES = "additional_chat_templates"
# The module in `from .module import x` or `from . import module`.
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:(?=\w+\s+import)|\s+import\s+)(\w+)", re.MULTILINE)


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class _ListedModule(msgspec.Struct):
    path: str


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
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(set(folders) - {".git"})
        yield from (Path(parent, name) for name in sorted(names))


def components(folder: Path, limits: Limits) -> list[Path]:
    """The folder, and the subfolders that a diffusers or sentence-transformers model lists."""
    names: list[str] = []
    pipeline, modules = folder / _PIPELINE, folder / "modules.json"
    if pipeline.is_file():
        names += _read_json(pipeline, dict[str, Any], limits)
    if modules.is_file():
        names += [module.path for module in _read_json(modules, list[_ListedModule], limits)]
    parts = [folder / name for name in names if is_plain(name)]
    return list(dict.fromkeys([folder, *filter(Path.is_dir, parts)]))


def weight_files(folder: Path, limits: Limits) -> tuple[list[Path], Path | None]:
    """The one set of weights that a loader would take from this folder, and its index if any."""
    if (folder / _PIPELINE).is_file():  # its weights are in its components
        return [], None
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    candidates = [
        name
        for name in names
        if looks_like_weights(Path(_INDEX.sub("", name))) and not _TRAINING_STATE.match(name)
    ]
    usual = usual_weights(folder)
    choices = (
        _named_weights(folder / "config.json", limits)
        or ([usual.name] if usual else [])
        or list(filter(_INDEX.search, candidates))
        or [name for name in candidates if name.endswith(".safetensors")]
        or candidates
    )
    if not choices:
        return [], None
    chosen = folder / choices[0]
    if _SHARD.search(chosen.name):
        raise MalformedInput(f"{chosen} is a shard, but its index is missing; restore the index")
    if len(choices) > 1:
        raise MalformedInput(
            f"{folder} holds several models ({', '.join(choices[:3])}); give the one file to use"
        )
    if not is_index(chosen):
        return [chosen], None
    shards = shard_paths(chosen, limits)
    for shard in shards:
        if not shard.is_file():
            raise MalformedInput(f"the shard {shard} is missing; copy or download it again")
    return shards, chosen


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


def side_files(root: Path, folder: Path, limits: Limits) -> list[Path]:
    """Configuration, tokenizer, model card and licence, and the code that they name."""

    def travels(path: Path) -> bool:
        if path.is_file() and not is_confined(root, path) and path.resolve().name != path.name:
            raise MalformedInput(
                f"{path} links to {path.resolve()}, which could be private; "
                "put the file itself there, or remove the link"
            )
        return path.is_file()

    known = [path for path in sorted(folder.iterdir()) if _SIDE_FILE.fullmatch(path.name)]
    files = list(filter(travels, [*known, *sorted(folder.glob(f"{_TEMPLATES}/*.jinja"))]))
    modules = [name for path in files for name in _named_modules(path, limits)]
    for module in modules:  # which grows as imports are found
        path = folder / f"{module}.py"
        if path not in files and travels(path):
            files.append(path)
            modules += [name.decode() for name in _RELATIVE_IMPORT.findall(path.read_bytes())]
    return files


def left_out(folder: Path, kept: set[Path]) -> Iterator[Path]:
    """What `folder` holds beside `kept`. A subfolder with nothing kept is listed as a whole."""
    needed = {parent for path in kept for parent in path.parents}
    for path in sorted(folder.iterdir()):
        if path in needed:
            yield from left_out(path, kept)
        elif path not in kept:
            yield path


def _named_weights(config: Path, limits: Limits) -> list[str]:
    """The file or index that a configuration has `from_pretrained` take instead of the usual."""
    name = _setting(config, "transformers_weights", limits)
    if not isinstance(name, str):
        return []
    if not is_plain(encodable(name)):
        raise MalformedInput(f"{config} names the weights {name!r}, outside its folder; mend it")
    return [name]


def _named_modules(config: Path, limits: Limits) -> list[str]:
    """The modules in a configuration's `auto_map`, which `trust_remote_code` imports."""
    if not config.name.endswith("config.json"):
        return []
    return re.findall(r'"(\w+)\.\w+"', json.dumps(_setting(config, "auto_map", limits)))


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
