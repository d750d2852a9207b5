"""Proving, verifying, batches and the digest, each beside its baseline."""

import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from unittest.mock import patch

import numpy as np
from blake3 import blake3

import zkcred
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, time_calls
from benchmarks.support import plain_stern
from zkcred._kernels.simd import VECTOR_BITS
from zkcred.parameters import PARAMETER_SETS

DIGEST = bytes(32)
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": ""}  # the name alone keeps the features
Scheme = tuple[Callable[[], object], Callable[[], object], float]  # prove, verify, mean bytes


def ours(category: int) -> Scheme:
    key = zkcred.SecretKey.generate(category=category)
    prove = partial(key.prove, DIGEST)
    size = statistics.fmean(len(prove()) for _ in range(300))
    return prove, partial(key.public_key.verify, prove(), DIGEST), size


def plain() -> Scheme:
    scheme = plain_stern.PlainStern(PARAMETER_SETS[1])
    proof = scheme.prove(DIGEST)
    if not scheme.verify(DIGEST, proof) or scheme.verify(b"another message", proof):
        raise RuntimeError("the plain prover is broken")
    verify = partial(scheme.verify, DIGEST, proof)
    return partial(scheme.prove, DIGEST), verify, plain_stern.size(proof)


def slh_dsa() -> Scheme:
    scheme = import_module("pqcrypto.sign.slh_dsa_sha2_128f")
    public, secret = scheme.keygen()
    sign = partial(scheme.sign, secret, DIGEST)
    return sign, partial(scheme.verify, public, DIGEST, sign()), scheme.SIGNATURE_SIZE


def ml_dsa() -> Scheme:
    """From pyca/cryptography, which signs about ten times as fast as pqcrypto does."""
    scheme = import_module("cryptography.hazmat.primitives.asymmetric.mldsa")
    key = scheme.MLDSA44PrivateKey.generate()
    sign = partial(key.sign, DIGEST)
    return sign, partial(key.public_key().verify, sign(), DIGEST), len(sign())


def compare(target: str, baselines: bool) -> list[Row]:
    schemes = {f"zkcred, category {c}, {target}": ours(c) for c in PARAMETER_SETS}
    if baselines:
        schemes["the paper's algorithm in NumPy"] = plain()
        schemes["SLH-DSA-SHA2-128f (pqcrypto)"] = slh_dsa()
        schemes["ML-DSA-44 (cryptography)"] = ml_dsa()
    rows = []
    for name, (prove, verify, size) in schemes.items():
        timings = time_calls({"prove": prove, "verify": verify}, 15 if "NumPy" in name else 200)
        times = {f"{step} ms": 1e3 * timing.cpu_median for step, timing in timings.items()}
        rows.append({"scheme": name, **times, "bytes": float(size)})
    return rows


def on_avx2() -> list[Row]:
    context = multiprocessing.get_context("spawn")  # Numba reads its target once, at import
    with patch.dict(os.environ, AVX2), ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(compare, "AVX2", False).result()


def batches() -> list[Row]:
    keys = [zkcred.SecretKey.generate() for _ in range(500)]
    claims = [zkcred.Claim(key.public_key, key.prove(DIGEST), DIGEST) for key in keys]
    counts = sorted({1, 2, os.cpu_count() or 1})
    calls = {str(n): partial(zkcred.verify_all, claims, threads=n) for n in counts}
    times = {threads: timing.wall_min for threads, timing in time_calls(calls, 11).items()}
    return [
        {"threads": n, "proofs a second": len(claims) / time, "speed-up": times["1"] / time}
        for n, time in times.items()
    ]


def digests(tensors: int, size: int) -> list[Row]:
    flat = np.random.default_rng(0).random(tensors * size, np.float32)
    model = {f"layer.{i}.weight": part for i, part in enumerate(flat.reshape(tensors, 8, -1))}
    calls: dict[str, Callable[[], object]] = {
        "digest": partial(zkcred.digest, model),
        "BLAKE3": lambda: blake3(flat.view(np.uint8).data).digest(),
    }
    times = {f"{name} ms": 1e3 * timing.cpu_min for name, timing in time_calls(calls, 15).items()}
    ratio = times["digest ms"] / times["BLAKE3 ms"]
    return [{"tensors": tensors, "MB": flat.nbytes / 1e6, **times, "ratio": ratio}]


def cells(settings: Settings) -> Mapping[str, Cell]:
    found: dict[str, Cell] = {"schemes": partial(compare, "this processor", True)}
    if VECTOR_BITS == 512:
        found["schemes-avx2"] = on_avx2
    for tensors, size in ((120, 96_000), (150, 800_000), (1000, 4096)):
        found[f"digest-{tensors}x{size}"] = partial(digests, tensors, size)
    return found | {"batches": batches}


def having(column: str) -> Callable[[list[Row]], list[Row]]:
    return lambda rows: [row for row in rows if column in row]


EXPERIMENT = Experiment(
    "Credential speed",
    cells,
    [
        Table("One thread", having("scheme"), note="Median CPU time."),
        Table("A batch of 500", having("threads"), note="Least wall time."),
        Table("The digest", having("tensors"), note="Least CPU time."),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
