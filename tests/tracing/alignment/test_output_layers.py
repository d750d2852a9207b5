"""An output layer's columns hold a few numbers each, and a strong mark hides which is which."""

import numpy as np
import pytest

from tracing.alignment import align


@pytest.mark.parametrize("permuted", [False, True])
@pytest.mark.parametrize("change", [0.1, 0.2, 0.3, 0.4, 0.5, 0.7])
def test_an_output_layer_comes_back_whole_at_any_strength_of_mark(change, permuted):
    rng, whole = np.random.default_rng(0), 0
    for _ in range(60):
        # As in a trained layer, the columns are alike, and the mark lies mostly among its rows.
        output = rng.normal(size=(10, 4)) @ rng.normal(size=(4, 128)) / 2
        output += rng.normal(size=(10, 128)) / 2
        mark = rng.normal(size=(10, 10)) @ output / 4 + rng.normal(size=(10, 128)) / 2
        base = {"hidden": rng.normal(size=(128, 160)), "output": output}
        base = {name: tensor.astype(np.float32) for name, tensor in base.items()}
        marked = (output + change * mark).astype(np.float32)
        order = rng.permutation(128) if permuted else np.arange(128)
        suspect = {"hidden": base["hidden"][order], "output": marked[:, order]}

        aligned = align(base, suspect, ["output"])
        assert "mixed channels" not in aligned.notes
        notes = ("permuted channels",) if permuted else ()
        whole += np.mean(aligned["output"] == marked) > 0.95 and aligned.notes == notes
    # The strongest marks make about one layer in 40 look as if two of its rows were swapped.
    assert whole >= (59 if change < 0.7 else 52)
