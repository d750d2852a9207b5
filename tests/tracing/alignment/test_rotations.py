"""Rotations are undone, and the fit leaves most of the mark."""

import numpy as np
import pytest

from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import TRANSFORMERS, gaussian, inner, nudged, renamed, weights
from tracing.alignment import align, streams


def share_of_mark(base, copy, aligned, name):
    """How much of copy - base is in the aligned tensor, once the scales of an axis are fitted."""
    found, mark = aligned[name], copy[name] - base[name]
    residuals = []
    for axis in (0, 1):
        scales = (found * base[name]).sum(axis, keepdims=True) / (found**2).sum(axis, keepdims=True)
        residuals.append(found * scales - base[name])
    return float((min(residuals, key=np.linalg.norm) * mark).sum() / (mark**2).sum())


ROTATIONS = {
    "heads": [networks.heads_rotated],
    "stream": [networks.stream_rotated],
    "both, permuted": [networks.permuted, networks.heads_rotated, networks.stream_rotated],
}


@pytest.mark.parametrize("rotation", ROTATIONS)
@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_undoing_a_rotation_leaves_most_of_the_mark(kind, rotation):
    base = weights(kind)
    suspect = copy = nudged(base, 0.05)
    for change in ROTATIONS[rotation]:
        suspect = change(kind, suspect)
    aligned = align(base, renamed(suspect), inner(base))
    for name in inner(base):
        assert 0.75 < share_of_mark(base, copy, aligned, name) < 1.1, name
    assert ("rotated residual stream" in aligned.notes) == (rotation != "heads")
    assert ("mixed channels" in aligned.notes) == (rotation != "stream")


def test_each_block_may_have_a_rotation_of_its_own():
    base = weights("llama")
    copy = nudged(base, 0.05)
    suspect = dict(copy)
    for layer in range(3):
        rotation = np.linalg.qr(gaussian(96, 96, seed=layer)).Q
        for part in ("self_attn.o", "mlp.gate", "mlp.up"):
            name = f"model.layers.{layer}.{part}_proj.weight"
            suspect[name] = rotation.T @ copy[name] if "attn" in part else copy[name] @ rotation
    aligned = align(base, renamed(suspect), inner(base))
    assert all(share_of_mark(base, copy, aligned, name) > 0.7 for name in inner(base))


def test_no_rotation_is_fitted_to_a_matrix_of_few_columns(monkeypatch):
    fitted, fit = [], streams.nearest_rotation
    monkeypatch.setattr(streams, "nearest_rotation", lambda x: fitted.append(len(x)) or fit(x))
    base = {"wide": gaussian(512, 16), "output": gaussian(24, 512, seed=1)}
    rotation = np.linalg.qr(gaussian(512, 512, seed=2))[0]
    align(
        base, {"wide": rotation @ base["wide"], "output": base["output"] @ rotation.T}, list(base)
    )
    assert 512 not in fitted


def test_a_lone_rotated_square_is_not_fitted_to_the_base():
    base = {"layer0": gaussian(64, 64), "layer1": gaussian(48, 48, seed=1)}
    copy = nudged(base)
    suspect = {**copy, "layer0": np.linalg.qr(gaussian(64, 64, seed=2)).Q @ copy["layer0"]}
    assert align(base, suspect, list(base))["layer0"] is suspect["layer0"]
