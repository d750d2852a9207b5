"""The recipient's side of a package. Only one failure depends on the secret, and only once."""

import hmac
from pathlib import Path
from typing import BinaryIO

import numpy as np

from zkcred.errors import InvalidProof
from zkcred.keys import SecretKey
from zkcred.outputs import PathLike
from zkcred.seals.cipher import Keystream, common_keystream
from zkcred.seals.curve import POINT_BYTES, decode_point
from zkcred.seals.package import PackageOutline, badly_made, read_outline, read_runs, tag_for
from zkcred.seals.records import record_opening
from zkcred.seals.request import SealRequest, own_secrets
from zkcred.seals.segments import SEGMENTS
from zkcred.seals.transfer import Choice, choose


class OpenedPackage:
    """Reads parts in any order, for as long as the file stays open. Made by `open_package`."""

    def __init__(self, file: BinaryIO, outline: PackageOutline, choice: Choice) -> None:
        self.digest, self.sizes = outline.digest, [place.size for place in outline.places]
        self._file, self._places, self._bits = file, outline.places, np.array(choice.bits)
        self._common, self._chosen = common_keystream(choice.outer), Keystream(choice.keys)

    def is_sealed(self, part: int) -> bool:
        return self._places[part].stripe > 0

    def read(self, part: int) -> memoryview:
        """One part, counted from 0. Raises InvalidProof if it was damaged on its way."""
        if not 0 <= part < len(self._places):
            raise IndexError(f"the package has {len(self._places):,} parts, and none is {part}")
        place = self._places[part]
        plain = np.empty(place.size, np.uint8)
        for run, sealed in read_runs(self._file, place):
            if place.stripe:
                rows = np.arange(run.stripes)
                chosen = sealed[rows, self._bits[(place.earlier + run.first + rows) % SEGMENTS]]
                stream = self._chosen.of(part, run, place.earlier)
            else:
                chosen, stream = sealed[:, 0], self._common.of(part, run)
            np.bitwise_xor(chosen, stream, out=plain[run.span].reshape(stream.shape))
        return plain.data


def open_package(
    file: BinaryIO,
    key: SecretKey,
    request: SealRequest,
    records: PathLike,
    *,
    digest: bytes | None = None,
) -> OpenedPackage:
    """Check the package in a seekable `file`, or raise InvalidProof with the spec's failure class.

    `records` is the folder that the request was made with. Give the `digest` that the operator
    told you, unless the package came by a channel that you trust: anyone can make one.
    """
    if key.public_key != request.public_key:
        raise InvalidProof("this request was made with another key; give your own", "recipient")
    outline = read_outline(file)
    public = decode_point(outline.transfer[:POINT_BYTES])
    if public is None:
        raise badly_made()
    if outline.request_id != request.id:
        raise InvalidProof(
            "this package answers another request; give that request, or get this one's package",
            "request",
        )
    if digest not in (None, outline.digest):
        raise InvalidProof("this package has another digest; get the operator's own", "digest")
    record_opening(Path(records), request.id, outline.digest)

    choice = choose(request, *own_secrets(key, request), public, outline.transfer)
    tagged = hmac.compare_digest(outline.tag, tag_for(choice.outer, outline.tagged))
    if not (tagged and choice.intact):
        raise InvalidProof(  # it must not say where the fault is
            "the package does not open, and no other will be opened for this request; make a new "
            "request, and never send anyone your key or records to look into it",
            "spoiled",
        )
    return OpenedPackage(file, outline, choice)
