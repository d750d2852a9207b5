"""A recipient's key can change, and its receipts stay its own."""

import pytest

import tracing
import zkcred


def sign(registry, key, copy):
    return tracing.Receipt.sign(key, zkcred.digest(copy), registry.head())


def confirmed(registry, copy, path):
    registry.evidence(registry.trace(copy).case, path)
    return tracing.judge(path, copy, head=registry.head())


def test_a_name_without_a_key_can_get_one_and_sign(registry, release, copies, tmp_path):
    key = zkcred.SecretKey.generate()
    with pytest.raises(zkcred.MalformedInput, match="has no key"):
        registry.file_receipt(sign(registry, key, copies["bob"]))
    registry.rekey("bob", key.public_key)
    assert registry.file_receipt(sign(registry, key, copies["bob"])) == "bob"
    assert zkcred.digest(release.issue("bob")) == zkcred.digest(copies["bob"])
    [accused] = confirmed(registry, copies["bob"], tmp_path / "evidence").accused
    assert (accused.delivery_proved, accused.public_key) == (True, str(key.public_key))
    registry.verify()


def test_a_key_from_after_the_judges_head_proves_no_delivery(registry, copies, tmp_path):
    """It could be the operator's own."""
    key, head = zkcred.SecretKey.generate(), registry.head()
    registry.rekey("bob", key.public_key)
    registry.file_receipt(sign(registry, key, copies["bob"]))
    registry.evidence(registry.trace(copies["bob"]).case, tmp_path / "evidence")
    [accused] = tracing.judge(tmp_path / "evidence", copies["bob"], head=head).accused
    assert not accused.delivery_proved


@pytest.mark.parametrize("filed_first", [True, False])
def test_an_old_receipt_stays_valid_and_the_old_key_signs_no_new_one(
    registry, release, tmp_path, filed_first
):
    old, new = zkcred.SecretKey.generate(), zkcred.SecretKey.generate()
    registry.enroll("frank", old.public_key)
    copy = release.issue("frank")
    receipt = sign(registry, old, copy)
    if filed_first:
        registry.file_receipt(receipt)
    registry.rekey("frank", new.public_key)
    assert registry.file_receipt(receipt) == "frank"
    with pytest.raises(zkcred.InvalidProof):
        registry.file_receipt(sign(registry, old, copy))
    assert registry.recipient_for(old.public_key) is None
    assert registry.recipient_for(new.public_key).name == "frank"
    ruling = confirmed(registry, copy, tmp_path / "evidence")
    assert (ruling.accused[0].delivery_proved, ruling.accused[0].public_key) == (
        True,
        str(old.public_key),
    )
    assert "a new key" in ruling.cautions[0]


def test_a_key_stays_one_recipients(registry):
    key = zkcred.SecretKey.generate().public_key
    registry.rekey("alice", key)
    head = registry.head()
    registry.rekey("alice", key)
    with pytest.raises(zkcred.MalformedInput, match="key of 'alice'"):
        registry.rekey("bob", key)
    assert registry.head() == head
