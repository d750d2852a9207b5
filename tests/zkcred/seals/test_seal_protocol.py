"""What each party to a seal can and cannot do, on plain bytes."""

import io
import subprocess
import sys

import numpy as np
import pytest

from tests.zkcred.seals import reference as ref
from tests.zkcred.seals.parties import (
    PARTS,
    SHORTEST,
    all_parts,
    evidence,
    honest,
    package,
    pending,
    secret_of,
    written,
)
from tests.zkcred.subjects import reason, secret_key
from zkcred import InvalidProof, MalformedInput, seals
from zkcred.seals import transfer
from zkcred.seals.curve import decode_point
from zkcred.seals.request import own_secrets
from zkcred.seals.segments import codeword, parity_sets


@pytest.fixture
def records(tmp_path):
    return pending(tmp_path, honest())


def opened(data, records, request=None, number=0):
    return all_parts(data, secret_key(number), request or honest(), records)


def is_pending(records):
    return [path.suffix for path in records.iterdir()] == [".pending"]


def signs():
    return 2.0 * np.array(codeword(parity_sets(honest().id), secret_of(honest()))) - 1


def spoiling(monkeypatch, start, entropy=bytes(32)):
    """A package whose maker changed one byte of the transfer, and then tagged it correctly."""
    offered = transfer.offer(honest(), entropy)
    message = bytearray(offered.message)
    message[start - 40] ^= 1
    spoiled = transfer.Offer(bytes(message), offered.outer, offered.keys)
    monkeypatch.setattr("zkcred.seals.package.offer", lambda *_: spoiled)
    return written(honest(), [SHORTEST])


def test_the_opened_copy_spells_the_secret_and_so_proves_its_own_leak(records):
    parts = opened(package(), records)
    assert parts[0] == PARTS[0]
    scores = np.where(np.frombuffer(parts[1], "S1")[::16] == b"1", 1, -1)
    proof = seals.public_evidence([seals.Disclosure(honest(), honest().find_secret(scores))])
    [shown] = seals.verify_public_evidence(proof, secret_key().public_key)
    assert shown.request == honest()
    assert len(proof) < 64_000


def test_each_request_has_a_secret_of_its_own():
    assert (secret_of(honest()) ^ secret_of(honest(nonce=1))).bit_count() > 70


def test_a_recipient_gets_one_key_of_each_segment_and_none_with_one_wrong_point():
    (secret, blinds), offered = own_secrets(secret_key(), honest()), transfer.offer(honest(), b"")
    public, every_key = decode_point(offered.message[:33]), {*offered.keys[0], *offered.keys[1]}
    choice = transfer.choose(honest(), secret, blinds, public, offered.message)
    assert choice.keys == [offered.keys[bit][j] for j, bit in enumerate(choice.bits)]
    assert len(every_key) == 2 * seals.SEGMENTS
    # Half of the segments do not depend on this bit, and the outer key locks them all the same.
    cheating = transfer.choose(honest(), secret ^ 1, blinds, public, offered.message)
    assert every_key.isdisjoint(cheating.keys)


def test_damage_to_either_version_is_seen_and_the_same_package_opens_afterwards(records):
    assert reason(opened, package()[:-100] + bytes(100), records) == "damaged"
    assert is_pending(records)
    for version in (0, 1):
        damaged = bytearray(package())
        damaged[ref.PARTS + len(PARTS[0]) + 16 * version] ^= 1
        assert reason(opened, damaged, records) == "damaged"
    assert opened(package(), records) == opened(package(), records)


def test_a_file_that_changes_once_it_is_checked_asks_nothing_of_the_secret(records):
    file = io.BytesIO(package())
    parts = seals.open_package(file, secret_key(), honest(), records)
    file.getbuffer()[: ref.PARTS] = bytes(ref.PARTS)
    assert bytes(parts.read(0)) == PARTS[0]
    file.getbuffer()[ref.PARTS + 100] ^= 1
    assert reason(parts.read, 1) == "damaged"


def test_a_spoiled_package_tells_one_bit_and_no_second_one_is_opened(tmp_path, monkeypatch):
    good, messages = package(), set()
    for segment in (0, 4095):
        check = ref.CHECKS + 8 * (2 * segment + int(signs()[segment] > 0))
        records, spoiled = pending(tmp_path / str(segment), honest()), spoiling(monkeypatch, check)
        assert reason(opened, spoiled[:-1] + bytes([spoiled[-1] ^ 1]), records) == "damaged"
        with pytest.raises(InvalidProof) as refusal:
            opened(spoiled, records)
        assert refusal.value.reason == "spoiled"
        messages.add(str(refusal.value))
        assert reason(opened, good, records) == "second"
    assert len(messages) == 1


