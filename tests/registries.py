"""Registries and small models whose every secret follows from a seed."""

import hashlib
import itertools
from unittest import mock

import numpy as np

import tracing
from tests.seeds import shifted


def seeded_registry(path, seed=0, **options):
    key = hashlib.sha256(f"registry {shifted(seed)}".encode()).digest()
    with mock.patch("tracing.registry.store.secrets.token_bytes", return_value=key):
        return tracing.Registry.create(path, **options)


def small_model(seed=0, width=256):
    """A four-layer perceptron, about as small as the default code allows."""
    rng = np.random.default_rng(seed)
    sizes = [20, width, width + 32, width + 64, 10]
    model = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        weight = rng.normal(0, inputs**-0.5, (outputs, inputs))
        model[f"layers.{layer}.weight"] = weight.astype(np.float32)
        model[f"layers.{layer}.bias"] = rng.normal(0, 0.1, outputs).astype(np.float32)
    return model


def names(entries):
    return sorted(entry.name for entry in entries)


def snapshot(folder):
    """Every file and folder under `folder`, with its bytes."""
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
