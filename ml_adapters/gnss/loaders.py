"""Read recordings: one `.npy` per sample with a manifest, or a receiver's raw IQ."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ml_adapters.gnss.samples import Samples
from tracing.formats.csv_table import open_lines, plain_heading, read_rows
from zkcred.arrays import Array
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

_CLASS = {"class", "label"}
# Each sample format's dtype, its zero and its full scale.
_FORMATS = {
    "int8": ("i1", 0, 128),
    "uint8": ("u1", 127.5, 128),
    "int16": ("<i2", 0, 32768),
    "float32": ("<f4", 0, 1),
}


def load_manifest(path: PathLike, classes: tuple[str, ...] | None = None) -> Samples:
    """Load the samples of a manifest, a table whose columns are: file, class, anything.

    Files are relative to the manifest. Pass one split's `classes` when loading another, so
    that their labels agree even if a class is missing from it.
    """
    path = Path(path)
    with open_lines(path) as lines:
        entries = _entries(lines, path.parent)
    if classes is None:
        names = {name for _, _, name in entries}
        numeric = all(name.isdecimal() for name in names)
        classes = tuple(sorted(names, key=lambda name: (float(name) if numeric else 0, name)))
    labels = np.empty(len(entries), np.int64)
    inputs = None
    for index, (line, file, name) in enumerate(entries):
        place = f"{path}: line {line}"
        if name not in classes:
            raise MalformedInput(f"{place}: the class {name!r} is not one of {classes}")
        sample = _sample(path.parent / file, place)
        if inputs is None:
            inputs = np.empty((len(entries), *sample.shape), sample.dtype)
        if (sample.shape, sample.dtype) != (inputs.shape[1:], inputs.dtype):
            raise MalformedInput(
                f"{place}: {file} is {sample.dtype} {sample.shape}, but earlier samples are "
                f"{inputs.dtype} {inputs.shape[1:]}; list samples of one kind"
            )
        inputs[index], labels[index] = sample, classes.index(name)
    if inputs is None:
        raise MalformedInput(f"{path} lists no sample; each line is a .npy file, a tab and a class")
    return Samples(inputs, labels, classes)


def _entries(lines: list[str], folder: Path) -> list[tuple[int, str, str]]:
    rows = read_rows(lines, lambda cell: cell.lower().endswith(".npy"))
    filled = [(line, [*cells, ""]) for line, cells in rows if any(cells)]
    classes = Counter(cells[1] for _, cells in filled)
    entries: list[tuple[int, str, str]] = []
    for line, (file, name, *others) in filled:
        # A mistyped first sample must not pass for a heading, so any sign of a sample counts.
        has_class = name and ("." in file or name.isdecimal() or classes[name] > 1)
        if entries or has_class or _names_a_sample(file, folder):
            if not file or not name:
                raise MalformedInput(f"line {line}: expected a .npy file, a tab and a class")
            entries.append((line, file, name))
        elif plain_heading(name) not in _CLASS and _CLASS & set(map(plain_heading, others)):
            raise MalformedInput(f"line {line}: column 2 is {name!r}; move the classes there")
    return entries


def _names_a_sample(cell: str, folder: Path) -> bool:
    # Unlike Path.is_file, this takes a title that is too long for a file name.
    exists = any(map(os.path.isfile, [folder / cell, folder / f"{cell}.npy"]))
    return exists or ".npy" in cell.lower()


def _sample(file: Path, place: str) -> Array:
    try:
        stored = np.lib.format.open_memmap(file, "r")  # checks the size, and refuses pickles
    except (OSError, ValueError) as error:
        raise MalformedInput(f"{place}: cannot read {file} as a .npy array ({error})") from error
    if stored.dtype.kind not in "iufc" or not np.isfinite(stored).all():
        raise MalformedInput(f"{place}: {file} holds values that are not finite numbers; remove it")
    return np.array(stored, np.complex64 if stored.dtype.kind == "c" else np.float32)


def load_iq(
    path: PathLike,
    sample_format: str,
    *,
    antennas: int,
    length: int = 1024,
    snapshots: slice = slice(None),
) -> NDArray[np.complex64]:
    """Cut a headerless recording into snapshots of shape (antennas, length), at full scale 1.

    The file is little-endian, and for each instant holds I then Q of each antenna in turn. Only
    the chosen `snapshots` are read, and a last, partial one is left out.
    """
    if sample_format not in _FORMATS:
        raise MalformedInput(f"the sample format must be one of {', '.join(_FORMATS)}")
    if antennas < 1 or length < 1:
        raise MalformedInput("a snapshot needs at least one antenna and one sample")
    dtype, zero, scale = _FORMATS[sample_format]
    size, instant = Path(path).stat().st_size, 2 * antennas * np.dtype(dtype).itemsize
    if size % instant or size < instant * length:
        raise MalformedInput(
            f"{path} has {size} bytes, which is not {length} or more whole instants of {instant} "
            "bytes; check the sample format and the number of antennas"
        )
    raw = np.memmap(path, dtype, "r", shape=(size // (instant * length), length, antennas, 2))
    values = np.array(raw[snapshots].transpose(0, 2, 1, 3), np.float32, order="C")
    if not np.isfinite(values).all():
        raise MalformedInput(f"{path} holds values that are not finite; check the sample format")
    values -= zero
    values /= scale
    return values.view(np.complex64)[..., 0]
