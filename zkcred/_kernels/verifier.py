"""Verification, as one call that runs wholly outside the GIL."""

import numpy as np

from zkcred._kernels.network import Network
from zkcred._kernels.rounds import (
    COMMIT_0,
    COMMIT_1,
    COMMIT_2,
    MASK,
    SHUFFLE,
    Bytes,
    Shape,
    add,
    body_size,
    challenge_for,
    expand_masters,
    expand_matrix,
    openings,
    rounds_by_trit,
    rows,
    transfer,
    workspace,
)
from zkcred._kernels.shuffle import MASK_TYPE, from_lanes, shuffle, to_lanes
from zkcred._kernels.simd import LANES
from zkcred._kernels.sparse import decode
from zkcred._kernels.sponge import Words, absorb, hash_rows
from zkcred._kernels.syndrome import syndrome
from zkcred.jit import kernel

OUTCOMES = None, "challenge", "encoding", "tie", "mismatch"
_VALID, _CHALLENGE, _ENCODING, _TIE, _MISMATCH = range(len(OUTCOMES))


@kernel
def verify(shape: Shape, network: Network, public: Words, statement: Words, body: Bytes) -> int:
    """Return an index into OUTCOMES. `body` is untrusted: its length is checked before any read."""
    size = len(statement)
    if len(body) < 16 * size:
        return _CHALLENGE
    head = body[: len(body) // 8 * 8].view(np.uint64)
    sponge, keys, lanes = workspace(shape, head[:size])
    opened, claimed = openings(shape, size), head[size : 2 * size]
    order, ends = rounds_by_trit(sponge, claimed, shape.rounds)
    words, length = body_size(shape, size, ends)
    if len(body) != length:
        return _CHALLENGE
    transfer(opened, order, ends, head[2 * size : words], np.False_)
    commitments, _, shuffle_seeds, mask_seeds, blinds, z, t, nothing = opened
    if not decode(body[8 * words :], order[ends[1] : ends[2]], shape.weight, t):
        return _ENCODING

    shuffled, masked, blinded = order[: ends[1]], order[ends[0] : ends[2]], order[ends[1] :]
    expand_masters(sponge, order[ends[0] : ends[1]], opened)
    hash_rows(sponge, MASK, masked, mask_seeds, nothing, z)
    add(t.ravel(), z.ravel())  # z is now v for challenge 0, and v + t for the others

    matrix = expand_matrix(shape, sponge, public[:size])
    syndromes, no_swaps = rows(shape.rounds, matrix.shape[1]), np.empty(0, MASK_TYPE)
    for first in range(0, len(shuffled), LANES):
        batch = shuffled[first : first + LANES]
        to_lanes(z, batch, lanes)
        absorb(sponge, SHUFFLE, batch, shuffle_seeds, nothing)
        if shuffle(sponge, network, keys, lanes, no_swaps) & (1 << len(batch)) - 1:
            return _TIE
        from_lanes(syndrome(matrix, lanes), batch, syndromes)
    for i in order[: ends[0]]:
        add(public[size:], syndromes[i])

    hash_rows(sponge, COMMIT_0, shuffled, shuffle_seeds, syndromes, commitments[0])
    hash_rows(sponge, COMMIT_1, masked, mask_seeds, nothing, commitments[1])
    hash_rows(sponge, COMMIT_2, blinded, blinds, z, commitments[2])
    challenge = challenge_for(sponge, statement, opened)
    for word in range(size):
        if challenge[word] != claimed[word]:
            return _MISMATCH
    return _VALID
