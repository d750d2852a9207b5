import random

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import zkcred
from tests.seeds import shifted
from tests.zkcred import reference as ref
from tests.zkcred.subjects import (
    DIGEST,
    Short,
    corruptions,
    drawing,
    reason,
    secret_key,
    with_length_mended,
)
from zkcred import Claim, Purpose

FIELDS = {
    "key": st.builds(secret_key, st.integers(0, 2**256 - 1), st.sampled_from([1, 5])),
    "digest": st.binary(min_size=32, max_size=32),
    "context": st.binary(max_size=300),
    "purpose": st.sampled_from(Purpose),
}
statements = st.fixed_dictionaries(FIELDS)


def prove(key, digest, **options):
    return key.prove(digest, **options)


def verify(proof, key, digest, **options):
    return reason(key.public_key.verify, proof, digest, **options)


@given(statements)
def test_an_honest_proof_verifies(statement):
    assert verify(prove(**statement), **statement) is None


@pytest.mark.parametrize("field", FIELDS)
@settings(max_examples=30)
@given(statements, st.data())
def test_a_proof_is_bound_to_each_part_of_its_statement(field, statement, data):
    other = data.draw(FIELDS[field])
    assume(other != statement[field])
    assert verify(prove(**statement), **statement | {field: other}) in ("mismatch", "category")


@pytest.mark.parametrize("category", [1, 5])
@pytest.mark.parametrize("rounds", [1, 15, 16, 17, 128, 129])
def test_the_kernels_equal_the_reference_at_the_edges_of_batches_and_groups(rounds, category):
    short = Short(rounds, category)
    salt, sent = ref.first_move(short.p, short.public_key, short.e, short.statement, bytes(32))
    proof = ref.assemble(short.p, salt, short.statement, sent)
    assert short.prove(bytes(32)) == proof
    assert short.failure(proof) is None


def test_no_changed_added_or_removed_byte_verifies():
    short = Short(9)
    proof = short.prove(bytes(32))
    assert set(ref.parse(short.p, proof)[2]) == {0, 1, 2}
    assert short.failure(proof) is None
    assert all(map(short.failure, corruptions(proof)))


def test_no_changed_byte_of_a_whole_proof_verifies():
    key, generator = secret_key(), random.Random(shifted(0))
    proof = key.prove(DIGEST)
    for at in [*range(0, len(proof), 31), len(proof) - 1]:
        changed = proof[:at] + bytes([proof[at] ^ generator.randrange(1, 256)]) + proof[at + 1 :]
        assert verify(changed, key, DIGEST)


@given(st.integers(0, 1500), st.integers(0, 90), st.binary(max_size=90))
def test_the_kernels_and_the_reference_agree_on_spliced_proofs(at, remove, insert):
    short = Short(9)
    proof = short.prove(bytes(32))
    at = len(proof) - at % len(proof)
    for removed in (remove, len(insert)):
        spliced = with_length_mended(proof[:at] + insert + proof[at + removed :])
        expected = ref.failure(short.p, short.public_key, short.statement, spliced)
        assert short.failure(spliced) == expected


def test_the_mean_proof_is_as_long_as_the_spec_says():
    short = Short(331)
    sizes = [len(short.prove(ref.le(count, 32))) for count in range(400)]
    assert sum(sizes) / len(sizes) == pytest.approx(46_089, abs=250)


@drawing(bytes(32))
def test_a_repeating_generator_never_repeats_a_commitment_across_statements():
    key = secret_key()
    proofs = [
        key.prove(DIGEST),
        key.prove(bytes(32)),
        key.prove(DIGEST, context=b"x"),
        key.prove(DIGEST, purpose=Purpose.LOGIN),
        secret_key(1).prove(DIGEST),
    ]
    fields = [x for p in proofs for sent in ref.parse(ref.SETS[1], p)[3] for x in sent.values()]
    assert len(set(fields)) == len(fields)
    assert key.prove(DIGEST) == proofs[0]


def test_misuse_is_told_apart_from_forgery():
    key = secret_key()
    proof = key.prove(DIGEST)
    with pytest.raises(zkcred.MalformedInput, match="32 bytes"):
        key.public_key.verify(proof, DIGEST.hex().encode())
    for options in ({"context": "text"}, {"context": 7}, {"purpose": "model"}):
        with pytest.raises(TypeError):
            key.prove(DIGEST, **options)
    assert key.public_key.verify(memoryview(proof), bytearray(DIGEST)) is None


@pytest.mark.parametrize("threads", [None, 1, 3, 64])
def test_a_batch_names_exactly_its_bad_proofs(threads):
    keys = [secret_key(n % 3, 5 if n == 4 else 1) for n in range(20)]
    proofs = [key.prove(DIGEST, context=bytes([n])) for n, key in enumerate(keys)]

    def claims():
        return (Claim(keys[n].public_key, proofs[n], DIGEST, bytes([n])) for n in range(20))

    assert zkcred.verify_all(claims(), threads=threads) is None
    proofs[0], proofs[19] = proofs[3], b""
    with pytest.raises(zkcred.InvalidProof, match="2 of the proofs") as caught:
        zkcred.verify_all(claims(), threads=threads)
    reasons = {index: error.reason for index, error in caught.value.failures.items()}
    assert reasons == {0: "mismatch", 19: "format"}


def test_misuse_in_any_thread_of_a_batch_is_raised():
    key = secret_key()
    good = Claim(key.public_key, key.prove(DIGEST), DIGEST)
    for place in range(8):
        claims = [good] * place + [Claim(key.public_key, good.proof, b"short")] + [good] * 8
        with pytest.raises(zkcred.MalformedInput):
            zkcred.verify_all(claims, threads=4)
    assert zkcred.verify_all([]) is None
