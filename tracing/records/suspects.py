"""What an investigation looks at: a suspect's weights, its answers to probes, or a transcript."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from tracing.carriers.interface import Carrier, Coverage, Readout
from tracing.formats.contents import encodable
from tracing.formats.folder_files import walk
from tracing.models import describe
from tracing.records.finding import SuspectFile
from zkcred.arrays import Array, Model, ModelLike, as_array, as_model
from zkcred.errors import MalformedInput
from zkcred.model_digest import digest


@dataclass(frozen=True)
class Answers:
    """What a suspect gave for `Registry.probes`: a row or a label for each, with NaN for a gap."""

    probes: ArrayLike = field(repr=False)
    answers: ArrayLike = field(repr=False)
    path: Path | None = None  # of the file that the answers came from, for the report


# Runs the base on a stored transcript, and gives the carrier's readout. It takes an ML framework,
# so an adapter supplies it. The last argument, if it is an earlier reading's, fixes what it chose.
OutputPass: TypeAlias = Callable[[Carrier, Model, Coverage | None], Readout]


@dataclass(frozen=True)
class Transcript:
    """Any inputs and a suspect's outputs for them, from which `read` gets the default mark."""

    release: str
    stored: Model = field(repr=False)  # all that `read` needs, besides the release
    read: OutputPass
    likely_cause: str  # if the outputs do not fit the base
    path: Path | None = None


def identify(model: Model, path: Path | None) -> SuspectFile:
    """What a report shows of a suspect, so that it fits no other."""
    hashed = digest(model).hex()
    if path is None:
        return SuspectFile(None, sum(spec.nbytes for spec in describe(model).values()), hashed)
    files = filter(Path.is_file, walk(path)) if path.is_dir() else [path]
    return SuspectFile(shown_name(path), sum(file.stat().st_size for file in files), hashed)


def shown_name(path: Path) -> str:
    return encodable(Path(os.path.abspath(path)).name)  # noqa: PTH100 (a link keeps its own name)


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
