"""Registries whose every secret follows from a seed, and a small model to release in them."""

import hashlib
import itertools
import random
from pathlib import Path
from unittest import mock

import numpy as np

import tracing
from tracing.budget import DEFAULT_TOTAL, BudgetLike
from tracing.federation import noise
from tracing.registry import log
from zkcred.arrays import Array


def seeded_registry(
    path: Path, seed: int = 0, total_budget: BudgetLike = DEFAULT_TOTAL
) -> tracing.Registry:
    key = hashlib.sha256(f"registry {seed}".encode()).digest()
    # Salts decide the rows of recipients without a key. This holds until the next registry.
    salts = random.Random(key)
    log.new_salt = lambda: salts.randbytes(32).hex()
    noise.random_bytes = random.Random(key + b"noise").randbytes
    with mock.patch("tracing.registry.store.secrets.token_bytes", return_value=key):
        return tracing.Registry.create(path, total_budget=total_budget)


def small_model(seed: int = 0, width: int = 256) -> dict[str, Array]:
    """A four-layer perceptron, about as small as the default code allows."""
    rng = np.random.default_rng(seed)
    sizes = [20, width, width + 32, width + 64, 10]
    model = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        weight = rng.normal(0, inputs**-0.5, (outputs, inputs))
        model[f"layers.{layer}.weight"] = weight.astype(np.float32)
        model[f"layers.{layer}.bias"] = rng.normal(0, 0.1, outputs).astype(np.float32)
    return model
