import errno
import fcntl
import os
import stat

import pytest

from zkcred import MalformedInput, SecretKey
from zkcred.outputs import staged, write_bytes


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail_midway():
        with staged(tmp_path / "out", overwrite=True) as draft:
            draft.write_bytes(b"half")
            raise KeyboardInterrupt

    write_bytes(tmp_path / "out", b"old")
    with pytest.raises(KeyboardInterrupt):
        fail_midway()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"old"}


def test_a_file_that_appears_meanwhile_is_kept(tmp_path):
    def lose_the_race():
        with staged(tmp_path / "out") as draft:
            draft.write_bytes(b"ours")
            (tmp_path / "out").write_bytes(b"theirs")

    with pytest.raises(MalformedInput, match="already exists"):
        lose_the_race()
    assert (tmp_path / "out").read_bytes() == b"theirs"


def test_a_folder_or_a_missing_parent_is_refused(tmp_path):
    with pytest.raises(MalformedInput, match="never overwritten"):
        write_bytes(tmp_path, b"", overwrite=True)
    with pytest.raises(MalformedInput, match="does not exist"):
        write_bytes(tmp_path / "missing" / "out", b"")


def test_a_folder_replaces_only_a_folder_that_holds_no_other_files(tmp_path):
    def write(text):
        with staged(tmp_path / "out", overwrite=True, files={"part/a", "b"}) as draft:
            (draft / "part").mkdir(parents=True)
            (draft / "part/a").write_text(text)

    write("old")
    write("new")
    (tmp_path / "out/part/notes").write_text("mine")
    with pytest.raises(MalformedInput, match="'part/notes', which would be lost"):
        write("newer")
    assert (tmp_path / "out/part/a").read_text() == "new"
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.parametrize("names_draft", [False, True])
def test_an_error_of_the_system_names_the_output(tmp_path, names_draft):
    with pytest.raises(OSError, match="No space") as caught, staged(tmp_path / "out") as draft:
        raise OSError(errno.ENOSPC, "No space left", str(draft) if names_draft else None)
    assert caught.value.filename == str(tmp_path / "out")


def test_a_share_that_cannot_sync_folders_is_written_to_but_a_failing_disk_is_not(
    tmp_path, monkeypatch
):
    def sync_no_folder(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    def sync_nothing(descriptor):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", sync_no_folder)
    write_bytes(tmp_path / "first", b"data")
    monkeypatch.setattr(os, "fsync", sync_nothing)
    with pytest.raises(OSError, match="second"):
        write_bytes(tmp_path / "second", b"data")
    assert list(tmp_path.iterdir()) == [tmp_path / "first"]


def test_on_macos_a_key_is_flushed_out_of_the_drives_cache(tmp_path, monkeypatch):
    flushed = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda fd, how: flushed.append((os.fstat(fd).st_ino, how)))
    SecretKey.generate().save(tmp_path / "a.key")
    assert flushed == [((tmp_path / "a.key").stat().st_ino, 51), (tmp_path.stat().st_ino, 51)]
