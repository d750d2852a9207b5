"""A registry that has lost history certifies nobody until it is reconciled."""

import shutil
import zipfile
from pathlib import Path

import pytest

import tracing
import zkcred
from tests.registries import names, retrained, small_model, snapshot
from tracing import attacks
from tracing.federation import FedAdam
from tracing.registry import backups
from tracing.registry.bookmark import FOLDER_VARIABLE


@pytest.fixture
def backup(registry, release, tmp_path):
    registry.backup(tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


@pytest.fixture(params=["copied back", "restored", "restored on a new machine"])
def go_back(request, registry, release, backup, tmp_path, monkeypatch):
    """Call it to get the registry as it was just after the release of v1."""
    copy = shutil.copytree(registry.path, tmp_path / "copy")

    def older():
        if request.param == "copied back":
            shutil.rmtree(registry.path)
            return tracing.Registry.open(shutil.copytree(copy, registry.path))
        if request.param == "restored on a new machine":
            monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "new machine"))
        return tracing.Registry.restore(backup, tmp_path / "restored", head=registry.head())

    older.remembers = request.param != "restored on a new machine"
    return older


def test_an_up_to_date_backup_is_the_same_registry_and_leaves_the_original_alone(
    registry, base, copies, tmp_path
):
    federation = tracing.Federation.create(registry, base, name="run")
    federation.fold({"bob": retrained(federation.dispatch("bob"))})
    finding = registry.trace(copies["alice"])
    head = registry.backup(tmp_path / "backup")
    (tmp_path / "new").mkdir()
    restored = tracing.Registry.restore(tmp_path / "backup", tmp_path / "new", head=head)
    assert (restored.status(), restored.finding(finding.case)) == (registry.status(), finding)
    assert tracing.Federation.open(restored, "run").round == 2
    for path in (tmp_path / "backup", restored.path, *restored.path.rglob("*")):
        assert path.stat().st_mode & 0o077 == 0
    assert names(registry.trace(copies["bob"]).accused) == ["bob"]


def test_a_forgotten_declaration_certifies_nobody(registry, release, go_back):
    model = retrained(release.issue("alice"))
    leak = registry.release(model, name="v2", trained_on="v1").issue("bob")
    restored = go_back()
    assert restored.status().rolled_back
    assert restored.trace(leak).accused == ()
    # This machine remembers the declaration, even if the operator does not.
    restored.reconcile(keep=["v1"] if go_back.remembers else [], spent="1e-6")
    restored.get_release("v1").issue("alice")
    assert restored.trace(leak).verdict == "uncertified-lead"


def test_a_forgotten_copy_is_a_lead_until_it_is_issued_again(release, go_back, tmp_path):
    leak = release.issue("alice")
    restored = go_back()
    finding = restored.trace(leak)
    assert (finding.accused, names(finding.leads)) == ((), ["alice"])
    assert "lost in a rollback" in finding.leads[0].reason
    assert restored.reconcile(keep="v1", spent=0) == []
    restored.get_release("v1").issue("alice")
    finding = restored.trace(leak)
    assert names(finding.accused) == ["alice"]
    restored.evidence(finding.case, tmp_path / "evidence")
    ruling = tracing.judge(tmp_path / "evidence", leak, head=restored.head())
    assert "once rolled back" in ruling.cautions[0]


def test_a_copy_leads_to_its_recipient_where_no_rollback_can_be_seen(
    registry, release, tmp_path, monkeypatch
):
    backup, leak = shutil.copytree(registry.path, tmp_path / "backup"), release.issue("alice")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "new machine"))
    assert names(tracing.Registry.open(backup).trace(leak).leads) == ["alice"]


@pytest.mark.parametrize("with_keys", [False, True])
def test_one_row_is_never_two_peoples(registry, release, go_back, with_keys):
    first, second = (zkcred.SecretKey.generate().public_key if with_keys else None for _ in "12")
    registry.enroll("customer-3", first)
    leak = release.issue("customer-3")
    restored = go_back()
    restored.reconcile(keep="v1", spent=0)
    restored.enroll("customer-3", second)
    assert zkcred.digest(restored.get_release("v1").issue("customer-3")) != zkcred.digest(leak)
    assert restored.trace(leak).verdict == "no-certified-evidence"


