"""What a copy costs: ResNet-18's features, GPT-2's perplexity and small networks' accuracy."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, mean_by
from benchmarks.support import data, networks, pretrained
from benchmarks.support.handouts import RECIPIENTS, handout
from tracing import attacks
from zkcred.arrays import Model, as_model


def issued(base: Model) -> Model:
    """One copy under a fresh key."""
    with handout(base) as out:
        return out.release.issue(RECIPIENTS[0])


@torch.no_grad()
def features(settings: Settings) -> list[Row]:
    with np.load(settings.data / "cifar10_test.npz") as archive:
        images = archive["x"][:: settings.pick(100, 10)]
    base, x = pretrained.weights(pretrained.RESNET18), pretrained.imagenet_inputs(images)

    def run(state: Model) -> torch.Tensor:
        network = pretrained.resnet18(state)
        return torch.cat([network.features(batch) for batch in x.split(10)])

    def error(state: Model) -> float:
        return 100 * float((run(state) - clean).norm() / clean.norm())

    clean = run(base)
    rounding = error(attacks.quantised(base, 8))
    errors = [error(issued(base)) for _ in range(settings.pick(5, 10))]
    return [{"copy, %": e, "int8, %": rounding, "ratio": e / rounding} for e in errors]


def help_passages(count: int) -> torch.Tensor:
    """Passages of 256 of GPT-2's tokens, each a batch of its own."""
    from transformers import AutoTokenizer

    # Not the language reference, on which the mark's strength was chosen.
    modules = ("decimal", "difflib", "email.message", "logging", "smtplib", "statistics")
    text = data.help_text(modules)
    tokens = AutoTokenizer.from_pretrained(pretrained.GPT2)(text, verbose=False)["input_ids"]
    passages = torch.tensor(tokens[: len(tokens) // 256 * 256]).reshape(-1, 1, 256)
    return passages[:: len(passages) // count][:count]


@torch.no_grad()
def perplexity(count: int, copies: int, issue: Callable[[Model], Model] = issued) -> list[Row]:
    passages = help_passages(count)

    def run(state: Model) -> float:
        network = pretrained.gpt2(state)
        return math.exp(sum(float(network(p, labels=p).loss) for p in passages) / len(passages))

    base = pretrained.weights(pretrained.GPT2)
    clean = run(base)
    marked = [run(issue(base)) for _ in range(copies)]
    return [{"base": clean, "copy": each, "change, %": 100 * (each / clean - 1)} for each in marked]


def accuracy(settings: Settings, name: str) -> list[Row]:
    fashion = data.load("fashion", settings.data)
    if name == "two-layer perceptron":
        torch.manual_seed(0)
        layers = torch.nn.Linear(784, 64), torch.nn.ReLU(), torch.nn.Linear(64, fashion.classes)
        network = torch.nn.Sequential(torch.nn.Flatten(), *layers)
    else:
        network = networks.build(name, fashion.shape, fashion.classes)
    networks.train(network, fashion.train, epochs=settings.pick(1, 5))
    base = {name: np.array(value) for name, value in as_model(network.state_dict()).items()}
    clean, rows = networks.accuracy(network, fashion.test), []
    for _ in range(settings.pick(5, 20)):
        network.load_state_dict({key: torch.from_numpy(v) for key, v in issued(base).items()})
        cost = clean - networks.accuracy(network, fashion.test)
        size = sum(value.size for value in base.values())
        rows.append({"network": name, "parameters": size, "accuracy": clean, "points lost": cost})
    return rows


def cells(settings: Settings) -> Mapping[str, Cell]:
    small = ("two-layer perceptron", "mlp", "tiny", "cnn", "cnn-bn", "deep")
    return {
        "ResNet-18": partial(features, settings),
        "GPT-2": partial(perplexity, settings.pick(32, 128), settings.pick(5, 10)),
        **{f"small {name}": partial(accuracy, settings, name) for name in small},
    }


def having(column: str, rows: list[Row]) -> list[Row]:
    return [row for row in rows if column in row]


EXPERIMENT = Experiment(
    "What the spread carrier costs",
    cells,
    [
        Table(
            "Relative change in ResNet-18's features",
            partial(having, "ratio"),
            note="CIFAR-10 test images at 224 pixels. Each row is one copy under a fresh key.",
        ),
        Table(
            "GPT-2's perplexity",
            partial(having, "change, %"),
            note="Passages of 256 tokens from the help texts of Python's library.",
        ),
        Table("Fashion-MNIST", lambda rows: mean_by(having("network", rows), "network")),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
