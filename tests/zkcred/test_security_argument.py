"""The steps of spec/credential-security.md, run against the kernels."""

import itertools
import random

import numpy as np
import pytest

from tests.seeds import shifted
from tests.zkcred import reference as ref
from tests.zkcred.subjects import Short, with_length_mended
from zkcred import _proof
from zkcred._kernels import prover


def rewound(short, statement):
    """The kernels' answer to a statement, always from the same first move."""
    shape, network = _proof.kernel_arguments(short.parameters)
    seed, salt, root = short.public_key[1:33], b"s" * 32, b"r" * 32
    opened, _ = prover.commit(shape, network, *map(_proof.words, (seed, short.witness, salt, root)))
    body = prover.respond(shape, opened, _proof.words(statement), _proof.words(salt))
    proof = with_length_mended(b"zkcredP\1\1" + bytes(7) + body.tobytes())
    assert ref.failure(short.p, short.public_key, statement, proof) is None
    return ref.parse(short.p, proof)


def test_three_answers_to_one_commitment_give_the_witness():
    short = Short(40)
    salts, _, trits, sent = zip(*(rewound(short, bytes([n]) * 32) for n in range(3)), strict=True)
    complete = [i for i in range(40) if {each[i] for each in trits} == {0, 1, 2}]
    assert complete
    for i in complete:
        answers = {trits[n][i]: sent[n][i] for n in range(3)}
        round_ = ref.Round(short.p, short.public_key, salts[0], i)
        assert len({round_.commitments(trit, answers[trit]) for trit in range(3)}) == 1
        shuffle_seed, mask_seed = round_.seeds(answers[0]["master"])
        t = ref.number(answers[1]["z"]) ^ round_.v(mask_seed)
        assert t == ref.unsparse(short.p, answers[2]["sparse"])
        assert ref.apply(round_.sigma(shuffle_seed), t) == short.e


def cheat(short, pair, entropy):
    """A proof from the public key alone, ready for two of the three challenges in each round."""
    p, wrong = short.p, 2**short.p.w - 1
    heavy = ref.number(short.public_key[1 + p.h :]) << p.ell  # the right syndrome, the wrong weight
    e = heavy if pair == (0, 1) else wrong
    salt, rounds = ref.first_move(p, short.public_key, e, short.statement, entropy)
    for i, sent in enumerate(rounds):
        sent["sparse"] = sent["sparse"] or ref.sparse(p, wrong)
        if pair == (1, 2):
            round_ = ref.Round(p, short.public_key, salt, i)
            sent["c0"] = round_.c0(sent["shuffle_seed"], ref.number(sent["z"]), True)
    return ref.assemble(p, salt, short.statement, rounds)


@pytest.mark.parametrize("pair", list(itertools.combinations(range(3), 2)))
def test_a_cheat_passes_its_two_challenges_and_never_the_third(pair):
    short, outcomes = Short(2), set()
    for attempt in range(40):
        proof = cheat(short, pair, bytes([attempt]) * 32)
        lucky = set(ref.parse(short.p, proof)[2]) <= set(pair)
        assert short.failure(proof) == (None if lucky else "mismatch")
        outcomes.add(lucky)
    assert outcomes == {True, False}
    whole = Short(331)
    assert whole.failure(cheat(whole, pair, bytes(32))) == "mismatch"


def test_a_simulator_that_picks_the_trits_needs_no_witness():
    short, generator = Short(30), random.Random(shifted(0))
    p, salt, claimed = short.p, generator.randbytes(32), generator.randbytes(32)
    places, _ = ref.layout(p, ref.trits_of(p, salt, claimed))

    def field(name):
        t = sum(1 << position for position in generator.sample(range(p.m), p.w))
        return ref.sparse(p, t) if name == "sparse" else generator.randbytes(p.size(name))

    body = salt + claimed + b"".join(field(name) for _, name in places)
    # Only the last step fails, which is the hash that the simulator programs.
    assert short.failure(with_length_mended(b"zkcredP\1\1" + bytes(7) + body)) == "mismatch"


def test_the_revealed_vectors_are_uniform_wherever_the_witness_has_its_ones():
    short = Short(331)
    shape, network = _proof.kernel_arguments(short.parameters)
    counts, runs = np.zeros(1280), 30
    for run in range(runs):
        inputs = bytes(32), ref.le(2**121 - 1, 160), bytes([run]) * 32, bytes(32)
        t = prover.commit(shape, network, *map(_proof.words, inputs))[0].t
        counts += np.unpackbits(t.view(np.uint8), axis=1).sum(axis=0)
    trials, chance = runs * 331, 121 / 1280
    scores = (counts - trials * chance) / np.sqrt(trials * chance * (1 - chance))
    assert np.abs(scores).max() < 5
    assert np.mean(scores**2) == pytest.approx(1, abs=0.2)


def test_unopened_seeds_are_wiped():
    short = Short(20)
    shape, network = _proof.kernel_arguments(short.parameters)
    zeros = _proof.words(bytes(32))
    opened, _ = prover.commit(shape, network, zeros, _proof.words(short.witness), zeros, zeros)
    assert all(field.any() for field in opened[1:-1])
    prover.respond(shape, opened, zeros, zeros)
    assert not any(field.any() for field in opened[1:-1])
