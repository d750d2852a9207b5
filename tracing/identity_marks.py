"""ZK-Trace's identity marks: each client's public codeword, held in a model's normalisation scales.

Bit b of a client is the sign of <scales, E_b>, along directions that its public key fixes. The
marks are public and can be copied, so they show that a key is in a model, never who leaked it.
spec/identity-marks.md gives the readout to the byte.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from tracing.derivation import keystream
from tracing.models import describe
from zkcred import PublicKey, SecretKey, digest, identity
from zkcred.arrays import Array, Model, ModelLike, as_model
from zkcred.errors import MalformedInput, UnsupportedModel

_FIXED_POINT = 2**24
_LARGEST_SCALE = 2**14
_MOST_SCALES = 2**23  # with the two above, every sum fits an int64
_MOST_STEPS = 400


@dataclass(frozen=True)
class Marking:
    """What a federation's clients and verifiers agree on.

    With `centred`, each layer's mean scale is taken out first. Scales lie near their mean, so a
    far smaller change then sets a sign.
    """

    length: int = identity.DEFAULT_LENGTH
    margin: float = 0.1
    centred: bool = True

    def __post_init__(self) -> None:
        identity.presence_radius(self.length)
        if not 0 < self.margin < _LARGEST_SCALE:
            raise MalformedInput(f"the margin must be positive and finite, not {self.margin}")


DEFAULT = Marking()
PAPER = Marking(length=128, margin=1.0, centred=False)


@dataclass(frozen=True)
class IdentityReading:
    """What lies along one client's directions."""

    distance: int  # bits that differ from its codeword
    present: bool  # a model that is independent of the key passes with chance 2^-128 at most
    nearest: str  # the client whose codeword agrees most
    certain: bool  # the bits are within half the codebook's least distance of that codeword


def scale_names(shapes: Mapping[str, Sequence[int]], bits: int) -> list[str]:
    """The vectors named "weight": the scales of every kind of PyTorch normalisation layer."""
    names = sorted(
        name
        for name, shape in shapes.items()
        if name.rpartition(".")[2] == "weight" and len(shape) == 1 and shape[0]
    )
    count = sum(shapes[name][0] for name in names)
    if not bits <= count <= _MOST_SCALES:
        raise UnsupportedModel(
            f"an identity mark needs {bits} to {_MOST_SCALES:,} normalisation scales, and this "
            f"model has {count:,}; use a model with BatchNorm, GroupNorm or LayerNorm, unfused"
        )
    return names


def signed_directions(
    public_key: PublicKey, sizes: Sequence[int], marking: Marking
) -> NDArray[np.float32]:
    """The matrix from scales, in layers of `sizes`, to margins, which are positive if right."""
    rows = _directions(public_key, marking.length, sum(sizes)).astype(np.float32)
    if marking.centred:
        for layer in _layers(rows, sizes):
            layer -= layer.mean(axis=1, keepdims=True)
    targets = 2 * identity.codeword(public_key, marking.length).astype(np.float32) - 1
    rows *= targets[:, None] / sum(sizes) ** 0.5
    return rows


