"""Real data sets, read from a folder that the user names. docs/benchmarks.md lists the files."""

import gzip
import pydoc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from ml_adapters.gnss.samples import spectrograms
from ml_adapters.gnss.simulator import simulate
from zkcred.arrays import Array
from zkcred.errors import MalformedInput


@dataclass(frozen=True)
class Split:
    """Inputs, float32 and channels first, and their int64 labels."""

    x: Array
    y: Array

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: slice | Array) -> "Split":
        return Split(self.x[index], self.y[index])


@dataclass(frozen=True)
class Dataset:
    """Standardised splits. Each is shuffled once, so that any slice is a fair sample."""

    train: Split
    test: Split

    @property
    def classes(self) -> int:
        return int(self.train.y.max()) + 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]


@cache
def load(name: str, folder: Path) -> Dataset:
    """Load "fashion", "cifar10", "mnist" or "jammertest". Callers share it: do not write to it."""
    return _LOADERS[name](Path(folder))


def help_text(modules: Sequence[str]) -> str:
    """English with no download: the help texts of these modules of Python's library."""
    manuals = (pydoc.render_doc(name, renderer=pydoc.plaintext) for name in modules)
    return " ".join(" ".join(manuals).replace("|", " ").split())


@cache
def simulated(train: int = 8000, test: int = 3000) -> Dataset:
    """Spectrograms of simulated GNSS interference, with the recordings' class imbalance."""
    parts = simulate(train, seed=0), simulate(test, seed=1)
    return Dataset(*(Split(spectrograms(part.inputs), part.labels) for part in parts))


def _fashion(folder: Path) -> Dataset:
    if (folder / "fashion_train.npz").exists():
        return _image_archives(folder, "fashion")
    train, test = (
        Split(
            _idx(folder / f"{part}-images-idx3-ubyte.gz"),
            _idx(folder / f"{part}-labels-idx1-ubyte.gz"),
        )
        for part in ("train", "t10k")
    )
    return _images(train, test)


def _mnist(folder: Path) -> Dataset:
    digits = _shuffled(Split(*_npz(folder / "mnist_5k.npz", "x", "y")))
    return _images(digits[: len(digits) // 2], digits[len(digits) // 2 :])


def _jammertest(folder: Path, blocks: int = 40) -> Dataset:
    """Hold out every fourth stretch of each recording, since neighbouring snapshots are alike."""
    x, y, recording = _npz(folder / "gnss_jammertest2023_features.npz", "x", "y", "recording")
    held_out = np.zeros(len(y), bool)
    for number in np.unique(recording):
        rows = np.flatnonzero(recording == number)
        held_out[rows] = np.arange(len(rows)) * blocks // len(rows) % 4 == 3
    samples = Split(x.astype(np.float32), y.astype(np.int64))
    return Dataset(_shuffled(samples[~held_out]), _shuffled(samples[held_out]))


def _image_archives(folder: Path, stem: str) -> Dataset:
    train, test = (
        Split(*_npz(folder / f"{stem}_{part}.npz", "x", "y")) for part in ("train", "test")
    )
    return _images(train, test)


def _images(train: Split, test: Split) -> Dataset:
    sample = _shuffled(train).x[:2000]
    mean, deviation = np.float32(sample.mean()), np.float32(sample.std())

    def standardised(split: Split) -> Split:
        x = split.x[:, None] if split.x.ndim == 3 else split.x.transpose(0, 3, 1, 2)
        x = x.astype(np.float32, order="C")
        x -= mean
        x /= deviation
        return Split(x, split.y.astype(np.int64))

    return Dataset(standardised(_shuffled(train)), standardised(_shuffled(test)))


def _shuffled(split: Split) -> Split:
    return split[np.random.default_rng(0).permutation(len(split))]


def _idx(path: Path) -> Array:
    raw = gzip.decompress(_existing(path).read_bytes())
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def _npz(path: Path, *names: str) -> list[Array]:
    with np.load(_existing(path), allow_pickle=False) as archive:
        return [archive[name] for name in names]


def _existing(path: Path) -> Path:
    if not path.exists():
        raise MalformedInput(f"{path} is missing; docs/benchmarks.md says where to get it")
    return path


_LOADERS = {
    "fashion": _fashion,
    "cifar10": lambda folder: _image_archives(folder, "cifar10"),
    "mnist": _mnist,
    "jammertest": _jammertest,
}
