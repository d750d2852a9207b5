"""The seed of the whole run, which `pytest --seed N` sets. Seed 0 changes nothing.

A test that passes under only some seeds has too little margin.
"""

import hashlib
import os

import numpy as np

VARIABLE = "ZKCRED_TEST_SEED"  # in the environment, so that child processes see it too


def run_seed():
    return int(os.environ.get(VARIABLE, "0"))


def shifted(seed):
    """The number that stands for `seed` in this run."""
    return seed + 1_000_003 * run_seed()


def shifted_key(key):
    """The 32-byte key that stands for `key` in this run."""
    if run_seed() == 0:
        return key
    return hashlib.sha256(key + str(run_seed()).encode()).digest()


def shift_generators():
    """Make `np.random.default_rng` and `torch.manual_seed` shift every seed that they are given."""
    if run_seed() == 0:
        return
    import torch

    default_rng, manual_seed = np.random.default_rng, torch.manual_seed

    def shifted_rng(seed=None):
        if isinstance(seed, int | np.integer):
            return default_rng(shifted(int(seed)))
        if isinstance(seed, list):
            return default_rng([*seed, run_seed()])
        return default_rng(seed)

    np.random.default_rng = shifted_rng
    torch.manual_seed = lambda seed: manual_seed(shifted(seed))
