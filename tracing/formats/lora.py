"""Tell a bare LoRA adapter, which holds none of the base's weights, from a model."""

import re
from collections.abc import Mapping

from tracing.models import TensorSpec
from zkcred.errors import UnsupportedModel
from zkcred.outputs import PathLike

# As PEFT, diffusers, kohya and llama.cpp name the two factors of an update.
_FACTOR = re.compile(r"(?i)(?<![a-z])lora[._](embedding_)?((?P<down>a|down)|b|up)(?![a-z])")


def refuse_bare_adapter(specs: Mapping[str, TensorSpec], path: PathLike, suspect: bool) -> None:
    """Refuse a model that holds factors of updates but not the weights that they update.

    A suspect is refused only if all its matrices pair up as low-rank factors, so that neither
    adding an adapter nor renaming tensors gets a leak refused.
    """
    matrices = {name: spec for name, spec in specs.items() if len(spec.shape) > 1}
    # The two factors of an update share a key: their names before and after the factor's word.
    downs: dict[tuple[str, str], TensorSpec] = {}
    ups: dict[tuple[str, str], TensorSpec] = {}
    for name, spec in matrices.items():
        if found := _FACTOR.search(name):
            factors = downs if found["down"] else ups
            factors[name[: found.start()], name[found.end() :]] = spec
    pairs = [key for key in downs if key in ups and _is_low_rank(downs[key], ups[key])]
    if suspect:
        bare = 2 * len(pairs) == len(matrices)
    else:
        updated = ("weight", "base_layer.weight", "base.weight", "linear.weight")
        bare = not any(module + leaf in specs for module, _ in pairs for leaf in updated)
    if pairs and bare:
        raise UnsupportedModel(
            f"{path} is a bare LoRA adapter, which holds none of its base model's weights; "
            "merge it into that model first (in PEFT, merge_and_unload)"
        )


def _is_low_rank(down: TensorSpec, up: TensorSpec) -> bool:
    rank = down.shape[0]
    return rank == up.shape[1] and rank * rank < min(down.size, up.size)
