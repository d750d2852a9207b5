import errno
import fcntl
import os
import platform
import signal

from zkcred.outputs import write_bytes
from zkcred.scratch import remove_leftovers, scratch_folder


def leave_behind(parent):
    """Kill a process while it has a draft below `parent`."""
    child = os.fork()
    if not child:
        try:
            with scratch_folder(parent) as scratch:
                (scratch / "evidence").write_text("the base")
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)
    assert list(parent.rglob("evidence"))


def test_the_next_output_removes_the_draft_of_a_killed_process(tmp_path):
    leave_behind(tmp_path)
    write_bytes(tmp_path / "out", b"")
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_a_draft_in_use_and_a_folder_that_is_not_ours_are_left_alone(tmp_path):
    (tmp_path / ".partial-download").mkdir()
    with scratch_folder(tmp_path) as scratch:
        remove_leftovers(tmp_path)
        assert scratch.is_dir()
    assert list(tmp_path.iterdir()) == [tmp_path / ".partial-download"]


def test_the_draft_of_another_machine_is_left_for_a_day(tmp_path, monkeypatch):
    leave_behind(tmp_path)
    monkeypatch.setattr(platform, "node", lambda: "another")
    remove_leftovers(tmp_path)
    [lock] = tmp_path.rglob("*.lock")
    os.utime(lock, (0, 0))
    remove_leftovers(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_locks_is_written_to_and_never_cleared(tmp_path, monkeypatch):
    def no_locks(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with scratch_folder(tmp_path) as scratch:
        remove_leftovers(tmp_path)
        assert scratch.is_dir()
    assert not list(tmp_path.iterdir())
