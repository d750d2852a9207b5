"""What an investigation looks at: a suspect's weights, its answers to probes, or both."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from zkcred.arrays import Array, Model, ModelLike, as_array, as_model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest


@dataclass(frozen=True)
class Answers:
    """What a suspect gave for `Registry.probes`: a row or a label for each, with NaN for a gap."""

    probes: ArrayLike = field(repr=False)
    answers: ArrayLike = field(repr=False)


def probes_digest(probes: ArrayLike) -> str:
    return digest({"probes": as_array(probes, "the probes")}).hex()


def answers_model(answers: ArrayLike) -> dict[str, Array]:
    """Answers in the one form in which they are stored, hashed and read."""
    array = as_array(answers, "the answers").astype(np.float64)
    return {"answers": np.where(np.isnan(array), np.nan, array)}  # NaN has many bit patterns


def suspect_model(state: ModelLike) -> Model:
    """Like `as_model`, but leaves out what is not an array: junk must not be a way out."""
    if not isinstance(state, dict):
        return as_model(state)
    model = _arrays(state)
    if not model:
        raise MalformedInput("the suspect holds no arrays; pass its weights, as in a state_dict")
    return model


def _arrays(state: Mapping[object, object], prefix: str = "") -> dict[str, Array]:
    model: dict[str, Array] = {}
    for name, value in state.items():
        if isinstance(value, dict):
            model |= _arrays(value, f"{prefix}{name}.")
        else:
            with suppress(MalformedInput):
                model[f"{prefix}{name}"] = as_array(value)
    return model
