"""A damaged registry gives an error, never a copy or a stored verdict."""

import sqlite3
from contextlib import closing

import pytest

import tracing
import zkcred
from tests.registries import names, retrained, snapshot
from tracing.registry import disclosure


def stored_files(registry, release):
    base, scales = (registry.path / f"files/{name}.safetensors" for name in release.terms.models())
    return {"base": base, "scales": scales}


def zero(path, count):
    """Zero the file's last bytes in place, and return what it held."""
    whole = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(len(whole) - count)
        file.write(bytes(count))
    return whole


@pytest.mark.parametrize("part", ["base", "scales"])
@pytest.mark.parametrize("reopened", [False, True])
def test_a_zeroed_page_stops_copies_traces_evidence_and_backups(
    registry, release, copies, tmp_path, part, reopened
):
    case = registry.trace(copies["alice"]).case
    zero(stored_files(registry, release)[part], 4096)
    registry = tracing.Registry.open(registry.path) if reopened else registry
    before = snapshot(tmp_path)
    for use in (
        lambda: registry.get_release("v1").issue("bob"),
        lambda: registry.get_release("v1").save("bob", tmp_path / "bob.safetensors"),
        lambda: registry.trace(copies["bob"]),
        lambda: registry.evidence(case, tmp_path / "evidence"),
        lambda: registry.backup(tmp_path / "backup"),
    ):
        with pytest.raises(zkcred.MalformedInput, match="is damaged"):
            use()
    assert snapshot(tmp_path) == before


def test_a_repaired_base_gives_the_owner(registry, release, copies, tmp_path):
    path = stored_files(registry, release)["base"]
    (tmp_path / "whole").write_bytes(zero(path, path.stat().st_size - 2000))
    with pytest.raises(zkcred.MalformedInput, match="is damaged"):
        registry.trace(copies["alice"])
    (tmp_path / "whole").replace(path)
    assert names(registry.trace(copies["alice"]).accused) == ["alice"]


def test_a_federations_damaged_base_is_not_resumed(registry, base):
    federation = tracing.Federation.create(registry, base, name="run")
    federation.fold({"bob": retrained(federation.dispatch("bob"))})
    zero(next(registry.path.glob("runs/*/base-2.safetensors")), 4096)
    for use in (lambda: tracing.Federation.open(registry, "run"), registry.verify):
        with pytest.raises(zkcred.MalformedInput, match="is damaged"):
            use()


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE recipients SET name = 'mallory' WHERE name = 'alice'",
        "UPDATE findings SET body = CAST(replace(body, 'alice', 'bob') AS BLOB)",
        "UPDATE log SET body = CAST(replace(body, ':1000,', ':10,') AS BLOB)",
        "UPDATE log SET body = zeroblob(length(body)) WHERE type = 'released'",
        "DELETE FROM log WHERE type = 'demoted'",
        "UPDATE log SET type = 'probed' WHERE type = 'demoted'",
        "UPDATE issued SET slot = slot + 1",
        "UPDATE issued SET release = 'v3'",
        "UPDATE recipients SET revoked = 1",
        "UPDATE recipients SET name = CAST(name AS BLOB)",
    ],
)
def test_a_changed_database_gives_no_verdict(registry, copies, edit):
    registry.demote("v1", "erin")
    registry.trace(copies["alice"])
    with closing(sqlite3.connect(registry.path / "registry.sqlite")) as database, database:
        assert database.execute(edit).rowcount
    with pytest.raises(zkcred.MalformedInput, match="is damaged"):
        tracing.Registry.open(registry.path).trace(copies["alice"])


def test_a_flipped_bit_in_an_index_hides_no_demotion(registry, copies, tmp_path):
    registry.demote("v1", "bob")
    path = registry.path / "registry.sqlite"
    with closing(sqlite3.connect(path)) as database:
        query = "SELECT rootpage, page_size FROM sqlite_master, pragma_page_size WHERE name = ?"
        page, size = database.execute(query, ("log_by_type",)).fetchone()
    data = bytearray(path.read_bytes())
    data[data.index(b"demoted", (page - 1) * size) + 6] ^= 1
    path.write_bytes(data)
    for use in (lambda: registry.trace(copies["bob"]), lambda: registry.backup(tmp_path / "b")):
        with pytest.raises(zkcred.MalformedInput, match="is damaged"):
            use()


def test_the_read_back_checks_what_was_written(registry, base, release, tmp_path):
    def drop_the_mark(model, layout, path):
        dict(model)
        tracing.write_model(base, layout, path)

    def drop_a_tensor(model, layout, path):
        tracing.write_model({name: model[name] for name in list(model)[1:]}, layout, path)

    for write in (drop_the_mark, drop_a_tensor, lambda model, layout, path: path.touch()):
        with pytest.raises(zkcred.UnsupportedModel, match="is not the marked model"):
            release.save("alice", tmp_path / "alice.safetensors", write=write)
    assert [path.name for path in tmp_path.iterdir()] == ["registry"]


def test_evidence_on_a_full_disk_names_the_file_and_what_was_opened(
    registry, copies, tmp_path, monkeypatch
):
    def full_disk(dossier, models, path):
        raise OSError(28, "No space left on device")

    case = registry.trace(copies["alice"]).case
    with monkeypatch.context() as patch:
        patch.setattr(disclosure, "write_evidence", full_disk)
        with pytest.raises(OSError, match=r"No space.*logged as opened.*case\.evidence"):
            registry.evidence(case, tmp_path / "case.evidence")
    registry.evidence(case, tmp_path / "case.evidence")
    assert tracing.judge(tmp_path / "case.evidence", copies["alice"], head=registry.head()).accused
