import random
from fractions import Fraction
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from blake3 import blake3
from Crypto.Cipher import AES
from scipy import optimize

import zkcred
from tests.seeds import shifted
from tracing import identity_marks
from tracing.identity_marks import PAPER, Marking
from zkcred import InvalidProof, MalformedInput, UnsupportedModel


@pytest.fixture(scope="module")
def keys():
    with mock.patch("os.urandom", random.Random(shifted(0)).randbytes):
        return [zkcred.SecretKey.generate() for _ in range(5)]


def network(sizes=(701, 515), dtype=np.float32):
    rng = np.random.default_rng(0)
    model = {"conv.weight": rng.normal(size=(4, 3)), "z.bias": rng.normal(size=9)}
    for name, size, mean in zip(("z.weight", "a.weight"), sizes, (1, 0.3), strict=True):
        model[name] = rng.normal(mean, 0.1, size)
    return {name: tensor.astype(dtype) for name, tensor in model.items()}


def bits_by_the_spec(model, public_key, length, centred):
    scales = []
    for name in ("a.weight", "z.weight"):
        layer = [round(Fraction(float(value)) * 2**24) for value in model[name]]
        mean = sum(layer) // len(layer) if centred else 0
        scales += [value - mean for value in layer]
    key = blake3(bytes(public_key), derive_key_context="zkcred v1 identity directions").digest()
    cipher, bits = AES.new(key, AES.MODE_CTR, nonce=b""), []
    for _ in range(length):
        row = int.from_bytes(cipher.encrypt(bytes(-(-len(scales) // 8))), "little")
        bits.append(int(sum(q if row >> s & 1 else -q for s, q in enumerate(scales)) > 0))
    return bits


@pytest.mark.parametrize("marking", [Marking(), PAPER])
def test_bits_are_those_of_the_specification(keys, marking):
    model, key = network((201, 66)), keys[0].public_key
    expected = bits_by_the_spec(model, key, marking.length, marking.centred)
    assert identity_marks.read_bits(model, key, marking).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_imprinted_keys_are_present_and_attributed_and_others_are_not(keys, dtype):
    model = network(dtype=dtype)
    marked = identity_marks.imprint(model, [key.public_key for key in keys[:4]])
    readings = identity_marks.attribute(
        marked, {str(i): key.public_key for i, key in enumerate(keys)}
    )
    outsider = readings.pop("4")
    assert readings == {
        name: identity_marks.IdentityReading(0, True, name, True) for name in "0123"
    }
    assert not outsider.present
    assert not outsider.certain
    assert zkcred.digest(model) == zkcred.digest(network(dtype=dtype))
    assert {name for name in model if not np.array_equal(marked[name], model[name])} == {
        "a.weight",
        "z.weight",
    }
    assert marked["a.weight"].dtype == dtype


def test_imprinting_makes_the_least_change_and_then_none(keys):
    model, key, marking = network((200, 100)), keys[0].public_key, Marking(128)
    marked = identity_marks.imprint(model, [key], marking)
    before, after = (np.concatenate([m["a.weight"], m["z.weight"]]) for m in (model, marked))
    rows = identity_marks.signed_directions(key, [100, 200], marking).astype(float)
    # Lawson and Hanson's least-distance programming, by non-negative least squares.
    system, target = np.vstack([rows.T, 0.1 - rows @ before]), np.eye(301)[-1]
    residual = system @ optimize.nnls(system, target)[0] - target
    least = -residual[:-1] / residual[-1]
    assert np.linalg.norm(after - before - least) < 0.05 * np.linalg.norm(least)
    assert (rows @ after).min() >= 0.089
    assert zkcred.digest(identity_marks.imprint(marked, [key], marking)) == zkcred.digest(marked)


def test_the_combined_check_needs_the_key_the_very_model_and_the_mark(keys):
    owner, outsider = keys[:2]
    model = identity_marks.imprint(network(), [owner.public_key])
    proof = identity_marks.prove(owner, model, context=b"case 1")
    assert identity_marks.verify(owner.public_key, proof, model, context=b"case 1") is None
    with pytest.raises(InvalidProof):
        identity_marks.verify(owner.public_key, proof, model, context=b"case 2")
    changed = model | {"z.bias": model["z.bias"] + 1}  # the same bits, in another model
    with pytest.raises(InvalidProof):
        identity_marks.verify(owner.public_key, proof, changed, context=b"case 1")
    bits = identity_marks.read_bits(model, owner.public_key)
    claim = zkcred.identity.prove(outsider, zkcred.digest(model), bits)  # of the owner's bits
    with pytest.raises(InvalidProof):
        identity_marks.verify(owner.public_key, claim, model)
    with pytest.raises(InvalidProof) as refusal:
        identity_marks.verify(outsider.public_key, identity_marks.prove(outsider, model), model)
    assert refusal.value.reason == "absent"


def test_models_that_cannot_hold_the_marks_are_refused(keys):
    public = [key.public_key for key in keys]
    with pytest.raises(UnsupportedModel, match="this model has 0; use a model with BatchNorm"):
        identity_marks.read_bits({"conv.weight": np.ones((400, 400))}, public[0])
    with pytest.raises(UnsupportedModel, match="5 identity marks need 853"):
        identity_marks.imprint(network((300, 300)), public)
    with pytest.raises(UnsupportedModel, match="do not read back"):
        identity_marks.imprint(
            {"weight": np.ones(900, np.float16)}, public[:1], Marking(margin=1e-6)
        )
    with pytest.raises(MalformedInput, match="not finite"):
        identity_marks.read_bits({"weight": np.full(300, np.nan)}, public[0])
    with pytest.raises(MalformedInput, match="128"):
        Marking(length=64)