def test_a_lost_release_and_recipient_can_be_made_again(registry, go_back):
    key, model = zkcred.SecretKey.generate().public_key, small_model(1)
    registry.enroll("frank", key)
    leak = registry.release(model, name="v2").issue("frank")
    restored = go_back()
    restored.enroll("frank", key)
    remade = restored.release(model, name="v2")
    assert restored.reconcile(keep="v2", spent=0) == ["v1"]
    remade.issue("frank")
    assert names(restored.trace(leak).accused) == ["frank"]


def test_a_release_that_is_made_again_with_another_code_shares_no_bits(registry, go_back):
    """They would have other ids, and so escape what is remembered against them."""
    lost = registry.release(small_model(1), name="v2", capacity=24, colluders=3)
    remade = go_back().release(small_model(1), name="v2", colluders=3)
    assert lost.carrier_key("spread") != remade.carrier_key("spread")


def test_a_release_after_reconciling_shares_no_key_with_a_lost_one(registry, go_back):
    leak = registry.release(small_model(1), name="v2").issue("alice")
    restored = go_back()
    restored.reconcile(spent=0)
    restored.release(small_model(1), name="v2").issue("alice")
    assert restored.trace(leak).verdict == "no-certified-evidence"


def test_a_base_from_a_lost_releases_copy_is_found_out_when_that_is_made_again(registry, go_back):
    model = retrained(registry.release(small_model(1), name="v2").issue("alice"))
    restored = go_back()
    restored.release(model, name="v3")
    remade = restored.release(small_model(1), name="v2")
    restored.reconcile(keep=["v2", "v3"], spent=0)
    remade.issue("alice")
    assert names(restored.trace(restored.get_release("v3").issue("bob")).accused) == ["bob"]


def test_the_budget_that_lost_cases_took_stays_spent(registry, copies, go_back):
    registry.trace(copies["alice"], budget="3e-4")
    restored = go_back()
    if not go_back.remembers:
        with pytest.raises(zkcred.MalformedInput, match="give --spent"):
            restored.reconcile()
    restored.reconcile(spent=None if go_back.remembers else "3e-4")
    assert (restored.status().spent, restored.budget_left()) == ("3e-4", "7e-4")


def test_a_bookmark_is_not_believed_over_a_head_from_another_machine(
    registry, backup, bookmarks, tmp_path, monkeypatch
):
    registry.enroll("frank")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "new machine"))
    registry.revoke("bob")
    monkeypatch.setenv(FOLDER_VARIABLE, str(bookmarks))
    restored = tracing.Registry.restore(backup, tmp_path / "restored", head=registry.head())
    with pytest.raises(zkcred.MalformedInput, match="forgotten a revocation"):
        restored.get_release("v1").issue("bob")
    with pytest.raises(zkcred.MalformedInput, match="give --spent"):
        restored.reconcile(keep="v1")


@pytest.mark.parametrize("demoted", [False, True])
def test_a_registry_that_was_reconciled_elsewhere_takes_up_its_old_bookmark(
    registry, backup, bookmarks, tmp_path, monkeypatch, demoted
):
    registry.enroll("frank")
    if demoted:
        registry.demote("v1", "bob")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "new machine"))
    restored = tracing.Registry.restore(backup, tmp_path / "restored", head=registry.head())
    restored.reconcile(keep="v1", spent=0)
    monkeypatch.setenv(FOLDER_VARIABLE, str(bookmarks))
    assert restored.status().rolled_back == demoted
    older = shutil.copytree(restored.path, tmp_path / "older")
    restored.get_release("v1").issue("alice")
    assert tracing.Registry.open(older).status().rolled_back


def test_a_forgotten_revocation_stops_all_copies(registry, go_back):
    registry.revoke("bob")
    with pytest.raises(zkcred.MalformedInput, match="forgotten a revocation"):
        go_back().get_release("v1").issue("bob")


def test_a_stored_case_is_withdrawn_by_a_rollback_unless_its_release_is_kept(
    registry, copies, tmp_path
):
    case = registry.trace(copies["alice"]).case
    registry.backup(tmp_path / "backup")
    registry.enroll("frank")
    for folder, keep, accused in (("kept", ["v1"], ["alice"]), ("given up", [], [])):
        restored = tracing.Registry.restore(
            tmp_path / "backup", tmp_path / folder, head=registry.head()
        )
        assert restored.finding(case).accused == ()
        with pytest.raises(zkcred.MalformedInput, match="rolled back"):
            restored.evidence(case, tmp_path / "evidence")
        restored.reconcile(keep=keep, spent="1e-6")
        assert names(restored.finding(case).accused) == accused


