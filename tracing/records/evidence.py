"""The evidence file: a log, a finding, and the rows and models behind it (spec/evidence.md).

It is one safetensors file, so that a base of any size streams in and out without unpacking.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy as np

from tracing import records
from tracing.formats import Layout, Limits, open_stored, write_model
from tracing.models import DescribedModel, TensorSpec, describe
from zkcred.arrays import Array, Model
from zkcred.errors import InvalidEvidence, MalformedInput
from zkcred.model_digest import digest

_DOSSIER = "zkcred-evidence"


class OpenedCarrier(msgspec.Struct, frozen=True):
    """What reads a suspect and bounds an innocent's score. It gives away no row."""

    key: bytes
    biases: bytes  # their numerators, as little-endian u16

    def commitment(self) -> str:
        return records.commit(self.key, self.biases)


class OpenedRow(msgspec.Struct, frozen=True):
    salt: bytes
    bits: list[bytes]  # for each of the release's carriers in turn, packed from the highest bit

    def commitment(self) -> str:
        return records.commit(self.salt, b"".join(self.bits))


class OpenedParts(msgspec.Struct, frozen=True):
    """The rows are the accused's, and those that the decoder was given beside them."""

    carriers: dict[str, OpenedCarrier]
    rows: list[OpenedRow]


class OpenedRun(msgspec.Struct, frozen=True):
    """What a case needs of a federation's rounds. The evidence holds each base among its models."""

    bases: dict[int, str]  # digests, by round
    patterns: dict[str, bytes]  # by name, the key of the one pattern that certifies it


class Dossier(msgspec.Struct, frozen=True):
    """All of the evidence but its models. Records and the finding keep the text that was hashed."""

    format: int
    log: list[str]
    finding: str
    salt: bytes  # opens the log's commitment to the finding
    keys: dict[str, bytes]  # by release, for those of format 1
    proofs: list[bytes]  # of the accused's receipts
    parts: dict[str, OpenedParts] = {}  # by release, for the others
    start: bytes = records.EMPTY_HEAD  # the head before `log`, if that begins at an upgrade
    runs: dict[str, OpenedRun] = {}  # by release

    def __repr__(self) -> str:
        return "<Dossier>"


class _Version(msgspec.Struct):
    format: int


@dataclass
class Evidence:
    dossier: Dossier
    _tensors: Model = field(repr=False)
    _checked: dict[str, Model] = field(default_factory=dict, repr=False)

    def model(self, name: str) -> Model:
        """The model with this digest, after checking that it has it."""
        if name not in self._checked:
            prefix = f"{name}/"
            specs = {
                key.removeprefix(prefix): spec
                for key, spec in describe(self._tensors).items()
                if key.startswith(prefix)
            }
            model = DescribedModel(specs, lambda key: self._tensors[prefix + key])
            if digest(model).hex() != name:
                raise InvalidEvidence(
                    "a base or other stored model is not the one that the log names"
                )
            self._checked[name] = model
        return self._checked[name]


def write_evidence(dossier: Dossier, models: Mapping[str, Model], path: Path) -> None:
    packed = np.frombuffer(msgspec.json.encode(dossier), np.uint8)
    specs = {_DOSSIER: TensorSpec(packed.dtype, packed.shape)}
    for name, model in models.items():
        specs |= {f"{name}/{key}": spec for key, spec in describe(model).items()}

    def fetch(key: str) -> Array:
        name, _, tensor = key.partition("/")
        return packed if key == _DOSSIER else models[name][tensor]

    write_model(
        DescribedModel(specs, fetch), Layout(format="safetensors", suffix=path.suffix), path
    )


@contextmanager
def open_evidence(path: Path, limits: Limits) -> Iterator[Evidence]:
    try:
        tensors = open_stored(path, limits)
    except MalformedInput as error:
        raise MalformedInput(f"cannot read the evidence: {error}") from error
    with tensors:
        if _DOSSIER not in tensors:
            raise MalformedInput(f"{path} is a model, not evidence; see `zkcred evidence`")
        packed = tensors[_DOSSIER].tobytes()
        try:
            version = msgspec.json.decode(packed, type=_Version).format
            known = 1 <= version <= records.FORMAT
            dossier = msgspec.json.decode(packed, type=Dossier) if known else None
        except (ValueError, RecursionError) as error:
            raise InvalidEvidence(f"the evidence is damaged: {error}") from error
        if dossier is None:
            raise MalformedInput(f"{path} is evidence of format {version}; upgrade zkcred")
        yield Evidence(dossier, tensors)
