"""A small public parent, a fine-tune of it, and a LoRA adapter for it."""

import numpy as np

WIDTH = 256
MODULES = [f"layers.{layer}.{name}" for layer in range(4) for name in ("q_proj", "v_proj")]
TUNED = [f"{module}.weight" for module in MODULES[:4]]
FROZEN = [f"{module}.weight" for module in MODULES[4:]]


def parent(seed=0):
    rng = np.random.default_rng(seed)
    model = {f"{m}.weight": rng.normal(0, 0.05, (WIDTH, WIDTH)) for m in MODULES}
    model["head.weight"] = rng.normal(0, 0.05, (10, WIDTH))
    return {name: tensor.astype(np.float32) for name, tensor in model.items()}


def fine_tune(public, names=TUNED, seed=1):
    """Those matrices change along eight directions, each weaker than the last."""
    rng, model = np.random.default_rng(seed), dict(public)
    for name in names:
        up, down = rng.normal(size=(WIDTH, 8)) * 0.8 ** np.arange(8), rng.normal(size=(8, WIDTH))
        model[name] = (public[name] + 0.01 * up @ down).astype(np.float32)
    return model


def adapter(rank=8, seed=2):
    rng, model = np.random.default_rng(seed), {}
    for module in MODULES:
        for factor, shape in (("A", (rank, WIDTH)), ("B", (WIDTH, rank))):
            name = f"base_model.model.{module}.lora_{factor}.weight"
            model[name] = rng.normal(0, 0.06, shape).astype(np.float32)
    return model


def merged(public, lora, scale=1.0):
    model = dict(public)
    for module in MODULES:
        up, down = (lora[f"base_model.model.{module}.lora_{factor}.weight"] for factor in "BA")
        model[f"{module}.weight"] = public[f"{module}.weight"] + np.float32(scale) * up @ down
    return model
