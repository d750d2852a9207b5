import shutil

import pytest

from tests.registries import names, snapshot
from tests.tracing.formats.samples import sharded
from tracing import Release, open_model, write_model
from zkcred import MalformedInput


@pytest.fixture(params=["file", "folder"])
def release(request, registry, base, tmp_path):
    if request.param == "folder":
        sharded(tmp_path / "base", base)
    else:
        write_model(base, None, tmp_path / "base")
    with open_model(tmp_path / "base") as model:
        return registry.release(model, name="v1")


def test_a_batch_resumes_after_an_interruption_and_an_enrolment(
    registry, release, tmp_path, monkeypatch
):
    def save_two(self, name, path, save=Release.save, **options):
        if name == "carol":
            raise KeyboardInterrupt
        save(self, name, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Release, "save", save_two)
        with pytest.raises(KeyboardInterrupt):
            release.save_all(tmp_path / "out")
    written, kept = release.save_all(tmp_path / "out")
    assert (list(written), list(kept)) == (["carol", "dave", "erin"], ["alice", "bob"])
    registry.enroll("frank")
    written, kept = release.save_all(tmp_path / "out", overwrite=True)
    assert (list(written), len(kept)) == (["frank"], 5)


def test_the_copy_of_somebody_else_is_never_kept(registry, release, tmp_path):
    paths = release.save_all(tmp_path / "out").written
    paths["alice"].rename(tmp_path / "moved")
    shutil.move(paths["bob"], paths["alice"])
    before = snapshot(tmp_path / "out")
    with pytest.raises(MalformedInput, match="not the copy of v1 for 'alice'"):
        release.save_all(tmp_path / "out")
    assert snapshot(tmp_path / "out") == before
    assert list(release.save_all(tmp_path / "out", overwrite=True).written) == ["alice", "bob"]
    with open_model(paths["alice"], suspect=True) as leak:
        assert names(registry.trace(leak).accused) == ["alice"]


def test_a_damaged_copy_is_written_again(release, tmp_path):
    path = release.save_all(tmp_path / "out").written["bob"]
    whole = snapshot(tmp_path / "out")
    (path / "config.json" if path.is_dir() else path).write_bytes(b"{}  ")
    assert list(release.save_all(tmp_path / "out", overwrite=True).written) == ["bob"]
    assert snapshot(tmp_path / "out") == whole
