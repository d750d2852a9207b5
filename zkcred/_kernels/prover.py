"""Key expansion, and the prover's two moves. Scratch memory is zeroed before it is freed."""

import numpy as np

from zkcred._kernels.network import Network
from zkcred._kernels.rounds import (
    BLIND,
    COMMIT_0,
    COMMIT_1,
    COMMIT_2,
    MASK,
    MASTER,
    SHUFFLE,
    WITNESS,
    Bytes,
    Openings,
    Shape,
    add,
    body_size,
    challenge_for,
    expand_masters,
    expand_matrix,
    openings,
    repeat,
    rounds_by_trit,
    rows,
    transfer,
    workspace,
)
from zkcred._kernels.shuffle import (
    BATCHES,
    GROUP,
    MASK_TYPE,
    from_lanes,
    planes_to_lanes,
    shuffle,
    swap_records,
    to_lanes,
    unshuffle,
)
from zkcred._kernels.simd import LANES, wipe
from zkcred._kernels.sparse import encode
from zkcred._kernels.sponge import Words, absorb, hash_rows
from zkcred._kernels.syndrome import syndrome
from zkcred.jit import kernel


@kernel
def generate(
    shape: Shape, network: Network, matrix_seed: Words, seed: Words
) -> tuple[Words, Words]:
    """Return e = sigma(1^w 0^(m - w)) from the first attempt without a tie, and H e."""
    sponge, keys, lanes = workspace(shape, matrix_seed)
    matrix, first = expand_matrix(shape, sponge, matrix_seed), np.arange(1)
    attempt, tied = np.zeros((1, 1), np.uint64), True
    while tied:
        wipe(lanes)
        for position in range(shape.weight):
            lanes[position >> 5, 0] |= 1 << (position & 31)
        absorb(sponge, WITNESS, first, seed.reshape(1, -1), attempt)
        tied = bool(shuffle(sponge, network, keys, lanes, np.empty(0, MASK_TYPE)) & 1)
        attempt[0, 0] += np.uint64(1)
    witness, public = rows(len(first), shape.samples // 64), rows(len(first), matrix.shape[1])
    from_lanes(lanes, first, witness)
    from_lanes(syndrome(matrix, lanes), first, public)
    wipe(sponge.state, keys, lanes)
    return witness[0], public[0]


@kernel
def commit(
    shape: Shape, network: Network, matrix_seed: Words, witness: Words, salt: Words, root: Words
) -> tuple[Openings, int]:
    """Return the first move, and how many batches had a tie and were drawn again.

    The time depends on that count alone, which tells of discarded seeds and never of the witness.
    """
    sponge, keys, lanes = workspace(shape, salt)
    matrix, opened = expand_matrix(shape, sponge, matrix_seed), openings(shape, len(salt))
    commitments, masters, shuffle_seeds, mask_seeds, blinds, z, t, nothing = opened
    rounds, roots = np.arange(shape.rounds), repeat(root, shape.rounds)
    attempts, redrawn = np.zeros((shape.rounds, 1), np.uint64), 0
    syndromes = rows(shape.rounds, matrix.shape[1])
    swaps = swap_records(network)
    planes = np.empty((len(keys), BATCHES), MASK_TYPE)
    for start in range(0, shape.rounds, GROUP):
        group = rounds[start : start + GROUP]
        for first in range(0, len(group), LANES):
            batch, tied = group[first : first + LANES], 1
            while tied:
                hash_rows(sponge, MASTER, batch, roots, attempts, masters)
                expand_masters(sponge, batch, opened)
                hash_rows(sponge, MASK, batch, mask_seeds, nothing, z)
                to_lanes(z, batch, lanes)
                absorb(sponge, SHUFFLE, batch, shuffle_seeds, nothing)
                tied = shuffle(sponge, network, keys, lanes, swaps[first // LANES])
                tied &= (1 << len(batch)) - 1
                redrawn += tied != 0
                for lane in range(len(batch)):
                    attempts[batch[lane], 0] += np.uint64(tied >> lane & 1)
            from_lanes(syndrome(matrix, lanes), batch, syndromes)
        unshuffle(network, swaps, witness, planes)
        for first in range(0, len(group), LANES):
            planes_to_lanes(planes, first // LANES, len(lanes), lanes)
            from_lanes(lanes, group[first : first + LANES], t)
    add(t.ravel(), z.ravel())
    hash_rows(sponge, BLIND, rounds, roots, nothing, blinds)
    hash_rows(sponge, COMMIT_0, rounds, shuffle_seeds, syndromes, commitments[0])
    hash_rows(sponge, COMMIT_1, rounds, mask_seeds, nothing, commitments[1])
    hash_rows(sponge, COMMIT_2, rounds, blinds, z, commitments[2])
    wipe(sponge.state, keys, lanes, swaps, planes, roots, syndromes)
    return opened, redrawn


@kernel
def respond(shape: Shape, opened: Openings, statement: Words, salt: Words) -> Bytes:
    """Derive the challenges and write the proof's body. Branches only on what that makes public."""
    sponge = workspace(shape, salt)[0]
    challenge = challenge_for(sponge, statement, opened)
    order, ends = rounds_by_trit(sponge, challenge, shape.rounds)
    words, size = body_size(shape, len(salt), ends)
    body = np.zeros(size, np.uint8)
    head = body[: 8 * words].view(np.uint64)
    add(salt, head)
    add(challenge, head[len(salt) :])
    transfer(opened, order, ends, head[2 * len(salt) :], np.True_)
    encode(opened.t, order[ends[1] : ends[2]], shape.weight, body[8 * words :])
    wipe(opened.masters, opened.shuffle_seeds, opened.mask_seeds, opened.blinds, opened.z, opened.t)
    return body
