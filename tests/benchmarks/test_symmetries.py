"""The disguises that alignment is measured against leave a network's function alone."""

import numpy as np
import pytest
import torch

from benchmarks.support import symmetries
from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import KINDS, TRANSFORMERS, weights


def outputs(kind, state):
    with torch.no_grad():
        output = networks.network(kind, state)(networks.example(kind))
    return getattr(output, "logits", output).numpy()


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *((kind, networks.permuted) for kind in KINDS),
        *((kind, networks.heads_rotated) for kind in TRANSFORMERS),
        *((kind, networks.stream_rotated) for kind in TRANSFORMERS),
    ],
)
def test_a_symmetry_changes_the_weights_and_not_the_outputs(kind, change):
    state = weights(kind)
    changed = change(kind, state)
    assert sum(not np.allclose(changed[name], state[name]) for name in networks.inner(state)) >= 6
    np.testing.assert_allclose(outputs(kind, changed), outputs(kind, state), atol=2e-4)


def test_folding_agrees_with_pytorch():
    state = weights("resnet")
    folded = symmetries.fold_batch_norms(state)
    shortcut = networks.network("resnet", state).layer2[0].downsample
    for name, tensor in torch.nn.utils.fuse_conv_bn_eval(*shortcut).named_parameters():
        np.testing.assert_allclose(folded[f"layer2.0.downsample.0.{name}"], tensor.detach(), 1e-4)
    assert not any("bn" in name for name in folded)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_removing_units_leaves_the_stream_and_the_heads(kind):
    state = weights(kind)
    before, after = (networks.groups(kind, each) for each in (state, networks.pruned(kind, state)))
    expected = [round(0.7 * g.count) if g.kind == "inner" else g.count for g in before]
    assert [group.count for group in after] == expected
