"""Trace an average of three ResNet-18 copies that was retrained, permuted and exported as int8."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import data, exports, networks, pretrained, symmetries
from benchmarks.weights.leaks import RECIPIENTS, issued
from tracing import attacks
from zkcred.arrays import as_model


def measure(settings: Settings, colluders: int, seed: int) -> list[Row]:
    cifar = data.load("cifar10", settings.data)
    base, guilty = pretrained.weights(pretrained.RESNET18), RECIPIENTS[:colluders]
    with issued(base) as release:
        network = pretrained.resnet18(
            attacks.average([release.copy(name) for name in guilty]) if guilty else base
        )
        torch.manual_seed(seed)
        network.fc = torch.nn.Linear(512, cifar.classes)
        adam = torch.optim.Adam(
            networks.place(network, settings.device).parameters(), 1e-3, fused=True
        )
        networks.train(
            network, cifar.train, epochs=3, seed=seed, device=settings.device, optimizer=adam
        )
        state = as_model(network.cpu().state_dict())
        state = symmetries.permute(
            state, symmetries.resnet_groups(state), np.random.default_rng(seed)
        )
        network.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
        onnx = exports.to_onnx(network, torch.zeros(1, *cifar.shape), release.folder / "float.onnx")
        found = release.trace(exports.to_int8(onnx, release.folder / "int8.onnx"))
    named = set(found.pop("named"))
    return [
        {
            "suspect": f"average of {colluders}" if guilty else "unmarked base",
            "seed": seed,
            "accuracy %": networks.accuracy(network, cifar.test, settings.device),
            "colluders named": len(named.intersection(guilty)),
            "innocents named": len(named.difference(guilty)),
            **found,
        }
    ]


def cells(settings: Settings) -> Mapping[str, Cell]:
    return {
        f"{colluders} copies, seed {seed}": partial(measure, settings, colluders, seed)
        for seed in range(settings.pick(1, 5))
        for colluders in (3, 0)
    }


EXPERIMENT = Experiment(
    "A retrained, permuted and quantised average",
    cells,
    [
        Table(
            note="Three epochs of Adam at a constant 1e-3 on CIFAR-10 at 32 x 32, with a new head. "
            "The score is the weakest colluder's, and the accuracy is before quantisation."
        )
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
