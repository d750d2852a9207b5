"""Simulated snapshots of six kinds of interference, as a four-antenna array receives them.

Frequencies are in cycles per sample, and powers are relative to each antenna's thermal noise.
Satellite signals lie far below that noise before despreading, so they are left out.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from ml_adapters.gnss.samples import Samples
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

ANTENNAS = 4
SNAPSHOT = 1024

_TIME = np.arange(SNAPSHOT)
_ARRAY = np.array([[0, 0], [0.5, 0], [0, 0.5], [0.5, 0.5]])  # a square, in wavelengths
_Waveform: TypeAlias = Callable[[Generator], Array]


def _phasors(cycles: Array) -> Array:
    return np.exp(2j * np.pi * cycles)


def _tone(frequency: Array | float, random: Generator) -> Array:
    """A unit carrier of constant or varying frequency, with a continuous phase."""
    cycles = np.cumsum(np.broadcast_to(frequency, SNAPSHOT)) + random.random()
    return _phasors(cycles)


def _white(shape: tuple[int, ...], random: Generator) -> NDArray[np.complex64]:
    parts = random.standard_normal((*shape, 2), np.float32) * np.float32(0.5**0.5)
    return parts.view(np.complex64)[..., 0]


def _slots(length: int, random: Generator) -> Array:
    """Each sample's slot, when time is cut into slots of `length` at a random offset."""
    return (_TIME + random.integers(length)) // length


def _noise(random: Generator) -> Array:
    band = np.abs(np.fft.fftfreq(SNAPSHOT)) < random.uniform(0.05, 0.4)
    baseband = np.fft.ifft(_white((SNAPSHOT,), random) * band)
    return baseband * _tone(random.uniform(-0.1, 0.1), random)


def _chirp(random: Generator) -> Array:
    sweep = (_TIME / random.uniform(150, 900) + random.random()) % 1 - 0.5
    span = random.uniform(0.2, 0.8) * random.choice([-1, 1])
    return _tone(random.uniform(-0.1, 0.1) + span * sweep, random)


def _hopper(random: Generator) -> Array:
    slots = _slots(int(random.integers(48, 200)), random)
    return _tone(random.uniform(-0.4, 0.4, slots[-1] + 1)[slots], random)


def _modulated(random: Generator) -> Array:
    slots, order = _slots(int(random.integers(4, 17)), random), random.choice([2, 4])
    symbols = _phasors(random.integers(order, size=slots[-1] + 1) / order)
    return symbols[slots] * _tone(random.uniform(-0.2, 0.2), random)


def _multitone(random: Generator) -> Array:
    frequencies = random.uniform(-0.45, 0.45, random.integers(2, 8))
    return sum((random.uniform(0.5, 1) * _tone(f, random) for f in frequencies), np.zeros(SNAPSHOT))


def _pulsed(random: Generator) -> Array:
    gate = (_TIME / random.uniform(100, 400) + random.random()) % 1 < random.uniform(0.1, 0.5)
    return np.where(gate, _tone(random.uniform(-0.4, 0.4), random), 0)


# The counts are those of the recordings by Heublein et al., which ZK-Trace uses: 178 to 1.
_CLASSES: dict[str, tuple[_Waveform, int]] = {
    "noise": (_noise, 8244),
    "chirp": (_chirp, 28608),
    "frequency hopper": (_hopper, 1180),
    "modulated": (_modulated, 160),
    "multitone": (_multitone, 2488),
    "pulsed": (_pulsed, 1336),
}
CLASSES = tuple(_CLASSES)


def simulate(
    count: int, seed: int, *, balanced: bool = False, power_db: tuple[float, float] = (0, 20)
) -> Samples:
    """`count` snapshots, complex64 of shape (count, 4, 1024), in random order.

    Classes keep the recordings' imbalance, with at least one snapshot each, unless `balanced`.
    Each jammer has its own direction, one echo, and a power over the noise within `power_db`.
    """
    if count < len(CLASSES):
        raise MalformedInput(f"ask for at least {len(CLASSES)} snapshots, one for each class")
    random = np.random.default_rng(seed)
    waveforms, weights = zip(*_CLASSES.values(), strict=True)
    edges = np.cumsum(np.ones(len(CLASSES)) if balanced else weights)
    counts = 1 + np.diff(np.rint(edges / edges[-1] * (count - len(CLASSES))), prepend=0)
    labels = random.permutation(np.repeat(np.arange(len(CLASSES)), counts.astype(int)))
    snapshots = _white((count, ANTENNAS, SNAPSHOT), random)
    for snapshot, label in zip(snapshots, labels, strict=True):
        signal = waveforms[label](random)
        echo = np.roll(signal, random.integers(1, 8)) * random.uniform(0, 0.5)
        received = _steering(random) * signal + _steering(random) * echo
        power = 10 ** (random.uniform(*power_db) / 10)
        snapshot += received * np.sqrt(power / np.mean(np.abs(received) ** 2))
    return Samples(snapshots, labels, CLASSES)


def _steering(random: Generator) -> Array:
    """The antennas' phases, as a column, for a plane wave from near the horizon."""
    azimuth, elevation = random.uniform(0, 2 * np.pi), random.uniform(0, np.pi / 6)
    direction = np.cos(elevation) * np.array([np.cos(azimuth), np.sin(azimuth)])
    return _phasors(_ARRAY @ direction + random.random())[:, None]


def shift_receiver(snapshots: Array, station: int, stations: int, seed: int) -> Array:
    """ZK-Trace's receiver shift: 3 dB of gain, and noise at an SNR of 5 to 20 dB by station."""
    if not 0 <= station < stations:
        raise MalformedInput(f"station {station} is not one of {stations}; they count from 0")
    if not np.iscomplexobj(snapshots):
        raise MalformedInput("a receiver shift applies to IQ snapshots; shift before spectrograms")
    snr = 10 ** (float(np.linspace(5, 20, stations)[station]) / 10)
    power = np.mean(np.abs(snapshots) ** 2, axis=(-2, -1), keepdims=True)
    noise = _white(snapshots.shape, np.random.default_rng([seed, station]))
    shifted: Array = (snapshots + noise * np.sqrt(power / snr)) * 10 ** (3 / 20)
    return shifted
