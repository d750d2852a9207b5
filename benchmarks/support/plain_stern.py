"""A baseline for timing only: the xLPN proof of Jain, Krenn, Pietrzak and Tentes, in plain NumPy.

It is the protocol that ZK-Trace uses: one round at a time, dense products, and permutations and
masks that are sent whole. Its randomness is not fit for secrets.
"""

import hashlib

import numpy as np

from zkcred.arrays import Array
from zkcred.parameters import Parameters

Opening = tuple[bytes, ...]  # a blind, then the values under a commitment
Proof = list[tuple[list[bytes], list[Opening]]]
_OPENED = (0, 1), (0, 2), (1, 2)


def _commit(opening: Opening) -> bytes:
    return hashlib.shake_128(b"".join(opening)).digest(32)


def _pack(bits: Array) -> bytes:
    return np.packbits(bits).tobytes()


def _unpack(data: bytes) -> Array:
    return np.unpackbits(np.frombuffer(data, np.uint8))


def size(proof: Proof) -> int:
    return sum(
        len(b"".join(part)) for commitments, opened in proof for part in (commitments, *opened)
    )


class PlainStern:
    """One credential, y = A s + e with A = [I; B]."""

    def __init__(self, parameters: Parameters) -> None:
        self.p, self.random = parameters, np.random.default_rng(0)
        m, dimension = parameters.samples, parameters.dimension
        below = self.random.integers(2, size=(m - dimension, dimension))
        self.matrix = np.vstack([np.eye(dimension), below]).astype(np.float32)
        self.s, self.e = self._bits(dimension), self.random.permutation(m) < parameters.weight
        self.y = self._times_a(self.s) ^ self.e

    def prove(self, message: bytes) -> Proof:
        rounds = []
        for _ in range(self.p.rounds):
            order = self.random.permutation(self.p.samples).astype(np.uint16)
            v, f = self._bits(self.p.dimension), self._bits(self.p.samples)
            values = (
                (order.tobytes(), _pack(self._times_a(v) ^ f)),
                (_pack(f[order]),),
                (_pack((f ^ self.e)[order]),),
            )
            rounds.append([(self.random.bytes(16), *value) for value in values])
        commitments = [[_commit(opening) for opening in openings] for openings in rounds]
        answers = zip(commitments, rounds, self._trits(message, commitments), strict=True)
        return [(sent, [kept[i] for i in _OPENED[trit]]) for sent, kept, trit in answers]

    def verify(self, message: bytes, proof: Proof) -> bool:
        trits = self._trits(message, [commitments for commitments, _ in proof])
        for (commitments, (first, second)), trit in zip(proof, trits, strict=True):
            if [_commit(first), _commit(second)] != [commitments[i] for i in _OPENED[trit]]:
                return False
            if trit == 2:
                valid = (_unpack(first[1]) ^ _unpack(second[1])).sum() == self.p.weight
            else:
                word = _unpack(first[2]) ^ (self.y if trit else 0)
                word[np.frombuffer(first[1], np.uint16)] ^= _unpack(second[1])
                valid = (self._times_a(word[: self.p.dimension]) == word).all()
            if not valid:
                return False
        return True

    def _bits(self, count: int) -> Array:
        return self.random.integers(2, size=count, dtype=np.uint8)

    def _times_a(self, x: Array) -> Array:
        return np.asarray((self.matrix @ x).astype(np.int32) & 1, np.uint8)

    def _trits(self, message: bytes, commitments: list[list[bytes]]) -> list[int]:
        transcript = _pack(self.y) + message + b"".join(b"".join(each) for each in commitments)
        stream = hashlib.shake_256(transcript).digest(2 * self.p.rounds)
        return [byte % 3 for byte in stream if byte < 255][: self.p.rounds]
