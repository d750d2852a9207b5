"""The layout of a package, the operator's way to write one, and the checks for damage.

The digest covers the header and a table with each part's hash. So a reader that has checked the
digest can check any part as it reads it, and need not trust the file to stay as it was.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from blake3 import blake3

from zkcred._hashing import as_bytes, labelled_hash
from zkcred.errors import InvalidProof, MalformedInput
from zkcred.outputs import PathLike
from zkcred.seals.cipher import (
    BLOCK,
    LONGEST_STRIPE,
    Keystream,
    Octets,
    StripeRun,
    common_keystream,
    stripe_runs,
    stripes_in,
)
from zkcred.seals.curve import le32
from zkcred.seals.request import SealRequest
from zkcred.seals.transfer import TRANSFER_BYTES, offer

FEWEST_STRIPES = 512  # twice what a secret needs

_MAGIC = b"zkcredS\x01"
_HASH_BYTES = 32  # of the request's id, the tag and the digest
_HEADER_BYTES = len(_MAGIC) + _HASH_BYTES + TRANSFER_BYTES
_ENTRY = struct.Struct("<QI32s")  # length, stripe, hash
_END = struct.Struct("<I32s32s")  # the number of parts, the tag, the digest
_MOST_PARTS, _MOST_STRIPES = 1 << 20, 1 << 24


class PackageWriter:
    """Streams the one package that a request may get.

    Give 32 secret bytes of `entropy` only to make the same package again, and never use them for
    other content. Two packages for one request act as two colluders.
    """

    def __init__(self, file: BinaryIO, request: SealRequest, entropy: bytes | None = None) -> None:
        entropy = os.urandom(_HASH_BYTES) if entropy is None else as_bytes(entropy, "entropy")
        if len(entropy) != _HASH_BYTES:
            raise MalformedInput(f"a package needs {_HASH_BYTES} random bytes of entropy")
        offered = offer(request, entropy)
        self._file, self._outer = file, offered.outer
        self._common = common_keystream(offered.outer)
        self._versions = [Keystream(keys) for keys in offered.keys]
        self._header, self._stripes = _MAGIC + request.id + offered.message, 0
        self._table: list[bytes] = []
        file.write(self._header)

    def add_common(self, data: bytes | memoryview) -> None:
        """Add a part that is the same whatever the secret."""
        plain, part = np.frombuffer(data, np.uint8), len(self._table)
        runs = stripe_runs(len(plain), 0)
        self._add(len(plain), 0, (plain[run.span] ^ self._common.of(part, run) for run in runs))

    def add_sealed(self, zero: bytes | memoryview, one: bytes | memoryview, stripe: int) -> None:
        """Add a part in two versions. The recipient gets each `stripe` bytes from one of them."""
        versions = [np.frombuffer(each, np.uint8) for each in (zero, one)]
        size, part = len(versions[0]), len(self._table)
        if len(versions[1]) != size or not stripe or not _is_valid_stripe(stripe):
            raise MalformedInput(
                f"a sealed part needs two versions of one length, and a stripe that is a multiple "
                f"of {BLOCK} bytes and at most {LONGEST_STRIPE:,}"
            )

        def encrypted(run: StripeRun) -> Octets:
            sealed = np.empty((run.stripes, 2, run.length), np.uint8)
            for bit, plain in enumerate(versions):
                stream = self._versions[bit].of(part, run, self._stripes)
                np.bitwise_xor(plain[run.span].reshape(stream.shape), stream, out=sealed[:, bit])
            return sealed

        self._add(size, stripe, map(encrypted, stripe_runs(size, stripe)))
        self._stripes += stripes_in(size, stripe)

    def finish(self) -> bytes:
        """End the package, and return its digest."""
        if len(self._table) > _MOST_PARTS or not FEWEST_STRIPES <= self._stripes <= _MOST_STRIPES:
            raise MalformedInput(
                f"a package holds at most {_MOST_PARTS:,} parts, with {FEWEST_STRIPES} to "
                f"{_MOST_STRIPES:,} stripes in all; cut the content in another way"
            )
        table = b"".join(self._table) + le32(len(self._table))
        hasher = blake3(self._header + table)
        tag = tag_for(self._outer, hasher.digest())
        digest = hasher.update(tag).digest()
        self._file.write(table + tag + digest)
        return digest

    def _add(self, size: int, stripe: int, pieces: Iterable[Octets]) -> None:
        hasher = blake3()
        for piece in pieces:
            hasher.update(piece.data.cast("B"))
            self._file.write(piece.data.cast("B"))
        self._table.append(_ENTRY.pack(size, stripe, hasher.digest()))


class PartPlace(NamedTuple):
    offset: int
    size: int  # of one version
    stripe: int
    earlier: int  # stripes in the parts before it
    hash: bytes


class PackageOutline(NamedTuple):
    """All of a package but its parts' bytes. It was read once, and fits `digest`."""

    request_id: bytes
    transfer: bytes
    places: list[PartPlace]
    tagged: bytes  # the hash that the tag covers
    tag: bytes
    digest: bytes


