import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import zkcred
from benchmarks.support.data import Split
from benchmarks.support.federated import Schedule, Server, federate, load, shards, state_of
from benchmarks.support.networks import accuracy
from ml_adapters.pytorch.identity import IdentityLoss
from tests.seeds import shifted
from tracing import identity_marks


@pytest.fixture(scope="module")
def keys():
    with mock.patch("os.urandom", random.Random(shifted(0)).randbytes):
        return [zkcred.SecretKey.generate() for _ in range(11)]


def network(norm=nn.BatchNorm1d, width=4096):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), norm(width), nn.ReLU(), nn.Linear(width, 2))


def test_ten_clients_train_their_marks_into_one_aggregate_and_pass_the_combined_check(keys):
    x = np.random.default_rng(0).normal(size=(4000, 4)).astype(np.float32)
    data = Split(x, (x[:, 0] * x[:, 1] > 0).astype(np.int64))
    model, clients = network(), keys[:10]
    server, losses = (
        Server(state_of(model)),
        [IdentityLoss(model, key.public_key) for key in clients],
    )
    rounds = federate(
        model,
        shards(data[:2000], 10),
        server,
        Schedule(8, epochs=2, batch=50),
        penalty=lambda client, _: losses[client](),
    )
    assert len(list(rounds)) == 8
    assert accuracy(load(model, server.state), data[2000:]) > 85
    for key in clients:
        identity_marks.verify(key.public_key, identity_marks.prove(key, server.state), server.state)
    with pytest.raises(zkcred.InvalidProof, match="not in the model"):
        identity_marks.verify(
            keys[10].public_key, identity_marks.prove(keys[10], server.state), server.state
        )


@pytest.mark.parametrize("norm", [nn.LayerNorm, lambda width: nn.GroupNorm(4, width)])
def test_the_loss_is_zero_once_the_margin_is_met_and_moves_only_scales(keys, norm):
    model, key = network(norm, 512), keys[0].public_key
    loss, generator = IdentityLoss(model, key, weight=1), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        assert loss().item() == pytest.approx(256 * 0.1, rel=1e-4)  # equal scales project to zero
    loss().backward()
    assert [name for name, p in model.named_parameters() if p.grad is not None] == ["1.weight"]
    assert torch.equal(generator, torch.get_rng_state())
    marked = identity_marks.imprint(model.state_dict(), [key], identity_marks.Marking(margin=0.2))
    model.load_state_dict(
        {name: torch.tensor(value) for name, value in marked.items()}, assign=True
    )
    assert loss().item() == 0
