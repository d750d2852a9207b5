"""Quantised weights that a library spreads over several tensors: codes, scales and zero points.

Such tensors may lie in any format, or in memory. Their names tell the library, and their shapes
the settings, so no configuration is needed or believed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tracing.formats.damage import Damage
from tracing.formats.packed import bitsandbytes, compressed_tensors, gptq, mlx
from tracing.formats.packed.layers import PackedWeight, StoredLayer
from tracing.models import DescribedModel, TensorSpec, describe, is_float
from zkcred.arrays import Array, Model

__all__ = ["unpacked", "unread_packing"]

# By how the name of a telltale tensor ends: what describes its layer's weight. That raises
# `Damage` if the layer's tensors do not fit together, and gives None if nothing is quantised.
_READERS: dict[str, Callable[[StoredLayer], PackedWeight | None]] = {
    "qweight": gptq.gptq_or_awq,
    "weight_zero": gptq.awq_in_ctranslate2,
    ".quant_state.bitsandbytes__nf4": bitsandbytes.four_bit,
    ".quant_state.bitsandbytes__fp4": bitsandbytes.four_bit,
    "SCB": bitsandbytes.eight_bit,
    "weight_packed": compressed_tensors.packed,
    "weight_scale": compressed_tensors.scaled,
    "weight_scale_inv": compressed_tensors.scaled,
    "_blocks": compressed_tensors.mxfp4_experts,
    "scales": mlx.quantised,
}
# The packings that are not read, likewise.
_UNREAD = {
    ".W_q": "HQQ",
    ".q_invperm": "EXL2",
    ".trellis": "EXL3",
    ".codebooks": "AQLM",
    ".Qidxs": "QuIP#",
    ".B_24": "Marlin",
    ".weight._data._data": "Quanto",
    ".weight_codebook": "compressed-tensors with a codebook",
    ".bitmask": "compressed-tensors with a sparse bitmask",
}
_SAMPLES, _LARGEST_TYPICAL_WEIGHT = 1024, 4


def unpacked(model: Model) -> Model:
    """The model with each quantised weight as float32, which is worked out when it is fetched.

    Codes that are of no use without their scales are dropped. Any other tensor could be a real
    weight that poses as part of some junk, so it stays.
    Where two would share a name, the later gets a "~".
    """
    by_codes = defaultdict(list)  # junk may claim a real weight's codes too
    for _, found in _packed_weights(model):
        if isinstance(found, PackedWeight):
            by_codes[found.codes].append(found)
    if not by_codes:
        return model
    stored = describe(model)
    specs: dict[str, TensorSpec] = {}
    loaders: dict[str, Callable[[], Array]] = {}

    def add(name: str, own_name: str, spec: TensorSpec, load: Callable[[], Array]) -> None:
        while name in specs or (name != own_name and name in stored):
            name += "~"
        specs[name], loaders[name] = spec, load

    for name, spec in stored.items():
        for weight in by_codes.get(name, []):
            add(weight.name, name, TensorSpec(np.dtype(np.float32), weight.shape), weight.load)
        if name not in by_codes or (is_float(spec.dtype) and _could_be_weights(model[name])):
            add(name, name, spec, partial(model.__getitem__, name))

    @np.errstate(all="ignore")  # a suspect's scales may be anything
    def fetch(name: str) -> Array:
        return loaders[name]()

    return DescribedModel(specs, fetch)


def _could_be_weights(floats: Array) -> bool:
    """Codes in 8-bit floats are scaled up to fill their range, far beyond any real weights."""
    if floats.itemsize > 1:
        return True
    sample = floats.flat[:: max(1, floats.size // _SAMPLES)].astype(np.float32)
    return not np.median(abs(sample)) > _LARGEST_TYPICAL_WEIGHT


def unread_packing(model: Model) -> str | None:
    """Say what packed weights `unpacked` leaves as they are, if any."""
    for name in filter(lambda name: name.endswith(tuple(_UNREAD)), model):
        library = next(_UNREAD[ending] for ending in _UNREAD if name.endswith(ending))
        return f"weights packed by {library} ({name[:200]!r}) are not read; dequantise them first"
    for name, found in _packed_weights(model):
        if isinstance(found, Damage):
            return f"the packed weight at {name[:200]!r} is not read ({found}); dequantise it first"
    return None


def _packed_weights(model: Model) -> Iterator[tuple[str, PackedWeight | Damage | None]]:
    endings = tuple(_READERS)
    for name in filter(lambda name: name.endswith(endings), model):
        ending = next(filter(name.endswith, endings))
        try:
            yield name, _READERS[ending](StoredLayer(model, name.removesuffix(ending), ending))
        except Damage as error:
            yield name, error
