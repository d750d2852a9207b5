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
        *((kind, networks.heads_mixed) for kind in TRANSFORMERS),
        *((kind, networks.stream_rotated) for kind in TRANSFORMERS),
    ],
)
def test_a_symmetry_changes_the_weights_and_not_the_outputs(kind, change):
    state = weights(kind)
    changed = change(kind, state)
    assert sum(not np.allclose(changed[name], state[name]) for name in networks.inner(state)) >= 6
    np.testing.assert_allclose(outputs(kind, changed), outputs(kind, state), atol=2e-4)


def test_padding_and_twins_leave_a_llamas_outputs():
    state = weights("llama")
    changed = networks.padded("llama", networks.twinned("llama", state), 96, read_junk=10)
    changed = networks.stream_rotated("llama", changed)
    network = networks.network("llama", state)
    config = network.config
    config.hidden_size, config.intermediate_size = 2 * 96, 2 * 224
    config.rms_norm_eps /= 2
    wider = type(network)(config).eval()
    wider.load_state_dict({name: torch.tensor(array) for name, array in changed.items()})
    with torch.no_grad():
        logits = wider(networks.example("llama")).logits.numpy()
    np.testing.assert_allclose(logits, outputs("llama", state), atol=1e-3)


def test_padding_leaves_what_a_layer_reads_through_a_layer_norm():
    def first_units(state, epsilon):
        stream = torch.tensor(state["transformer.wte.weight"])
        gain, shift, matrix = (
            torch.tensor(state[f"transformer.h.0.{name}"])
            for name in ("ln_2.weight", "ln_2.bias", "mlp.c_fc.weight")
        )
        return torch.layer_norm(stream, gain.shape, gain, shift, epsilon) @ matrix

    state = weights("gpt2")
    changed = networks.stream_rotated("gpt2", networks.padded("gpt2", state, 96, read_junk=10))
    np.testing.assert_allclose(first_units(changed, 5e-6), first_units(state, 1e-5), atol=1e-3)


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
