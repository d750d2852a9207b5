"""Changes to a ResNet, GPT-2, ViT or Llama that hide its weights and keep its function.

Each takes and returns a mapping of names to arrays, with the names of timm or `transformers`.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from zkcred.arrays import Array, Model

State = dict[str, Array]


class Slot(NamedTuple):
    """Where one tensor holds a group's units: `width` entries each, along `axis` from `start`."""

    name: str
    axis: int
    width: int = 1
    start: int = 0


class Group(NamedTuple):
    """Interchangeable units: a "stream" of residual channels, "inner" channels, or "heads"."""

    kind: str
    count: int
    slots: list[Slot]
    values: tuple[Slot, ...] = ()  # of heads: the slots of the value and output matrices


class _Transformer(NamedTuple):
    output_axis: int
    attention_norm: str
    attention: tuple[str, ...]  # query, key and value, or one fused matrix
    attention_output: str
    mlp_norm: str
    mlp: tuple[str, ...]
    mlp_output: str
    final_norm: str
    head: str


_TRANSFORMERS = [
    _Transformer(
        1, "ln_1", ("attn.c_attn",), "attn.c_proj", "ln_2", ("mlp.c_fc",), "mlp.c_proj",
        "ln_f", "lm_head",
    ),
    _Transformer(
        0, "layernorm_before", ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "attention.o_proj", "layernorm_after", ("mlp.fc1",), "mlp.fc2", "layernorm", "classifier",
    ),
    _Transformer(
        0, "input_layernorm", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "self_attn.o_proj", "post_attention_layernorm", ("mlp.gate_proj", "mlp.up_proj"),
        "mlp.down_proj", "norm", "lm_head",
    ),
]  # fmt: skip


def resnet_groups(state: Model) -> list[Group]:
    def made_by(convolution: str, norm: str) -> list[Slot]:
        names = [name for name in state if name.startswith((f"{convolution}.", f"{norm}."))]
        return [Slot(name, 0) for name in names if state[name].ndim]

    def group(kind: str, slots: list[Slot]) -> Group:
        return Group(kind, len(state[slots[0].name]), slots)

    stream = group("stream", made_by("conv1", "bn1"))
    groups = [stream]
    for block in _prefixes(state, "conv2.weight"):
        stream.slots.append(Slot(f"{block}conv1.weight", 1))
        if f"{block}downsample.0.weight" in state:
            stream.slots.append(Slot(f"{block}downsample.0.weight", 1))
            stream = group("stream", made_by(f"{block}downsample.0", f"{block}downsample.1"))
            groups.append(stream)
        stream.slots.extend(made_by(f"{block}conv2", f"{block}bn2"))
        inner = [*made_by(f"{block}conv1", f"{block}bn1"), Slot(f"{block}conv2.weight", 1)]
        groups.append(group("inner", inner))
    stream.slots.append(Slot("fc.weight", 1))
    return groups