def read_bits(
    state: ModelLike, public_key: PublicKey, marking: Marking = DEFAULT
) -> NDArray[np.uint8]:
    """The bits along a key's directions. Sums are in integers, so every machine reads the same."""
    layers = [
        np.rint(scales.clip(-_LARGEST_SCALE, _LARGEST_SCALE) * _FIXED_POINT).astype(np.int64)
        for scales in _scales(as_model(state), marking).values()
    ]
    if marking.centred:
        layers = [layer - layer.sum() // len(layer) for layer in layers]
    scales = np.concatenate(layers)
    sums = np.einsum("bs,s->b", _directions(public_key, marking.length, len(scales)), scales)
    bits: NDArray[np.uint8] = (sums > 0).astype(np.uint8)
    return bits


def attribute(
    state: ModelLike, clients: Mapping[str, PublicKey], marking: Marking = DEFAULT
) -> dict[str, IdentityReading]:
    """Read each of two or more clients' marks from a model, such as their aggregate."""
    scales = _scales(as_model(state), marking)
    names = list(clients)
    codebook = np.array([identity.codeword(key, marking.length) for key in clients.values()])
    readings = {}
    for (name, key), word in zip(clients.items(), codebook, strict=True):
        bits = read_bits(scales, key, marking)
        match = identity.attribute(bits, codebook)
        distance, present = int((bits != word).sum()), identity.is_present(key, bits)
        readings[name] = IdentityReading(distance, present, names[match.index], match.certain)
    return readings


def imprint(
    state: ModelLike, public_keys: Sequence[PublicKey], marking: Marking = DEFAULT
) -> dict[str, Array]:
    """The nearest model in which the keys' bits reach the margin. It needs no data or training.

    A server calls it for clients that cannot train, before the first round and after each, so
    that the model learns around the marks. Only the scales change, and `state` is untouched.
    """
    model = as_model(state)
    if not public_keys:
        return dict(model)
    layers = _scales(model, marking)
    sizes = [len(layer) for layer in layers.values()]
    # Past two signs for each free scale no solution exists (Cover, 1965); near it, none is usable.
    if (needed := 2 * len(public_keys) * marking.length // 3) > sum(sizes):
        raise UnsupportedModel(
            f"{len(public_keys)} identity marks need {needed:,} normalisation scales, and this "
            f"model has {sum(sizes):,}; widen the model, or mark fewer clients or bits"
        )
    rows = np.concatenate([signed_directions(key, sizes, marking) for key in public_keys])
    scales = np.concatenate(list(layers.values()))
    shortfalls = marking.margin - rows @ scales.astype(np.float32)
    scales += _least_change(rows, shortfalls, marking.margin / 10)
    marked = dict(model) | {
        name: layer.astype(model[name].dtype)
        for name, layer in zip(layers, _layers(scales, sizes), strict=True)
    }
    if not all(identity.is_present(key, read_bits(marked, key, marking)) for key in public_keys):
        raise UnsupportedModel(
            "the identity marks do not read back from the scales; store them in a wider dtype, "
            "raise the margin, or mark fewer clients"
        )
    return marked


def prove(
    key: SecretKey, state: ModelLike, marking: Marking = DEFAULT, *, context: bytes = b""
) -> bytes:
    """Claim the mark of `key` in exactly this model."""
    bits = read_bits(state, key.public_key, marking)
    return identity.prove(key, digest(state), bits, context=context)


def verify(
    public_key: PublicKey,
    proof: bytes,
    state: ModelLike,
    marking: Marking = DEFAULT,
    *,
    context: bytes = b"",
) -> None:
    """The combined check: the claimant holds the key, and its mark is in this very model.

    Returns nothing, or raises InvalidProof.
    """
    bits = read_bits(state, public_key, marking)
    identity.verify(public_key, proof, digest(state), bits, context=context)


def _scales(model: Model, marking: Marking) -> dict[str, Array]:
    shapes = {name: spec.shape for name, spec in describe(model).items()}
    layers = {name: model[name].astype(np.float64) for name in scale_names(shapes, marking.length)}
    for name, layer in layers.items():
        if not np.isfinite(layer).all():
            raise MalformedInput(f"the scales {name!r} are not finite; has training diverged?")
    return layers


def _layers(values: Array, sizes: Sequence[int]) -> list[Array]:
    return np.split(values, np.cumsum(sizes)[:-1], axis=-1)


def _directions(public_key: PublicKey, length: int, scales: int) -> NDArray[np.int8]:
    key = blake3(bytes(public_key), derive_key_context="zkcred v1 identity directions").digest()
    stream = keystream(key, length * ((scales + 7) // 8)).reshape(length, -1)
    return 2 * np.unpackbits(stream, axis=1, count=scales, bitorder="little").view(np.int8) - 1


def _least_change(rows: Array, shortfalls: Array, tolerance: float) -> Array:
    """The shortest x with rows @ x >= shortfalls - tolerance, by accelerated ascent on the dual."""
    step = 0.9 / (1 + (len(rows) / rows.shape[1]) ** 0.5) ** 2  # the Marchenko-Pastur edge
    weights = ahead = np.zeros(len(rows), np.float32)
    for count in range(_MOST_STEPS):
        change: Array = ahead @ rows
        remaining = shortfalls - rows @ change
        if remaining.max() <= tolerance:
            break
        previous, weights = weights, np.maximum(ahead + step * remaining, 0)
        ahead = weights + count / (count + 3) * (weights - previous)
    return change
