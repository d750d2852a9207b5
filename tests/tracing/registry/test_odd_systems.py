"""What Windows, macOS and network shares do differently, imitated on Linux."""

import errno
import mmap
import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

import tracing
import zkcred
from tests.registries import names, small_model
from tracing.federation import aggregators

needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs /proc")


def mapped_model(seed=0):
    """Its matrices are large enough to be mapped, and not read."""
    generator = np.random.default_rng(seed)
    return {name: generator.standard_normal((256, 256), np.float32) for name in "ab"}


@needs_proc
def test_the_descriptors_in_use_do_not_grow_with_the_releases(registry):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(list(Path("/proc/self/fd").iterdir()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 48, hard))
    try:
        releases = [registry.release(mapped_model(n), name=f"v{n}", colluders=3) for n in range(24)]
        copies = [release.issue("bob") for release in releases]
        assert names(registry.trace(copies[0]).accused) == ["bob"]
        registry.verify()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("zipped", [True, False])
def test_a_share_that_cannot_map_files_is_read(registry, tmp_path, monkeypatch, zipped):
    def map_no_file(descriptor, *arguments, real=mmap.mmap, **options):
        if descriptor != -1:
            raise OSError(errno.ENODEV, "No such device")
        return real(descriptor, *arguments, **options)

    state = {name: torch.from_numpy(array) for name, array in mapped_model().items()}
    torch.save(state, tmp_path / "base.pt", _use_new_zipfile_serialization=zipped)
    monkeypatch.setattr(mmap, "mmap", map_no_file)
    with tracing.open_model(tmp_path / "base.pt") as base:
        registry.release(base, name="v1").save("bob", tmp_path / "bob.pt")
    with tracing.open_model(tmp_path / "bob.pt", suspect=True) as leak:
        assert names(registry.trace(leak).accused) == ["bob"]


@pytest.fixture
def moved_while_open(monkeypatch):
    """The files that were deleted or renamed while open or mapped, which Windows refuses."""
    found = []

    def watched(call):
        def check(*paths, **options):
            folder = Path(f"/proc/self/fd/{options['dir_fd']}" if "dir_fd" in options else ".")
            held = {str(link.resolve()) for link in Path("/proc/self/fd").iterdir()}
            held.update(Path("/proc/self/maps").read_text().split())
            found.extend(path for path in paths if str((folder / path).resolve()) in held)
            return call(*paths, **options)

        return check

    for name in ("unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    return found


@needs_proc
def test_releasing_and_issuing_move_no_file_that_is_open(registry, tmp_path, moved_while_open):
    release = registry.release(mapped_model(), name="v1")
    for _ in range(2):
        release.save("bob", tmp_path / "bob.safetensors", overwrite=True)
    spoilt = mapped_model(1)
    spoilt["b"][0, 0] = np.nan
    for refused in (spoilt, release.issue("bob")):
        with pytest.raises(zkcred.UnsupportedModel):
            registry.release(refused, name="v2")
    assert not moved_while_open


@needs_proc
def test_a_federation_deletes_no_file_that_is_open(registry, moved_while_open):
    options = {"name": "run", "colluders": 3, "aggregator": aggregators.FedAdam()}
    federation = tracing.Federation.create(registry, mapped_model(), **options)
    for number in range(13):
        copy = federation.dispatch("bob")
        if number == 9:
            registry.trace(copy)
        federation.fold({"bob": {name: 0.99 * array for name, array in copy.items()}})
    assert not moved_while_open


def test_a_head_may_begin_with_a_byte_order_mark(registry):
    key, head = zkcred.SecretKey.generate(), registry.head()
    assert tracing.Receipt.sign(key, bytes(32), f"\ufeff{head}\r\n").head.hex() == head


def test_a_case_id_that_is_not_utf_8_is_an_unknown_case(registry, tmp_path):
    registry.release(small_model(), name="v1")
    case = os.fsdecode(b"\xff\xfe")
    for use in (registry.finding, registry.report, lambda c: registry.evidence(c, tmp_path / "e")):
        with pytest.raises(zkcred.MalformedInput, match=r"no case '\\udcff"):
            use(case)
