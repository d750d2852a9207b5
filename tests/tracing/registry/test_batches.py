import errno
import os
import shutil
from concurrent.futures import CancelledError

import pytest
import torch

from tests.registries import names, snapshot
from tests.tracing.formats.samples import sharded
from tracing import Release, open_model, records, write_model
from tracing.registry import batches
from zkcred import MalformedInput, UnsupportedModel


@pytest.fixture(autouse=True)
def _small_models_take_threads_too(monkeypatch):
    monkeypatch.setattr(batches, "_TINY_TENSOR", 0)


@pytest.fixture(params=["file", "folder"])
def release(request, registry, base, tmp_path):
    if request.param == "folder":
        sharded(tmp_path / "base", base)
    else:
        write_model(base, None, tmp_path / "base")
    with open_model(tmp_path / "base") as model:
        return registry.release(model, name="v1")


@pytest.mark.parametrize("cores", ["1", "3"])
def test_a_batch_resumes_after_an_interruption_and_an_enrolment(
    registry, release, tmp_path, monkeypatch, cores
):
    def log_two(self, recipient, copy, record_copy=Release.record_copy):
        if copy and recipient.name == "carol":
            raise KeyboardInterrupt
        record_copy(self, recipient, copy)

    monkeypatch.setenv("NUMBA_NUM_THREADS", cores)
    with monkeypatch.context() as patch:
        patch.setattr(Release, "record_copy", log_two)
        with pytest.raises(KeyboardInterrupt):
            release.save_all(tmp_path / "out")
    assert not list(tmp_path.rglob(".partial-*"))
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


@pytest.mark.parametrize("stray", ["pytorch_model.bin", "model.fp16.safetensors"])
def test_a_folder_with_the_copy_and_unmarked_weights_is_not_kept(registry, base, tmp_path, stray):
    halved = {name: array.astype("float16") for name, array in base.items()}
    write_model(halved, None, sharded(tmp_path / "base", base) / "model.fp16.safetensors")
    with open_model(tmp_path / "base") as model:
        release = registry.release(model, name="v1")
    path = release.save_all(tmp_path / "out").written["bob"]
    (path / ".DS_Store").touch()
    assert not release.save_all(tmp_path / "out").written
    write_model(halved, None, path / stray)
    with pytest.raises(MalformedInput, match="not the copy of v1 for 'bob'"):
        release.save_all(tmp_path / "out")


def test_a_checkpoint_with_the_copy_and_unmarked_weights_is_not_kept(registry, base, tmp_path):
    unmarked = {name: torch.tensor(array) for name, array in base.items()}
    torch.save({"model": unmarked}, tmp_path / "base.pt")
    with open_model(tmp_path / "base.pt") as model:
        release = registry.release(model, name="v1")
    path = release.save_all(tmp_path / "out").written["bob"]
    torch.save(torch.load(path, weights_only=True) | {"ema": unmarked}, path)
    with pytest.raises(MalformedInput, match="not the copy of v1 for 'bob'"):
        release.save_all(tmp_path / "out")


def test_each_row_is_logged_before_its_draft_and_the_copies_in_order(
    registry, release, tmp_path, monkeypatch
):
    def logged(kind):
        with registry._store.reading() as log:
            return [record.name for record in log.all(kind)]

    def write(model, layout, path):
        assert path.stem in logged(records.Issued)
        assert path.stem not in logged(records.Copied)
        write_model(model, layout, path)

    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    monkeypatch.setattr(batches, "write_model", write)
    written = release.save_all(tmp_path / "out").written
    assert logged(records.Issued) == logged(records.Copied) == list(written)


def test_many_cores_open_no_more_files_than_a_process_may(release, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "384")
    mapped = max(1, len(release.layout.shards))
    assert 64 < batches._copies_at_once(release) * 2 * (1 + mapped) < 256


def test_copies_of_tiny_tensors_are_written_one_at_a_time(release, monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    assert batches._copies_at_once(release) == 3
    monkeypatch.setattr(batches, "_TINY_TENSOR", 1 << 30)
    assert batches._copies_at_once(release) == 1


def test_an_interruption_does_not_wait_for_the_check_of_a_written_file(release, tmp_path):
    def write_and_cancel(model, layout, path):
        write_model(model, layout, path)
        draft.cancel()

    drafting = release.drafting("bob", tmp_path / "bob", False, None)
    with pytest.raises(CancelledError), drafting as draft:
        draft.write(write_and_cancel)
    assert not (tmp_path / "bob").exists()


@pytest.mark.parametrize("fault", ["full disk", "unmarked"])
def test_a_copy_that_fails_in_its_thread_is_named_and_ends_the_batch(
    base, release, tmp_path, monkeypatch, fault
):
    def write(model, layout, path):
        if path.stem != "bob":
            write_model(model, layout, path)
        elif fault == "unmarked":
            dict(model)
            write_model(base, layout, path)
        else:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")
    monkeypatch.setattr(batches, "write_model", write)
    with pytest.raises((OSError, UnsupportedModel), match=r"out.bob"):
        release.save_all(tmp_path / "out")
    assert [path.stem for path in (tmp_path / "out").iterdir()] == ["alice"]
