"""The random linear code that spells a secret over 4,096 segments, and its soft decoder.

A secret or a parity set is a Python integer, whose bit i stands for bit i of the secret.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from zkcred._hashing import labelled_hash

SECRET_BITS = 252
SEGMENTS = 4096

_SET_BYTES = 32
_WINDOW, _WINDOWS = 22, 8  # a window lets some tens of wrong secrets through
_GUESSED_BITS = 12  # the least sure, for which every value is tried


def parity_sets(request_id: bytes) -> list[int]:
    stream = labelled_hash("seal parities", request_id, size=SEGMENTS * _SET_BYTES)
    return [
        int.from_bytes(stream[start : start + _SET_BYTES], "little") % (1 << SECRET_BITS)
        for start in range(0, len(stream), _SET_BYTES)
    ]


def codeword(sets: Sequence[int], secret: int) -> list[int]:
    """Each segment's bit."""
    return [(members & secret).bit_count() % 2 for members in sets]


def bit_matrix(numbers: Sequence[int]) -> NDArray[np.uint8]:
    """Row n holds the bits of the n-th secret or parity set."""
    packed = b"".join(number.to_bytes(_SET_BYTES, "little") for number in numbers)
    rows = np.frombuffer(packed, np.uint8).reshape(-1, _SET_BYTES)
    return np.unpackbits(rows, axis=1, count=SECRET_BITS, bitorder="little")


def likely_secrets(sets: Sequence[int], scores: NDArray[np.float64]) -> Iterator[int]:
    """Secrets that fit the scores, by ordered statistics decoding (Fossorier and Lin, 1995).

    A score is positive for version 1, and larger the surer that is.
    """
    surest = [int(j) for j in np.argsort(-np.abs(scores), kind="stable") if scores[j]]
    chosen, changes, free = _independent(sets, surest)
    if len(free) > _GUESSED_BITS:
        return
    secret = 0
    for segment, change in zip(chosen, changes, strict=True):
        if scores[segment] > 0:
            secret ^= change
    yield secret
    used = set(chosen)
    rest = [segment for segment in surest if segment not in used]
    yield _best(sets, scores, sorted(_neighbours(sets, scores, secret, changes, rest)))
    # Colluders can pick their segments so that some bits of a secret show in none of them.
    tried = [secret]
    for change in reversed([*changes, *free][-_GUESSED_BITS:]):
        more = [each ^ change for each in tried]
        yield from more
        tried += more


def _independent(sets: Sequence[int], order: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The first segments in `order` that are independent, and two lists of changes to a secret.

    The n-th change of the first list flips the n-th of those segments, and no other of them. The
    changes of the second list flip none.
    """
    chosen: list[int] = []
    changes: list[int] = []
    free = [1 << bit for bit in range(SECRET_BITS)]
    for segment in order:
        flips = codeword(free, sets[segment])
        if 1 not in flips:
            continue
        pivot = free.pop(flips.index(1))
        free = _keeping(sets[segment], free, pivot)
        changes = [*_keeping(sets[segment], changes, pivot), pivot]
        chosen.append(segment)
        if not free:
            break
    return chosen, changes, free


def _keeping(members: int, changes: list[int], pivot: int) -> list[int]:
    """The changes, mended by `pivot` so that none flips the segment with this parity set."""
    flips = codeword(changes, members)
    return [each ^ pivot if flip else each for each, flip in zip(changes, flips, strict=True)]


def _neighbours(
    sets: Sequence[int],
    scores: NDArray[np.float64],
    secret: int,
    changes: list[int],
    rest: list[int],
) -> set[int]:
    """Secrets within four `changes` that fit every segment of some window of the `rest`.

    Two changes from each side meet in the middle, as in Stern's information set decoding.
    """
    singles = np.array([0, *changes], object)
    first, second = np.triu_indices(len(singles))
    moves, found = singles[first] ^ singles[second], {secret}
    for start in range(0, min(len(rest), _WINDOW * _WINDOWS), _WINDOW):
        window = rest[start : start + _WINDOW]
        tested, places = [sets[segment] for segment in window], 1 << np.arange(len(window))
        wrong = (np.array(codeword(tested, secret)) ^ (scores[window] > 0)) @ places
        flipped = np.array([codeword(tested, change) for change in singles]) @ places
        effects = flipped[first] ^ flipped[second]
        _, left, right = np.intersect1d(effects, effects ^ wrong, return_indices=True)
        found.update(moves[left] ^ moves[right] ^ secret)
    return found


def _best(sets: Sequence[int], scores: NDArray[np.float64], candidates: list[int]) -> int:
    """The candidate whose codeword agrees best with the scores."""
    counts = bit_matrix(candidates).astype(np.float32) @ bit_matrix(sets).T.astype(np.float32)
    bits = counts.astype(np.uint8) % 2
    return candidates[int((bits @ scores).argmax())]