def test_a_package_that_opened_bars_every_other_even_if_a_backup_is_copied_back(records):
    opened(package(), records)
    other = written(honest(), [SHORTEST], None)
    assert reason(opened, other, records) == "second"
    assert reason(opened, other, pending(records, honest())) == "second"


def test_a_package_is_not_replayed_to_another_request_or_key(records):
    assert reason(opened, package(), records, honest(nonce=1)) == "request"
    assert reason(opened, package(), records, number=1) == "recipient"
    assert is_pending(records)


def test_nothing_opens_without_the_requests_record(tmp_path):
    assert reason(opened, package(), tmp_path) == "unknown"
    assert reason(opened, package(), tmp_path / "lost") == "unknown"


def test_links_to_a_key_share_its_records(tmp_path):
    (tmp_path / "link.key").symlink_to(tmp_path / "alice.key")
    assert seals.records_beside(tmp_path / "link.key") == tmp_path.resolve() / "alice.requests"


def test_the_secret_is_found_though_its_owner_withheld_all_that_shows_some_of_its_bits():
    sets, rng = parity_sets(honest().id), np.random.default_rng(0)
    given = np.array([members % 8 == 0 for members in sets])
    scores = np.where(given, 10 * signs(), rng.normal(size=seals.SEGMENTS))
    assert honest().find_secret(scores) == ref.big(secret_of(honest()))


@pytest.mark.parametrize("wrong", [0, 1, 4])
def test_the_secret_is_found_though_some_of_the_surest_segments_lie(wrong):
    scores = signs() * np.random.default_rng(0).uniform(1, 2, seals.SEGMENTS)
    scores[:wrong] *= -10
    assert honest().find_secret(scores) == ref.big(secret_of(honest()))


def test_the_secret_is_found_in_noise_and_from_few_segments_and_never_invented():
    noise, secret = np.random.default_rng(0).normal(size=seals.SEGMENTS), secret_of(honest())
    assert honest().find_secret(1.3 * signs() + noise) == ref.big(secret)
    assert honest().find_secret(signs() * (np.arange(seals.SEGMENTS) < 250)) == ref.big(secret)
    assert honest().find_secret(signs() * (np.arange(seals.SEGMENTS) < 200)) is None
    assert honest().find_secret(noise) is None
    assert honest().find_secret(0 * noise) is None


def test_changed_evidence_never_verifies():
    """Every byte outside the points and the signature, and a sample of those. `fuzz` tries all."""
    data, key = evidence(), secret_key().public_key
    signature = 16 + len(ref.parse_request(bytes(honest())).body)
    sample = np.random.default_rng(0).integers(len(data), size=300).tolist()
    for at in [*range(240), *range(signature - 96, signature + 80), *sample, -32, -1]:
        changed = bytearray(data)
        changed[at] ^= 1 << at % 8
        assert reason(seals.verify_public_evidence, changed, key), at
        assert reason(seals.verify_public_evidence, data[:at], key) == "format"


@pytest.mark.parametrize(
    ("call", "remedy"),
    [
        (lambda: honest(registry="v1"), "64 hex digits"),
        (lambda: honest(release=""), "ask the operator"),
        (lambda: honest(release="\ud800"), "ask the operator"),
        (lambda: written(honest(), entropy=b"short"), "32 random bytes"),
        (lambda: written(honest(), [(b"ab", b"a", 16)]), "one length"),
        (lambda: written(honest(), [(b"a", b"b", 24)]), "multiple of 16"),
        (lambda: written(honest(), [b"nothing sealed"]), "512 to"),
        (lambda: honest().find_secret([1.0]), "4,096 finite scores"),
        (lambda: seals.public_evidence([]), "1 to 1,024"),
        (lambda: seals.public_evidence([seals.Disclosure(honest(), ref.big(1))]), "find_secret"),
    ],
)
def test_misuse_names_its_remedy(call, remedy):
    with pytest.raises(MalformedInput, match=remedy):
        call()


def test_the_protocol_imports_nothing_else_of_the_project():
    code = "import sys, zkcred.seals; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert b"zkcred" in loaded.split()
    assert not {b"tracing", b"ml_adapters", b"msgspec", b"scipy", b"torch"} & set(loaded.split())
