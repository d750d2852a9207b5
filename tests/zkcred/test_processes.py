"""Claims about whole processes: imports, threads, forks, caches and other processors."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.zkcred import vectors
from zkcred._kernels.simd import VECTOR_BITS

ROOT = Path(__file__).parents[2]

CALLER = """
from zkcred.jit import kernel
from toy.callee import value

@kernel
def answer():
    return value()
"""
CALLEE = "from zkcred.jit import kernel\n@kernel\ndef value():\n    return {}\n"
ASK = """
import logging, sys
logging.basicConfig(level="INFO", stream=sys.stdout, format="%(message).9s")
from toy.caller import answer
print(answer())
"""
PUBLISHED = """
import zkcred
from tests.zkcred import vectors
from tests.zkcred.subjects import Short, corruptions, drawing, reason
published = vectors.load()
for case in published["proofs"]:
    key = zkcred.SecretKey.parse(published["keys"][case["key"]]["secret_text"])
    digest, proof = bytes.fromhex(case["digest"]), vectors.proof_of(case)
    options = dict(context=bytes.fromhex(case["context"]), purpose=zkcred.Purpose(case["purpose"]))
    assert reason(key.public_key.verify, proof, digest, **options) == case["failure"]
    if "entropy" in case:
        with drawing(bytes.fromhex(case["entropy"])):
            assert key.prove(digest, **options) == proof
short = Short(9)
print(all(map(short.failure, corruptions(short.prove(bytes(32)), [1, 255]))))
"""


def python(code, cwd=ROOT, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    result = subprocess.run(
        [sys.executable, "-B", "-c", code], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_importing_and_reading_a_public_key_load_nothing_heavy():
    text = vectors.load()["keys"]["one"]["public_text"]
    code = f"import sys, zkcred; zkcred.PublicKey.parse({text!r}); print(*sys.modules)"
    assert not {"numba", "torch", "gmpy2", "Crypto"} & set(python(code))


def test_bounds_checks_find_nothing():
    assert python(PUBLISHED, NUMBA_BOUNDSCHECK=1) == ["True"]


def test_bounds_checks_reach_the_vector_code():
    code = """
import numpy as np
from zkcred._kernels.simd import LANES
from zkcred._kernels.sponge import permute
try:
    permute(np.zeros((25, LANES), np.uint64)[:24], LANES)
except IndexError:
    print("caught")
"""
    assert python(code, NUMBA_BOUNDSCHECK=1) == ["caught"]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the model is an x86 processor")
def test_vectors_of_the_other_width_give_the_same_bytes():
    # Our code sees the feature and LLVM sees it withdrawn, so AVX2 runs the 512-bit layout.
    features, bits = ("", 256) if VECTOR_BITS == 512 else ("+avx512f,-avx512f", 512)
    code = f"{PUBLISHED}from zkcred._kernels.simd import VECTOR_BITS\nprint(VECTOR_BITS)"
    assert python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features) == [
        "True",
        str(bits),
    ]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_eight_threads_start_at_once_and_forked_children_draw_their_own_randomness():
    code = """
import os, threading, zkcred
from concurrent.futures import ThreadPoolExecutor
gate = threading.Barrier(8)

def use(_):
    gate.wait()
    key = zkcred.SecretKey.generate()
    for _ in range(20):
        key.public_key.verify(key.prove(bytes(32)), bytes(32))
    return key

with ThreadPoolExecutor(8) as pool:
    key, *_ = list(pool.map(use, range(8)))
verifier = zkcred.login.Verifier(b"name")
for child in (True, True, False):
    if child and os.fork():
        assert os.wait()[1] == 0
        continue
    proof = key.prove(bytes(32))
    zkcred.verify_all([zkcred.Claim(key.public_key, proof, bytes(32))] * 4, threads=2)
    fresh = zkcred.SecretKey.generate().public_key
    print(proof[16:48].hex(), fresh, verifier.challenge(channel=b"line").hex(), flush=True)
    os._exit(0)
"""
    assert len(set(python(code))) == 9


def test_a_model_is_hashed_in_a_thread_that_outlives_the_main_one():
    code = """
