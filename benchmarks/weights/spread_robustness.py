"""Trace pretrained ResNet-18 and GPT-2 after each data-free attack, with 1,000 rows scored."""

import random
from collections.abc import Mapping
from functools import partial

import torch

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import pretrained
from benchmarks.support.handouts import RECIPIENTS, handout
from tracing import attacks
from tracing.attacks import Attack
from zkcred.arrays import Model, as_model

MODELS = {"ResNet-18": pretrained.RESNET18, "GPT-2": pretrained.GPT2}


def across_inputs(seed: int) -> list[Attack]:
    """GPT-2 stores its matrices transposed, so its output channels are the second axis."""
    return [
        Attack("int4, second axis", 1, lambda copies: attacks.quantised(copies[0], 4, axis=1)),
        Attack("30% noise, second axis", 1, lambda copies: attacks.noisy(copies[0], 0.3, seed, 1)),
        Attack(
            "int4 average of 8, second axis",
            8,
            lambda copies: attacks.quantised(attacks.average(copies), 4, axis=1),
        ),
    ]


def trained(model: str) -> Model:
    """The base after a few steps of Adam on random inputs, under the base's names."""
    torch.manual_seed(0)
    network = pretrained.resnet18() if model == "ResNet-18" else pretrained.gpt2()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for _ in range(3):
        if model == "ResNet-18":
            logits = network(torch.randn(8, 3, 64, 64))
        else:
            logits = network(torch.randint(1000, (1, 32))).logits[0]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.randint(1000, (len(logits),))).backward()
        optimizer.step()
    return as_model(getattr(network, "transformer", network).state_dict())


def measure(model: str, seed: int) -> list[Row]:
    rows, draw = [], random.Random(seed)
    with handout(pretrained.weights(MODELS[model])) as out:
        for attack in attacks.data_free(seed=seed) + across_inputs(seed):
            members = draw.sample(RECIPIENTS, attack.colluders)
            leak = attack.leak([out.copy(name) for name in members])
            rows.append({"leak": attack.name} | out.trace(leak, members))
        [other] = (repository for name, repository in MODELS.items() if name != model)
        unmarked = {
            "the base": out.release.base,
            "the base, int4": attacks.quantised(out.release.base, 4),
            "trained from the base": trained(model),
            "another architecture": pretrained.weights(other),
        }
        rows += [{"leak": name} | out.trace(suspect, []) for name, suspect in unmarked.items()]
    return [{"model": model, "run": seed} | row for row in rows]


def cells(settings: Settings) -> Mapping[str, Cell]:
    runs = range(settings.pick(1, 5))
    return {f"{model} {run}": partial(measure, model, run) for model in MODELS for run in runs}


EXPERIMENT = Experiment(
    "What the spread carrier survives",
    cells,
    [Table(note="Each run has a fresh key. Scores are in an innocent's standard deviations.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