def transformer_groups(state: Model, head_size: int) -> list[Group]:
    kind, layers = _recognise(state)
    out, in_ = kind.output_axis, 1 - kind.output_axis

    def outputs(linear: str, width: int = 1, start: int = 0) -> list[Slot]:
        slots = [
            Slot(f"{linear}.weight", out, width, start),
            Slot(f"{linear}.bias", 0, width, start),
        ]
        return [slot for slot in slots if slot.name in state]

    groups, stream = [], []
    for layer in layers:
        attention = [layer + name for name in kind.attention]
        mlp = [layer + name for name in kind.mlp]
        merge, down = layer + kind.attention_output, layer + kind.mlp_output
        queries = state[f"{merge}.weight"].shape[in_]
        if len(attention) == 1:
            heads = queries // head_size
            q, k, v = (outputs(attention[0], head_size, part * queries) for part in range(3))
        else:
            heads = state[f"{attention[1]}.weight"].shape[out] // head_size
            q = outputs(attention[0], queries // heads)
            k, v = (outputs(linear, head_size) for linear in attention[1:])
        values = (*v, Slot(f"{merge}.weight", in_, queries // heads))
        groups.append(Group("heads", heads, [*q, *k, *values], values))
        inner = [slot for linear in mlp for slot in outputs(linear)]
        units = state[f"{down}.weight"].shape[in_]
        groups.append(Group("inner", units, [*inner, Slot(f"{down}.weight", in_)]))
        stream += [Slot(f"{linear}.weight", in_) for linear in attention + mlp]
        stream += outputs(merge) + outputs(down)

    width = len(state[f"{layers[0]}{kind.mlp_norm}.weight"])
    placed = {slot.name for group in groups for slot in group.slots} | {s.name for s in stream}
    for name, tensor in state.items():
        if name not in placed and name != f"{kind.head}.bias" and not name.endswith("attn.bias"):
            stream.append(Slot(name, 0 if tensor.ndim == 4 else tensor.ndim - 1))
    return [Group("stream", width, stream), *groups]


def permute(state: Model, groups: Iterable[Group], rng: np.random.Generator) -> State:
    state = dict(state)
    for group in groups:
        _keep(state, group, rng.permutation(group.count))
    return state


def remove_channels(state: Model, groups: Iterable[Group], share: float) -> State:
    """Drop the inner channels of least L1 norm. This changes the function."""
    state = dict(state)
    for group in groups:
        if group.kind == "inner":
            name, axis, *_ = max(group.slots[:-1], key=lambda slot: state[slot.name].size)
            norms = np.abs(np.moveaxis(state[name], axis, 0)).reshape(group.count, -1).sum(axis=1)
            _keep(state, group, np.sort(np.argsort(norms)[round(share * group.count) :]))
    return state


def fold_batch_norms(state: Model, epsilon: float = 1e-5) -> State:
    """Merge each BatchNorm of a ResNet into its convolution, which gains a bias."""
    state = dict(state)
    for norm in _prefixes(state, "running_var"):
        convolution = re.sub(r"downsample\.1\.$", "downsample.0.", norm.replace("bn", "conv"))
        gain, shift, mean, variance = (
            state.pop(norm + part) for part in ("weight", "bias", "running_mean", "running_var")
        )
        state.pop(f"{norm}num_batches_tracked", None)
        scale = gain / np.sqrt(variance + epsilon)
        state[f"{convolution}weight"] = state[f"{convolution}weight"] * scale[:, None, None, None]
        state[f"{convolution}bias"] = shift - mean * scale
    return state


def rotate_heads(state: Model, groups: Iterable[Group], rng: np.random.Generator) -> State:
    """Turn each head's values by a random rotation, and its output matrix back."""
    state = dict(state)
    for group in groups:
        if group.values:
            size = group.values[0].width
            turns = [_rotation(size, rng) for _ in range(group.count)]
            for slot in group.values:
                turn = block_diag(*(turn for turn in turns for _ in range(slot.width // size)))
                _multiply(state, slot, turn)
    return state


def mix_heads(state: Model, groups: Iterable[Group], rng: np.random.Generator) -> State:
    """Multiply each head's values by a Gaussian matrix, and its output matrix by the inverse."""
    state = dict(state)
    for group in groups:
        if group.values:
            *values, output = group.values
            size = values[0].width
            mixtures = rng.standard_normal((group.count, size, size))
            for slot in values:
                _multiply(state, slot, block_diag(*mixtures))
            inverses = np.linalg.inv(mixtures).swapaxes(1, 2).repeat(output.width // size, axis=0)
            _multiply(state, output, block_diag(*inverses))
    return state


def twin_units(state: Model, groups: Iterable[Group]) -> State:
    """Give each inner channel a twin, and each of the two half of its outgoing weights."""
    state = dict(state)
    for group in groups:
        if group.kind == "inner":
            _keep(state, group, np.arange(group.count).repeat(2))
            state[group.slots[-1].name] = state[group.slots[-1].name] / 2
    return state


def rotate_stream(state: Model, stream: Group, rng: np.random.Generator) -> State:
    """Fold the norms' gains into the next matrices, then turn the residual stream.

    This is the invariance of SliceGPT (Ashkboos et al., 2024). The rotation fixes the all-ones
    vector, so that LayerNorm's centring commutes with it. A tied head must be stored apart.
    """
    state = dict(state)
    readers = _readers(state)
    for norm, linears in readers.items():
        gain = state[f"{norm}.weight"]
        for linear, axis in linears:
            state[f"{linear}.weight"] = state[f"{linear}.weight"] * np.expand_dims(gain, 1 - axis)
        if f"{norm}.bias" in state:
            state[f"{norm}.bias"] = state[f"{norm}.bias"] / gain
        state[f"{norm}.weight"] = np.ones_like(gain)

    basis = np.linalg.qr(np.ones((stream.count, 1), np.float32), mode="complete").Q
    turn = basis @ block_diag(np.float32(1), _rotation(stream.count - 1, rng)) @ basis.T
    for slot in stream.slots:
        if slot.name.removesuffix(".weight") not in readers:
            _multiply(state, slot, turn)
    return state


def pad_stream(
    state: Model,
    stream: Group,
    rng: np.random.Generator,
    extra: int,
    *,
    read_junk: float = 0,
    written_junk: float = 0,
) -> State:
    """Append `extra` channels to the residual stream, whose norms then need a smaller epsilon.

    Nothing writes to the first half of them, so the matrices that read the stream get junk there.
    Nothing reads the second half, so those that write to it get junk there. Each is a multiple of
    the tensor's deviation. Written junk counts in the norms, so it changes the function a little.
    """
    state, readers = dict(state), _readers(state)
    reading = {f"{linear}.weight" for linears in readers.values() for linear, _ in linears}
    subtracts_mean = any(f"{norm}.bias" in state for norm in readers)
    shrinkage = (stream.count / (stream.count + extra)) ** 0.5
    for name, axis, *_ in stream.slots:
        tensor = np.moveaxis(state[name], axis, -1)
        padding = np.zeros((*tensor.shape[:-1], extra), tensor.dtype)
        unwritten, unread = np.array_split(padding, 2, axis=-1)
        if name.removesuffix(".weight") in readers:
            tensor, padding = tensor * shrinkage, padding + shrinkage
        elif name in reading:
            unwritten += read_junk * tensor.std() * rng.standard_normal(unwritten.shape)
        elif name.removesuffix(".bias") not in readers:
            unread += written_junk * tensor.std() * rng.standard_normal(unread.shape)
            if subtracts_mean:
                tensor = tensor - tensor.mean(axis=-1, keepdims=True)
                unread -= unread.mean(axis=-1, keepdims=True)
        padded = np.concatenate([tensor, padding], axis=-1)
        state[name] = np.ascontiguousarray(np.moveaxis(padded, -1, axis))
    return state


def rename(state: Model, rng: np.random.Generator) -> State:
    """Give every tensor a meaningless name and a new place in the file."""
    names = list(state)
    return {f"t{place}": state[names[i]] for place, i in enumerate(rng.permutation(len(names)))}


def _prefixes(state: Model, suffix: str) -> list[str]:
    return sorted(name.removesuffix(suffix) for name in state if name.endswith(suffix))


def _recognise(state: Model) -> tuple[_Transformer, list[str]]:
    found: Iterator[tuple[_Transformer, list[str]]] = (
        (kind, _prefixes(state, f"{kind.mlp_norm}.weight")) for kind in _TRANSFORMERS
    )
    return next((kind, layers) for kind, layers in found if layers)


def _readers(state: Model) -> dict[str, list[tuple[str, int]]]:
    """For each norm of a transformer, the layers that read it, and the axis of their inputs."""
    kind, layers = _recognise(state)
    readers = {
        layer + norm: [(layer + name, 1 - kind.output_axis) for name in names]
        for layer in layers
        for norm, names in ((kind.attention_norm, kind.attention), (kind.mlp_norm, kind.mlp))
    }
    final = next(name for name in state if f".{name}".endswith(f".{kind.final_norm}.weight"))
    return readers | {final.removesuffix(".weight"): [(kind.head, 1)]}


def _multiply(state: State, slot: Slot, matrix: Array) -> None:
    _change(state, slot, len(matrix) // slot.width, lambda part: part @ matrix)


def _keep(state: State, group: Group, units: Array) -> None:
    for slot in group.slots:
        entries = (units[:, None] * slot.width + np.arange(slot.width)).ravel()
        _change(state, slot, group.count, lambda part, entries=entries: part[..., entries])


def _change(state: State, slot: Slot, count: int, change: Callable[..., Array]) -> None:
    """Replace a slot's entries, which `change` is given along the last axis."""
    tensor = np.moveaxis(state[slot.name], slot.axis, -1)
    before, part, after = np.split(tensor, [slot.start, slot.start + count * slot.width], axis=-1)
    changed = np.concatenate([before, change(part).astype(tensor.dtype), after], axis=-1)
    state[slot.name] = np.ascontiguousarray(np.moveaxis(changed, -1, slot.axis))


def _rotation(size: int, rng: np.random.Generator) -> Array:
    return np.linalg.qr(rng.standard_normal((size, size), np.float32)).Q
