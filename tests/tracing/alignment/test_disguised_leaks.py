"""A disguised copy is traced to its owner, and the same disguise of the base to nobody."""

from functools import cache

import numpy as np
import pytest
import torch

from benchmarks.support import exports, symmetries
from tests.registries import names, seeded_registry
from tests.tracing.alignment import networks
from tests.tracing.alignment.networks import KINDS, TRANSFORMERS, renamed, weights
from tracing import attacks, open_model
from zkcred.errors import UnsupportedModel

PEOPLE = ["alice", "bob", "carol", "dave"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    @cache
    def release(kind):
        registry = seeded_registry(tmp_path_factory.mktemp(kind) / "registry")
        registry.enroll_many(PEOPLE)
        release = registry.release(weights(kind), name="v1")
        return registry, {name: release.issue(name) for name in PEOPLE}

    return release


def int8(kind, state):
    return dict(attacks.quantised(state, 8))


def folded(kind, state):
    return symmetries.fold_batch_norms(state)


def signs_flipped(kind, state):
    rng = np.random.default_rng(0)
    for name in networks.inner(state):
        signs = np.outer(*(rng.choice([-1, 1], length) for length in state[name].shape[:2]))
        state = {**state, name: (state[name].T * signs.T).T.astype(np.float32)}
    return state


def first_layer_dropped(kind, state):
    return {name: array for name, array in state.items() if ".0." not in name}


def sliced(kind, state):
    stream = networks.groups(kind, state)[0]._replace(kind="inner")
    return symmetries.remove_channels(state, [stream], 0.25)


def sharded(kind, state):
    """As for tensor parallelism, and along either axis."""
    shards = dict(state)
    for number, name in enumerate(networks.inner(state)):
        for part, shard in enumerate(np.array_split(shards.pop(name), 2, axis=number % 2)):
            shards[f"{name}.{part}"] = shard
    return shards


def fine_tuned(kind, state):
    network, inputs = networks.network(kind, state).train(), networks.example(kind)
    adam = torch.optim.Adam(network.parameters(), 1e-3)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for _ in range(10):
            adam.zero_grad()
            output = network(inputs)
            logits = getattr(output, "logits", output)
            (logits - torch.randn_like(logits)).square().mean().backward()
            adam.step()
    return {name: tensor.numpy() for name, tensor in network.state_dict().items()}


permuted, pruned = networks.permuted, networks.pruned
DISGUISES = [
    *((kind, [fine_tuned, permuted, pruned, int8]) for kind in KINDS),
    *((kind, [permuted, signs_flipped]) for kind in ("resnet", "gpt2")),
    *((kind, [permuted, first_layer_dropped]) for kind in ("resnet", "llama")),
    *(
        (kind, [fine_tuned, permuted, networks.heads_rotated, networks.stream_rotated, int8])
        for kind in TRANSFORMERS
    ),
    ("resnet", [permuted, pruned, folded]),
    ("llama", [networks.stream_rotated, sliced]),
    ("llama", [permuted, sharded]),
]


def label(value):
    return value if isinstance(value, str) else "+".join(step.__name__ for step in value)


@pytest.mark.parametrize(("kind", "steps"), DISGUISES, ids=label)
def test_a_disguise_hides_no_owner_and_invents_none(released, kind, steps):
    registry, copies = released(kind)
    for state, expected in ((copies["bob"], ["bob"]), (weights(kind), [])):
        for step in steps:
            state = step(kind, state)
        assert names(registry.trace(renamed(state)).accused) == expected


@pytest.mark.parametrize("kind", ["resnet", "vit", "gpt2"])
def test_a_permuted_average_is_traced_from_onnx_in_float_and_int8(released, tmp_path, kind):
    registry, copies = released(kind)
    state = permuted(kind, dict(attacks.average([copies[name] for name in PEOPLE[:3]])))
    path = exports.to_onnx(
        networks.network(kind, state), networks.example(kind), tmp_path / "a.onnx"
    )
    for leak in (path, exports.to_int8(path, tmp_path / "b.onnx")):
        with open_model(leak, suspect=True) as suspect:
            assert names(registry.trace(suspect).accused) == PEOPLE[:3]


@pytest.mark.parametrize("precision", ["F16", "Q8_0", "Q4_0"])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_layouts_of_llama_cpp_are_traced_in_full(released, tmp_path, kind, precision):
    registry, copies = released(kind)
    path = exports.to_gguf(copies["carol"], tmp_path / "leak.gguf", kind, precision, heads=6)
    with open_model(path, suspect=True) as suspect:
        finding = registry.trace(suspect)
    coverage = finding.readings[0].coverage
    assert names(finding.accused) == ["carol"]
    assert coverage.fit > 0.95
    assert coverage.read > 0.8 * coverage.total


def test_the_finding_says_how_much_matched_and_what_was_undone(released):
    registry, copies = released("resnet")
    suspect = pruned("resnet", permuted("resnet", copies["alice"]))
    coverage = registry.trace(suspect).readings[0].coverage
    assert 0.65 < coverage.read / coverage.total < 0.75
    assert coverage.notes == ("permuted channels", "removed channels")


def junk_padded(kind, state):
    return networks.padded(kind, state, read_junk=100)


def noisily_padded(kind, state):
    return networks.padded(kind, state, 32, read_junk=3, written_junk=0.3)


rotated, mixed, twinned = networks.stream_rotated, networks.heads_mixed, networks.twinned
NOTES = {
    networks.padded: {"padded residual stream"},
    junk_padded: {"padded residual stream"},
    noisily_padded: {"padded residual stream"},
    rotated: {"rotated residual stream"},
    mixed: {"mixed channels"},
    twinned: {"fused or padded tensors"},
    permuted: {"permuted channels"},
    int8: set(),
}
WIDENINGS = [
    *((kind, [networks.padded, rotated]) for kind in TRANSFORMERS),
    *((kind, [junk_padded, rotated]) for kind in TRANSFORMERS),
    *((kind, [noisily_padded, rotated, int8]) for kind in TRANSFORMERS),
    ("llama", [twinned]),
    ("llama", [mixed]),
    ("llama", [twinned, rotated]),
    ("llama", [mixed, rotated]),
    ("llama", [mixed, twinned, rotated]),
    ("llama", [mixed, twinned, permuted, junk_padded, rotated]),
]


@pytest.mark.parametrize(("kind", "steps"), WIDENINGS, ids=label)
def test_padding_twins_and_mixing_hide_no_owner_and_are_named(released, kind, steps):
    registry, copies = released(kind)
    for state, expected in ((copies["bob"], ["bob"]), (weights(kind), [])):
        for step in steps:
            state = step(kind, state)
        finding = registry.trace(state)
        assert names(finding.accused) == expected
        assert set(finding.readings[0].coverage.notes) == set().union(*map(NOTES.get, steps))


def test_other_weights_and_another_architecture_each_give_their_own_error(released):
    registry, _ = released("resnet")
    with pytest.raises(UnsupportedModel, match="its weights fit no base"):
        registry.trace(weights("resnet", seed=1))
    with pytest.raises(UnsupportedModel, match="no carrier of any release matches"):
        registry.trace(weights("gpt2"))
