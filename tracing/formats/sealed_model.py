"""A model as the parts of a package (spec/sealed.md), and the recipient's way to open it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec.structs import replace

from tracing.formats.damage import Damage, check_shape, parsed
from tracing.formats.foreign_layout import check_layout, number_type, possible_code
from tracing.formats.layout import Layout, Shard
from tracing.formats.limits import DEFAULT_LIMITS, Limits
from tracing.formats.model_file import stored_specs
from tracing.formats.opening import open_model
from tracing.formats.writing import layout_for, write_model
from tracing.models import DescribedModel, TensorSpec
from tracing.progress import ticker
from zkcred.arrays import Array
from zkcred.errors import MalformedInput
from zkcred.keys import SecretKey
from zkcred.model_digest import tensor_digest
from zkcred.outputs import PathLike, staged
from zkcred.seals import OpenedPackage, SealRequest, is_package, open_package

_Count = Annotated[int, msgspec.Meta(ge=0)]
_NOTE = "tensor-"  # begins the name of a record that holds the digest of a sealed tensor


class _PackageIndex(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A package's first part."""

    layout: Layout | None
    tensors: dict[str, tuple[str, tuple[int, ...], _Count]]  # name -> dtype, shape, its part
    transposed: tuple[str, ...] = ()  # the tensors whose part holds their transpose


def index_part(
    specs: Mapping[str, TensorSpec],
    parts: Mapping[str, int],
    layout: Layout | None,
    transposed: Sequence[str] = (),
) -> bytes:
    """What tells a recipient which part holds each tensor, and how to lay them out."""
    tensors = {name: (*spec, parts[name]) for name, spec in stored_specs(specs).items()}
    index = _PackageIndex(layout and _for_recipient(layout), tensors, tuple(transposed))
    return msgspec.msgpack.encode(index)


def _for_recipient(layout: Layout) -> Layout:
    """Without the names of the operator's files that no copy holds."""
    shards, variants = (
        {name: Shard(file.prefix, _for_recipient(file.layout)) for name, file in files.items()}
        for files in (layout.shards, layout.variants)
    )
    return replace(layout, shards=shards, variants=variants, left_out=(), reasons={})


def unseal(
    package: PathLike,
    output: PathLike,
    *,
    key: SecretKey,
    request: SealRequest,
    records: PathLike,
    digest: bytes | None = None,
    allow_code: bool = False,
    overwrite: bool = False,
    limits: Limits = DEFAULT_LIMITS,
) -> bytes:
    """Write the copy that `package` holds to `output`, and return the package's digest.

    `records` and `digest` are as in `zkcred.seals.open_package`. `allow_code` accepts a folder with
    files that could be run. Whoever sees the copy can read the secret, so only its owner may.
    """
    path = Path(package)
    with path.open("rb") as file:
        parts = open_package(file, key, request, records, digest=digest)
        model, stored, sealed = read_index(parts, path, limits)
        if not allow_code and (files := possible_code(stored)):
            raise MalformedInput(
                f"the copy comes with {files[0]!r}, which could be code that sends it to the "
                "operator; pass --allow-code, and read such files before you load the model"
            )
        layout = layout_for(output, stored)
        noted = min(sealed, key=lambda name: model.specs[name].nbytes, default=None)
        with (
            staged(output, overwrite=overwrite, private=True, files=layout.files) as draft,
            ticker("Opening", len(model)) as tick,
        ):

            def fetch(name: str) -> Array:
                tensor = model[name]
                if name == noted:
                    Path(records, _NOTE + tensor_digest(tensor).hex()).touch()
                tick()
                return tensor

            write_model(DescribedModel(model.specs, fetch), layout, draft)
    return parts.digest


def require_no_sealed_copy(path: Path, records: Path, limits: Limits) -> None:
    """Refuse to sign for a copy that `unseal` wrote: its digest can tell bits of the secret."""
    notes = {note.name for note in records.glob(f"{_NOTE}*")}
    if not notes or is_package(path):
        return
    with open_model(path, limits=limits, suspect=True) as model:
        sealed = any(_NOTE + tensor_digest(tensor).hex() in notes for tensor in model.values())
    if sealed:
        raise MalformedInput(
            "this is your sealed copy, and its digest could betray your secret to the operator; "
            "with `zkcred receipt sign`, sign for its package"
        )


def read_index(
    parts: OpenedPackage, path: Path, limits: Limits = DEFAULT_LIMITS
) -> tuple[DescribedModel, Layout | None, list[str]]:
    """The lazy model in the package at `path`, its layout, and the names of its sealed tensors.

    The recipient does not trust the operator, who wrote the index.
    """
    try:
        if not parts.sizes or parts.is_sealed(0):
            raise Damage("it does not begin with an index")
        limits.check_header(path, parts.sizes[0])
        index = parsed(msgspec.msgpack.decode, parts.read(0), type=_PackageIndex)
        limits.check_tensors(path, len(index.tensors))
        specs = {name: _spec(*entry, parts) for name, entry in index.tensors.items()}
        part_of = {name: part for name, (_, _, part) in index.tensors.items()}
        transposed = set(index.transposed)
        sealed = {
            name: (part, name in transposed)
            for name, part in part_of.items()
            if parts.is_sealed(part)
        }

        def can_tie(first: str, second: str) -> bool:
            """A writer compares them, and must not refuse for a cause that the secret sets."""
            return sealed.get(first) == sealed.get(second) and specs[first] == specs[second]

        if index.layout:
            check_layout(index.layout, specs, can_tie)
    except Damage as error:
        raise MalformedInput(
            f"{path} holds no model that is safe to write ({error}); tell the operator"
        ) from error
    limits.check_unpacked(path, sum(spec.nbytes for spec in specs.values()), path.stat().st_size)

    def fetch(name: str) -> Array:
        numbers = np.frombuffer(parts.read(part_of[name]), specs[name].dtype)
        return numbers.reshape(specs[name].shape, order="F" if name in transposed else "C")

    return DescribedModel(specs, fetch), index.layout, list(sealed)


def _spec(dtype: str, shape: tuple[int, ...], part: int, parts: OpenedPackage) -> TensorSpec:
    check_shape(shape)
    spec = TensorSpec(number_type(dtype), shape)
    if part >= len(parts.sizes) or parts.sizes[part] != spec.nbytes:
        raise Damage("a tensor's shape and its part disagree")
    return spec