def read_outline(file: BinaryIO) -> PackageOutline:
    """No secret plays a part in this."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    header = file.read(_HEADER_BYTES)
    if not header.startswith(_MAGIC):
        raise InvalidProof(
            "this is not a package, or needs a newer zkcred; see `zkcred issue --request`", "format"
        )
    if size < _HEADER_BYTES + _END.size:
        raise _damaged()
    file.seek(size - _END.size)
    count, tag, digest = _END.unpack(_read_exactly(file, _END.size))
    table_start = size - _END.size - count * _ENTRY.size
    if count > _MOST_PARTS or table_start < _HEADER_BYTES:
        raise _damaged()
    file.seek(table_start)
    table = _read_exactly(file, count * _ENTRY.size)
    hasher = blake3(header + table + le32(count))
    tagged = hasher.digest()
    if len(header) < _HEADER_BYTES or hasher.update(tag).digest() != digest:
        raise _damaged()

    places, offset, stripes = [], _HEADER_BYTES, 0
    for length, stripe, part_hash in _ENTRY.iter_unpack(table):
        places.append(PartPlace(offset, length, stripe, stripes, part_hash))
        offset += 2 * length if stripe else length
        stripes += stripes_in(length, stripe)
    if stripes > _MOST_STRIPES or not all(_is_valid_stripe(place.stripe) for place in places):
        raise badly_made()
    if offset != table_start:
        raise _damaged()
    request_id, transfer = header[len(_MAGIC) : -TRANSFER_BYTES], header[-TRANSFER_BYTES:]
    return PackageOutline(request_id, transfer, places, tagged, tag, digest)


def read_runs(file: BinaryIO, place: PartPlace) -> Iterator[tuple[StripeRun, Octets]]:
    """A part's bytes by stripe and version. Use none of them unless this ends without an error.

    Both versions are read and hashed, so neither the reads nor the error depend on a secret.
    """
    hasher, versions = blake3(), 2 if place.stripe else 1
    file.seek(place.offset)
    for run in stripe_runs(place.size, place.stripe):
        data = _read_exactly(file, run.stripes * versions * run.length)
        hasher.update(data)
        yield run, np.frombuffer(data, np.uint8).reshape(run.stripes, versions, run.length)
    if hasher.digest() != place.hash:
        raise _damaged()


def package_digest(file: BinaryIO) -> bytes:
    """The digest of a package that is whole, which is what a receipt signs. It needs no key."""
    outline = read_outline(file)
    for place in outline.places:
        for _ in read_runs(file, place):
            pass
    return outline.digest


def is_package(path: PathLike) -> bool:
    return begins_with(Path(path), _MAGIC)


def begins_with(path: Path, magic: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def tag_for(outer: bytes, tagged: bytes) -> bytes:
    return labelled_hash("seal tag", outer, tagged, size=_HASH_BYTES)


def badly_made() -> InvalidProof:
    return InvalidProof("the package was not made correctly; tell the operator", "format")


def _is_valid_stripe(stripe: int) -> bool:
    return 0 <= stripe <= LONGEST_STRIPE and stripe % BLOCK == 0


def _read_exactly(file: BinaryIO, count: int) -> bytes:
    data = file.read(count)
    if len(data) != count:
        raise _damaged()
    return data


def _damaged() -> InvalidProof:
    return InvalidProof("the package was damaged on its way; get the same one again", "damaged")