import threading, numpy as np, zkcred
def show(after=None):
    if after:
        after.join()
    print(zkcred.digest({"w": np.zeros(1 << 20)}).hex())
show()
threading.Thread(target=show, args=[threading.main_thread()]).start()
"""
    early, late = python(code, NUMBA_NUM_THREADS=2)
    assert early == late


OUTLIVING = {
    "thread": "threading.Thread(target=work).start()",
    "pool": "ThreadPoolExecutor().submit(work)",
}


@pytest.mark.parametrize("start", OUTLIVING)
def test_copies_are_saved_and_proofs_verified_while_the_main_thread_exits(tmp_path, start):
    code = f"""
import threading, time, zkcred
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tests.registries import seeded_registry, small_model
folder, key = Path({str(tmp_path)!r}), zkcred.SecretKey.generate()
claim = zkcred.Claim(key.public_key, key.prove(bytes(32)), bytes(32))
registry = seeded_registry(folder / "registry")
registry.enroll_many(["alice", "bob"])
release = registry.release(small_model(width=512), name="v1")
def work():
    with suppress(RuntimeError), ThreadPoolExecutor(1) as pool:
        while True:  # until Python's pools refuse work
            pool.submit(time.sleep, 0.01).result()
    zkcred.verify_all([claim, claim], threads=2)
    print(*release.save_all(folder / "out").written)
{OUTLIVING[start]}
"""
    assert python(code, NUMBA_NUM_THREADS=4) == ["alice", "bob"]


@pytest.fixture
def toy(tmp_path):
    (tmp_path / "toy").mkdir()
    (tmp_path / "toy/caller.py").write_text(CALLER)
    (tmp_path / "toy/callee.py").write_text(CALLEE.format(1))
    return tmp_path


def test_a_kernel_compiles_again_when_its_callee_or_the_bounds_setting_changes(toy):
    assert python(ASK, toy, NUMBA_BOUNDSCHECK=None) == ["Compiling", "1"]
    assert python(ASK, toy, NUMBA_BOUNDSCHECK=None) == ["1"]
    assert python(ASK, toy, NUMBA_BOUNDSCHECK=1) == ["Compiling", "1"]
    (toy / "toy/callee.py").write_text(CALLEE.format(22))
    assert python(ASK, toy, NUMBA_BOUNDSCHECK=None) == ["Compiling", "22"]


def test_cached_kernels_run_without_loading_the_compiler():
    python(PUBLISHED)
    code = f"{PUBLISHED}import sys; print('numba.np.arraymath' in sys.modules)"
    assert python(code) == ["True", "False"]


def test_a_numba_with_other_internals_still_uses_its_cache(toy):
    python(ASK, toy)
    assert python(f"import zkcred.jit; zkcred.jit.rtsys = None{ASK}", toy) == ["1"]


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX users")
def test_with_nowhere_to_write_kernels_cache_only_in_a_private_temporary_folder(toy):
    # A file in a folder's place stops even the superuser, whom permissions would not.
    blocked = toy / "toy/__pycache__"
    blocked.touch()
    homeless = {"HOME": blocked, "XDG_CACHE_HOME": None, "NUMBA_CACHE_DIR": None, "TMPDIR": toy}
    assert python(ASK, toy, **homeless) == ["Compiling", "1"]
    assert python(ASK, toy, **homeless) == ["1"]
    (toy / f"zkcred-kernels-{os.getuid()}").chmod(0o777)
    assert python(ASK, toy, **homeless) == ["Compiling", "1"]


@pytest.mark.parametrize("damaged", ["*.nbi", "*.nbc"])
def test_a_cache_that_a_power_cut_emptied_is_compiled_again(tmp_path, damaged):
    (tmp_path / "lone.py").write_text(CALLEE.format(7))
    ask = ASK.replace("toy.caller import answer", "lone import value as answer")
    python(ask, tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")
    for file in tmp_path.rglob(damaged):
        file.write_bytes(b"")
    for expected in (["Compiling", "7"], ["7"]):
        assert python(ask, tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache") == expected
