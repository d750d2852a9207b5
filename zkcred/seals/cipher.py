"""AES-256 in counter mode over a part, under a key that changes from stripe to stripe.

pycryptodome's own counter mode is eight times slower than its ECB, and could not change its key.
So the counter blocks are laid out here, and ECB encrypts them.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from Crypto.Cipher import AES
from numpy.typing import NDArray

from zkcred._hashing import labelled_hash

BLOCK = 16
LONGEST_STRIPE = 1 << 20

_RUN = 1 << 18  # bytes handled at a time, so that they stay in the processor's cache

Octets: TypeAlias = NDArray[np.uint8]


class StripeRun(NamedTuple):
    """Consecutive `stripes` of one `length`, from byte `start` of a part."""

    start: int
    first: int  # the number of the first of them in its part
    stripes: int
    length: int

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.stripes * self.length)


def stripe_runs(size: int, stripe: int) -> Iterator[StripeRun]:
    """Cut up a part. A common part, whose `stripe` is 0, goes in runs of one long stripe."""
    stripe = stripe or _RUN
    whole, rest = divmod(size, stripe)
    most = max(1, _RUN // stripe)
    for first in range(0, whole, most):
        yield StripeRun(first * stripe, first, min(most, whole - first), stripe)
    if rest:
        yield StripeRun(whole * stripe, whole, 1, rest)


def stripes_in(size: int, stripe: int) -> int:
    """How many of the package's stripes a part takes."""
    return -(-size // stripe) if stripe else 0


class Keystream:
    """The stripes take `keys` in turn."""

    def __init__(self, keys: Sequence[bytes]) -> None:
        self._keys = keys
        self._ciphers: list[Any] = [None] * len(keys)
        self._blocks = np.arange(LONGEST_STRIPE // BLOCK, dtype=np.uint64)

    def of(self, part: int, run: StripeRun, earlier: int = 0) -> Octets:
        """A row of keystream for each stripe of the run. `earlier` parts hold that many stripes."""
        width = -(-run.length // BLOCK)
        counters = np.empty((run.stripes * width, 2), "<u8")
        counters[:, 0] = part
        np.add(self._blocks[: len(counters)], run.start // BLOCK, out=counters[:, 1])
        stream, size = counters.data.cast("B"), width * BLOCK
        for row in range(run.stripes):
            turn = (earlier + run.first + row) % len(self._keys)
            if self._ciphers[turn] is None:
                self._ciphers[turn] = AES.new(self._keys[turn], AES.MODE_ECB)
            blocks = stream[row * size : (row + 1) * size]
            self._ciphers[turn].encrypt(blocks, output=blocks)
        return counters.view(np.uint8).reshape(run.stripes, size)[:, : run.length]


def common_keystream(outer: bytes) -> Keystream:
    return Keystream([labelled_hash("seal common", outer, size=32)])
