"""Awkward arrays, and files written by each format's own library or by hand."""

import json
import struct

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from tracing.formats import open_model, write_model


def awkward_model():
    rng = np.random.default_rng(0)
    return {
        "z.odd": np.arange(3, dtype=np.int8),
        "fortran": np.asfortranarray(rng.normal(size=(300, 200))),
        "strided": rng.normal(size=(6, 8)).astype(np.float32)[::2, ::-3],
        "steps": np.array(7),
        "empty": np.zeros((0, 3), np.float16),
        "big-endian": np.arange(5, dtype=">f4"),
        "mask": np.array([True, False, True]),
        "half": rng.normal(size=(4, 5)).astype(ml_dtypes.bfloat16),
        'a/"é"': np.array([1 + 2j], np.complex64),
    }


def assert_same(found, expected):
    """The same names in the same order, with equal types, shapes and values."""
    assert list(found) == list(expected)
    for name, array in expected.items():
        assert (found[name].dtype.name, found[name].shape) == (array.dtype.name, array.shape), name
        assert np.array_equal(found[name], array), name


def read(path, **options):
    with open_model(path, **options) as model:
        return dict(model)


def edit_header(path, change):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    header = json.dumps(change(json.loads(data[8 : 8 + length]))).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header + data[8 + length :])


def sharded(folder, model, count=2, stem="model", suffix=".safetensors", save=save_file):
    folder.mkdir(parents=True, exist_ok=True)
    places = {
        name: f"{stem}-{index * count // len(model) + 1:05}-of-{count:05}{suffix}"
        for index, name in enumerate(model)
    }
    for shard in set(places.values()):
        save({name: model[name] for name in model if places[name] == shard}, folder / shard)
    (folder / f"{stem}{suffix}.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )
    (folder / "config.json").write_text('{"model_type": "test"}')
    return folder


def files_in(folder):
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())


def copy_of(folder):
    """An unmarked copy beside the folder, and the layout that made it."""
    with open_model(folder) as base:
        write_model(base, base.layout, folder.with_name("copy"))
        return folder.with_name("copy"), base.layout
