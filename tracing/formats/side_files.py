"""Whether a file beside a model's weights travels with a copy, judged by what it holds.

A name can make a file needed, since loaders find many by name. It never makes one harmless.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tracing.formats.damage import Damage, parsed
from tracing.formats.second_sets import MAYBE_WEIGHTS, TRAINING_STATE
from tracing.formats.secret_scan import find_secret, may_hold_secret, require_no_secret
from zkcred.errors import UnsupportedModel

UNUSED = "what no loader reads"
SECRETS = "secrets"

_TOKENIZER = r"tokenizer|vocab|merges|spiece|sentencepiece|tiktoken|spm|bpe|tekken|normalizer"
_FOUND_BY_NAME = re.compile(
    rf"{_TOKENIZER}|config|template|tokens|^(dict|modules|params|model_index|requirements)\."
    r"|readme|licen[cs]e|notice|copying|policy",
    re.IGNORECASE,
)
_NAME_OF_A_SECRET = re.compile(
    r"secret|credential|passw|api.?(key|token)|kubeconfig", re.IGNORECASE
)
_ENTRY_POINTS = ("pipeline.py", "handler.py", "generate.py", "__init__.py")
_LARGEST_SETTINGS = 1 << 20
_LONGEST_LIST = 64  # a longer one holds tokens or labels, and names no file

# Its first piece and that piece's score, as protobuf writes them.
_SENTENCEPIECE = re.compile(rb"\n.\n.{2,40}\x15", re.DOTALL)
_TEMPLATE = re.compile(rb"\{%.*%\}|\{\{.*\}\}")
# `key: value`, `key = value`, `[section]`, an item of a list, or a comment.
_SETTING_LINE = re.compile(rb"\s*([\w.-]+\s*(:( |$)|=)|\[[\w.]+\]$|- |#)")
_TOKEN_LINE = re.compile(rb"(?!.*\w[,;@]\w)\S+(\s\S+)?$")
_FEWEST_TOKENS = 8
_NUMBER_IN_A_ROW = re.compile(rb"\.\d+(?:[eE][-+]?\d+)?[,\s]+-?\d+(?=\.)")
_INTEGER_IN_A_ROW = re.compile(rb"[,\s]-?\d+(?=[,\s]+-?\d+[,\s])")
_ENCODED_BYTES = re.compile(rb"[\w+/-]{256,}")  # base64, or hexadecimal
# Settings that tell how a model was made, so that what they name is no part of it.
_HISTORY = re.compile(
    r"_or_path$|(^|_)(train|training|val|validation|eval|test|datasets?|resume|logging|cache"
    r"|(data|output|log)_(dir|path|files?))(_|$)"
)
_IMPORT = re.compile(rb"^\s*(?:from\s+([\w.]+)\s+)?import\s+(\([^)]*\)|.*)", re.MULTILINE)
_FILE_IN_CODE = re.compile(rb"""["']([\w./-]+\.\w+)["']""")
_CLASS_IN_MODULE = re.compile(r"(?:^|--)([\w.]+)\.[A-Z_]\w*$")


def is_opaque(path: Path) -> bool:
    """Whether it is neither text nor a SentencePiece vocabulary."""
    with path.open("rb") as file:
        head = file.read(4096)
    return b"\0" in head and not _SENTENCEPIECE.match(head)


def is_code(path: Path) -> bool:
    return path.suffix == ".py"


def is_template(path: Path) -> bool:
    return path.is_file() and path.suffix == ".jinja"


def is_found_by_name(path: Path) -> bool:
    """Whether a loader, or a reader of the licence, looks for it by its name alone."""
    return path.name in _ENTRY_POINTS if is_code(path) else bool(_FOUND_BY_NAME.search(path.name))


def why_binary_stays(path: Path, named: bool, allowed_bytes: int) -> str | None:
    """None if the file travels. Refuses one that a copy both needs and must not hold.

    `named` is whether the model's settings or code name it.
    """
    if path.stat().st_size > allowed_bytes:
        return _maybe_weights(path, named or bool(re.search(_TOKENIZER, path.name)))
    if not (named or is_found_by_name(path)):
        return UNUSED
    require_no_secret(path.read_bytes(), path)
    return None


def why_text_stays(path: Path, named: bool, allowed_bytes: int) -> str | None:
    """As `why_binary_stays`, for a file that is not opaque."""
    needed, size = named or is_found_by_name(path), path.stat().st_size
    if not needed and (is_code(path) or size > _LARGEST_SETTINGS):
        return UNUSED
    if not named and _NAME_OF_A_SECRET.search(path.name):
        return SECRETS
    if bytes_of_numbers(path, named) > allowed_bytes:
        return _maybe_weights(path, needed)
    data = path.read_bytes()
    if needed:
        require_no_secret(data, path)
        return None
    if may_hold_secret(data):
        return SECRETS
    if _is_training_log(data):
        return TRAINING_STATE
    return None if _is_for_loaders(data) else UNUSED


def bytes_of_numbers(path: Path, named: bool) -> int:
    """How much of a model the file could hold. A needed vocabulary has integers of its own."""
    if is_opaque(path):
        return path.stat().st_size
    data = path.read_bytes()
    size = 4 * len(_NUMBER_IN_A_ROW.findall(data))
    if not (named or is_found_by_name(path)):
        size += len(_INTEGER_IN_A_ROW.findall(data))
        size += sum(map(len, _ENCODED_BYTES.findall(data)))
    return size


def names_in(path: Path) -> set[str]:
    """The names of the files and folders that a file of settings, or of code, refers to."""
    if path.stat().st_size > _LARGEST_SETTINGS:
        return set()
    data = path.read_bytes()
    if is_code(path):
        return set(_names_in_code(data))
    if _is_training_log(data) or find_secret(data):
        return set()
    return set(_names_in_settings(_settings(data)))


def _maybe_weights(path: Path, needed: bool) -> str:
    if needed:
        raise UnsupportedModel(
            f"the model needs {path}, which could hold weights and cannot be marked; save it as "
            "safetensors or, if it may go out unmarked, move it away and add it to each copy"
        )
    return MAYBE_WEIGHTS


def _is_training_log(data: bytes) -> bool:
    return b'"log_history"' in data


def _is_for_loaders(data: bytes) -> bool:
    """Whether text is settings, a template or a list of tokens, and not notes, a log or a table."""
    settings = _settings(data)
    if isinstance(settings, dict):
        return "nbformat" not in settings  # which marks a notebook
    if _SENTENCEPIECE.match(data):
        return True
    if _TEMPLATE.search(data[:256]):
        return True
    lines = [line.rstrip() for line in data.splitlines() if line.strip()]
    setting_lines = sum(bool(_SETTING_LINE.match(line)) for line in lines)
    prose = sum(len(line.split()) > 4 for line in lines)
    if setting_lines == len(lines) and 2 * prose < len(lines):
        return True
    tokens = sum(bool(_TOKEN_LINE.match(line)) for line in lines)
    return tokens >= max(_FEWEST_TOKENS, 0.9 * len(lines))


def _settings(data: bytes) -> Any:
    """What JSON holds, or None. Loaders use Python's `json`, which allows Infinity."""
    try:
        return parsed(json.loads, data)
    except Damage:
        return None


def _names_in_settings(root: Any) -> Iterator[str]:
    nodes = [root]
    for node in nodes:  # which grows as it is walked
        if isinstance(node, str):
            if not node.startswith("/"):  # no loader looks for such a path in the folder
                yield from node.split("/")
            if found := _CLASS_IN_MODULE.search(node):
                yield from _module_files(found[1])
        elif isinstance(node, dict):
            for key, value in node.items():
                is_label = key.isdigit() or not isinstance(value, str | list | dict)  # or a token
                if not is_label and not _HISTORY.search(key):
                    yield key
                    nodes.append(value)
        elif isinstance(node, list) and len(node) <= _LONGEST_LIST:
            nodes += node
            match node:
                case [str(module), str(class_name)] if class_name[:1].isupper():  # in diffusers
                    yield from _module_files(module)


def _names_in_code(data: bytes) -> Iterator[str]:
    for source, imported in _IMPORT.findall(data):
        for module in [source, *re.findall(rb"[\w.]+", imported.partition(b"#")[0])]:
            yield from _module_files(module.decode())
    for name in _FILE_IN_CODE.findall(data):
        yield from name.decode().split("/")


def _module_files(module: str) -> Iterator[str]:
    for part in filter(None, module.split(".")):
        yield from (f"{part}.py", f"{part}/")  # a folder that is named so is a package
