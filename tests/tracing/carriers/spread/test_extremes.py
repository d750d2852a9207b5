"""A batch chooses its weights from the two extreme copies, and gives what single issues give."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import tracing
from tests.registries import seeded_registry, small_model, snapshot
from tests.tracing import fine_tunes
from tests.tracing.carriers.spread.subjects import INNER, standard
from tests.tracing.formats.samples import sharded
from tracing import attacks, open_model, write_model
from tracing.carriers.spread.extremes import ExtremeCopies, choosing_embedder, is_worth_storing
from zkcred import MalformedInput

NAMES = ["ann", "ben", "cat", "dan"]
MATRIX = "layers.1.weight"


def cast(dtype):
    return {name: tensor.astype(dtype) for name, tensor in small_model().items()}


def as_file(model, path):
    write_model(model, None, path)
    return path


def tied_checkpoint(path):
    tensors = {name: torch.tensor(tensor) for name, tensor in small_model().items()}
    ties = {"same": tensors[MATRIX], "transposed": tensors[MATRIX].T}
    torch.save({"model": tensors | ties, "epoch": 3}, path / "base.pt")
    return path / "base.pt"


def folder_with_variant(path):
    as_file(cast("float16"), sharded(path / "base", small_model()) / "model.fp16.safetensors")
    return path / "base"


BASES = {
    **{
        dtype: lambda path, dtype=dtype: as_file(cast(dtype), path / "base.safetensors")
        for dtype in ("float64", "float32", "float16", "bfloat16")
    },
    "dequantised": lambda path: as_file(attacks.quantised(small_model(), 8), path / "base.npz"),
    "checkpoint": tied_checkpoint,
    "folder": folder_with_variant,
    "adapter": lambda path: as_file(fine_tunes.adapter(), path / "base.safetensors"),
    "fine-tune": lambda path: as_file(fine_tunes.fine_tune(fine_tunes.parent()), path / "base.npz"),
}


def contents(folder):
    return {path.relative_to(folder): data for path, data in snapshot(folder).items()}


def assert_batch_equals_single_issues(release, folder, monkeypatch):
    chosen = []

    def embed(self, base, row, embed=ExtremeCopies.embed):
        chosen.append(row)
        return embed(self, base, row)

    monkeypatch.setattr(ExtremeCopies, "embed", embed)
    monkeypatch.setenv("NUMBA_NUM_THREADS", "3")  # threads share the extremes, even on one core
    monkeypatch.setattr("tracing.registry.batches._TINY_TENSOR", 0)
    written = release.save_all(folder / "batch").written
    (folder / "single").mkdir()
    for name, path in written.items():
        release.save(name, folder / "single" / path.name)
    assert len(chosen) == len(written)
    assert contents(folder / "batch") == contents(folder / "single")


@pytest.mark.parametrize("kind", BASES)
def test_a_batch_is_byte_for_byte_the_single_issues(tmp_path, monkeypatch, kind):
    registry = seeded_registry(tmp_path / "registry")
    registry.enroll_many(NAMES)
    parent = fine_tunes.parent() if kind in ("adapter", "fine-tune") else None
    with open_model(BASES[kind](tmp_path)) as base:
        release = registry.release(base, name="v1", parent=parent)
    assert_batch_equals_single_issues(release, tmp_path, monkeypatch)


def test_so_is_a_batch_from_a_registry_of_format_1(tmp_path, monkeypatch):
    stored = Path(__file__).parents[3] / "fixtures/format-1/weights"
    registry = tracing.Registry.open(shutil.copytree(stored, tmp_path / "registry"))
    registry.enroll_many(NAMES)
    assert_batch_equals_single_issues(registry.get_release("open"), tmp_path, monkeypatch)


def test_a_chosen_copy_reads_back_as_a_marked_one_and_leaves_no_file(tmp_path):
    subject = standard()
    with choosing_embedder(subject.carrier, tmp_path) as embed:
        chosen, marked = embed(subject.base, subject.code.row(0)), subject.embed(0)
        assert np.array_equal(chosen.read_back(chosen.model), marked.read_back(marked.model))
    assert not list(tmp_path.iterdir())


def test_extremes_that_decay_on_the_disk_make_no_copy(tmp_path):
    subject = standard()
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        extremes = ExtremeCopies(subject.carrier, file, tmp_path)
        file.seek(4096)
        file.write(bytes(4096))
        file.flush()
        copy = extremes.embed(subject.base, subject.code.row(0)).model
        with pytest.raises(MalformedInput, match="has changed"):
            copy[INNER[0]]


def test_they_are_not_stored_for_a_few_copies_or_in_the_room_that_the_copies_need(
    tmp_path, monkeypatch
):
    carrier = standard().carrier
    size = sum(tensor.nbytes for tensor in standard().base.values())
    usage = shutil.disk_usage(tmp_path)._replace(free=20 * size)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    worth = [is_worth_storing(carrier, copies, tmp_path, tmp_path) for copies in (2, 10, 19)]
    assert worth == [False, True, False]
