"""The library, and a second implementation from the spec alone, agree on every vector."""

import io
from functools import cache

import pytest
from blake3 import blake3

from tests.zkcred import reference as credential
from tests.zkcred.seals import reference as ref
from tests.zkcred.seals import vectors
from tests.zkcred.seals.parties import all_parts, pending, written
from tests.zkcred.subjects import drawing, reason
from zkcred import Purpose, SecretKey, seals

PUBLISHED = vectors.load()
ENTROPY = bytes.fromhex(PUBLISHED["entropy"])


@cache
def key(name):
    return SecretKey.parse(credential.key_text("secret", vectors.KEYS[name]))


def sign(signer, body):
    with drawing(ENTROPY):
        digest = credential.hash_(b"seal request", 32, body)
        return key(signer).prove(digest, context=ref.TEXT, purpose=Purpose.SEAL)


@cache
def request(name):
    return vectors.request_of(PUBLISHED["requests"][name], sign)


@cache
def verified():
    return seals.SealRequest.from_bytes(request("valid"))


@cache
def package():
    return written(verified(), vectors.parts_of(PUBLISHED["parts"]), ENTROPY)


def test_both_make_the_published_request(tmp_path):
    registry, release, nonce = (PUBLISHED[field] for field in ("registry", "release", "nonce"))
    with drawing(bytes.fromhex(nonce)):
        made = seals.SealRequest.make(
            key("one"), registry=registry, release=release, records=tmp_path
        )
    assert (made.id.hex(), made.commitment.hex()) == (PUBLISHED["id"], PUBLISHED["commitment"])
    assert made.has_secret(int(PUBLISHED["secret"], 16))
    fields = bytes.fromhex(registry), release.encode(), bytes.fromhex(nonce)
    body = ref.make_body(vectors.KEYS["one"], *fields)
    assert bytes(made).startswith(body)
    assert body + sign("one", body) == request("valid")
    assert ref.encoded(ref.H).hex() == PUBLISHED["H"]


def test_both_make_and_open_the_published_package(tmp_path):
    parts = vectors.parts_of(PUBLISHED["parts"])
    assert ref.make_package(ref.parse_request(request("valid")), ENTROPY, parts) == package()
    assert seals.package_digest(io.BytesIO(package())).hex() == PUBLISHED["digest"]
    ours = all_parts(package(), key("one"), verified(), pending(tmp_path, verified()))
    records = {verified().id: None}
    assert ours == ref.open_package(package(), vectors.KEYS["one"], request("valid"), records)
    assert [blake3(part).hexdigest() for part in ours] == PUBLISHED["opened"]


@pytest.mark.parametrize("name", PUBLISHED["requests"])
def test_both_give_each_request_its_class(name):
    expected = PUBLISHED["requests"][name]["failure"]
    assert reason(seals.SealRequest.from_bytes, request(name)) == expected
    assert ref.failure(ref.verify_request, request(name)) == expected


@pytest.mark.parametrize("name", PUBLISHED["packages"])
def test_both_give_each_package_its_class(name, tmp_path):
    case, records = PUBLISHED["packages"][name], {}
    if record := case["record"]:
        records[verified().id] = None if record == "pending" else bytes.fromhex(record)
        (tmp_path / f"{PUBLISHED['id']}.{record}").touch()
    data = vectors.package_of(case, package())
    ours = reason(all_parts, data, key("one"), verified(), tmp_path)
    theirs = ref.failure(ref.open_package, data, vectors.KEYS["one"], request("valid"), records)
    assert ours == theirs == case["failure"]
    noted = [digest.hex() if digest else "pending" for digest in records.values()]
    assert [path.suffix[1:] for path in tmp_path.iterdir()] == noted


@pytest.mark.parametrize("name", PUBLISHED["evidence"])
def test_both_give_each_piece_of_evidence_its_class(name):
    case = PUBLISHED["evidence"][name]
    data = vectors.evidence_of(case, {each: request(each) for each, _ in case["entries"]})
    recipient = key(case["recipient"]).public_key
    assert reason(seals.verify_public_evidence, data, recipient) == case["failure"]
    assert ref.failure(ref.judge, data, bytes(recipient)) == case["failure"]
