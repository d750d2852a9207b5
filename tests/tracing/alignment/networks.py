"""Small networks with the names and structure of real ones, and a check of their alignment."""

from functools import cache

import numpy as np
import torch
from torch import nn

from benchmarks.support import symmetries
from benchmarks.support.pretrained import Block
from tests.seeds import shifted
from tracing import attacks
from tracing.alignment import align

HEAD_SIZE = 16
TRANSFORMERS = ["gpt2", "vit", "llama"]
KINDS = ["resnet", *TRANSFORMERS]


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(32)
        self.layer1 = nn.Sequential(Block(32, 32), Block(32, 32))
        self.layer2 = nn.Sequential(Block(32, 64), Block(64, 64))
        self.fc = nn.Linear(64, 10)

    def forward(self, x):
        return self.fc(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())).mean((2, 3)))


def _untrained(kind):
    if kind == "resnet":
        return ResNet()
    import transformers as hf

    text = {"vocab_size": 500, "tie_word_embeddings": False, "use_cache": False}
    text |= {"bos_token_id": 0, "eos_token_id": 0}
    sizes = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 6}
    if kind == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_positions=40, **sizes, **text))
    if kind == "llama":
        config = hf.LlamaConfig(intermediate_size=224, num_key_value_heads=3, **sizes, **text)
        return hf.LlamaForCausalLM(config)
    config = hf.ViTConfig(
        intermediate_size=224, image_size=16, patch_size=8, num_labels=10, **sizes
    )
    return hf.ViTForImageClassification(config)


@cache
def weights(kind, seed=0):
    """Random weights, with gains and biases as uneven as trained ones. Callers share them."""
    rng = np.random.default_rng(seed)
    state = {}
    for name, tensor in _untrained(kind).state_dict().items():
        if tensor.ndim == 0:
            state[name] = tensor.numpy()
        elif tensor.ndim == 1 and name.endswith(("weight", "running_var")):
            state[name] = rng.uniform(0.5, 1.5, tensor.shape).astype(np.float32)
        else:
            state[name] = rng.normal(0, 0.07, tensor.shape).astype(np.float32)
    return state


def network(kind, state):
    module = _untrained(kind)
    module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    return module.eval()


def example(kind):
    generator = torch.Generator().manual_seed(shifted(0))
    if kind in ("gpt2", "llama"):
        return torch.randint(500, (2, 12), generator=generator)
    return torch.randn(2, 3, 16, 16, generator=generator)


def groups(kind, state):
    if kind == "resnet":
        return symmetries.resnet_groups(state)
    return symmetries.transformer_groups(state, HEAD_SIZE)


def permuted(kind, state, seed=0):
    return symmetries.permute(state, groups(kind, state), np.random.default_rng(seed))


def heads_rotated(kind, state):
    return symmetries.rotate_heads(state, groups(kind, state), np.random.default_rng(0))


def stream_rotated(kind, state):
    return symmetries.rotate_stream(state, groups(kind, state)[0], np.random.default_rng(0))


def turned(llama, turn):
    """Multiply the stream by a given matrix, with no regard for the norms' gains."""
    slots = groups("llama", llama)[0].slots
    return {name: llama[name] @ turn if axis else turn.T @ llama[name] for name, axis, *_ in slots}


def heads_mixed(kind, state):
    return symmetries.mix_heads(state, groups(kind, state), np.random.default_rng(0))


def twinned(kind, state):
    return symmetries.twin_units(state, groups(kind, state))


def padded(kind, state, extra=8, **junk):
    rng = np.random.default_rng(1)
    return symmetries.pad_stream(state, groups(kind, state)[0], rng, extra, **junk)


def pruned(kind, state):
    return symmetries.remove_channels(state, groups(kind, state), 0.3)


def renamed(state):
    return symmetries.rename(state, np.random.default_rng(0))


def inner(state):
    """The matrices and kernels of the numbered layers, which is what a carrier marks."""
    return [name for name in state if state[name].ndim > 1 and (".h." in name or "layer" in name)]


def nudged(base, level=0.02, seed=1):
    return dict(attacks.noisy(base, level, seed))


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_restored(base, suspect, copy, names=None, least=1.0):
    """Each number that comes back is the copy's, and at least the share `least` come back."""
    names = names or inner(base)
    aligned = align(base, suspect, names)
    assert list(aligned) == names
    for name in names:
        values = aligned[name]
        found = ~np.isnan(values)
        assert values.shape == base[name].shape
        assert np.array_equal(values[found], copy[name][found]), name
        assert found.mean() >= least, name
    return aligned