def test_a_look_into_a_backup_harms_the_original_only_if_it_raises_a_doubt(
    registry, release, tmp_path
):
    backup = tracing.Registry.open(shutil.copytree(registry.path, tmp_path / "backup"))
    alice, bob = release.issue("alice"), release.issue("bob")
    backup.trace(alice)
    assert names(registry.trace(alice).accused) == ["alice"]
    backup.demote("v1", "bob")
    registry.reconcile(keep="v1")
    assert names(registry.trace(attacks.average([alice, bob])).accused) == ["alice"]


def test_the_judge_rejects_a_rollback_that_only_the_latest_head_shows(
    registry, copies, tmp_path, monkeypatch
):
    backup, model = shutil.copytree(registry.path, tmp_path / "backup"), retrained(copies["alice"])
    leak = registry.release(model, name="v2", trained_on="v1").issue("bob")
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "new machine"))
    unaware = tracing.Registry.open(backup)
    unaware.evidence(unaware.trace(leak).case, tmp_path / "evidence")
    with pytest.raises(zkcred.InvalidEvidence, match="rolled back"):
        tracing.judge(tmp_path / "evidence", leak, head=registry.head())


def test_a_damaged_bookmark_fails_closed_and_one_that_cannot_be_written_warns(
    registry, copies, bookmarks, monkeypatch, caplog
):
    [bookmark] = Path(bookmarks).iterdir()
    assert "alice" not in bookmark.read_text()
    for damage in ("", '{"heads": ["zz"]}', '{"spent": "x"}', '{"hexds": []}'):
        bookmark.write_text(damage)
        assert registry.trace(copies["alice"]).verdict == "uncertified-lead"
        registry.reconcile(keep="v1", spent=0)
    monkeypatch.setenv(FOLDER_VARIABLE, str(bookmark / "below a file"))
    assert names(registry.trace(copies["alice"]).accused) == ["alice"]
    assert "may go unnoticed" in caplog.text


def test_a_bookmark_that_cannot_be_read_is_an_error(registry, copies, bookmarks):
    [bookmark] = Path(bookmarks).iterdir()
    bookmark.unlink()
    bookmark.mkdir()  # which not even root can read as a file
    with pytest.raises(OSError, match=bookmark.name):
        registry.trace(copies["alice"])


def test_a_backup_holds_one_state_of_a_federation_that_moves_on(
    registry, base, tmp_path, monkeypatch
):
    federation = tracing.Federation.create(registry, base, name="run", aggregator=FedAdam())
    federation.fold({"bob": retrained(federation.dispatch("bob"))})
    members = backups._members

    def then_fold(folder, part):
        listed = members(folder, part)
        if part.parent.name == "runs" and federation.round == 2:
            federation.fold({"bob": retrained(federation.dispatch("bob"))})
        return listed

    monkeypatch.setattr(backups, "_members", then_fold)
    head = registry.backup(tmp_path / "backup")
    restored = tracing.Registry.restore(tmp_path / "backup", tmp_path / "new", head=head)
    assert tracing.Federation.open(restored, "run").round == 3


def test_a_sound_registry_has_nothing_to_reconcile(registry, release):
    with pytest.raises(zkcred.MalformedInput, match="no rollback"):
        registry.reconcile(spent=0)


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def add_a_stray_file(path):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("../outside", "")


def keep_only_the_key(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("secret.key", bytes(32))


@pytest.mark.parametrize(
    "spoil",
    [flip_a_byte, add_a_stray_file, keep_only_the_key, lambda path: path.write_bytes(b"PK")],
)
def test_a_spoilt_backup_is_refused_and_leaves_nothing(registry, backup, tmp_path, spoil):
    spoil(backup)
    (tmp_path / "empty").mkdir()
    before = snapshot(tmp_path)
    for folder in ("new", "empty"):
        with pytest.raises(zkcred.MalformedInput, match=r"backup\.zip"):
            tracing.Registry.restore(backup, tmp_path / folder, head=registry.head())
    assert snapshot(tmp_path) == before


def test_a_restore_never_replaces_a_registry(registry, backup):
    with pytest.raises(zkcred.MalformedInput, match="already exists"):
        tracing.Registry.restore(backup, registry.path, head=registry.head())
