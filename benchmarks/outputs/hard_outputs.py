"""The default mark, from the outputs of pruned, fine-tuned and distilled copies of a small CNN.

The data, the network and the attacks are those of the comparison with TraMark.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

import tracing
from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main, mean_by
from benchmarks.papers.tramark import CLIENTS, QUERIES, SERVERS, Run, attacked, unmarked
from benchmarks.support import networks
from benchmarks.support.federated import load
from benchmarks.support.handouts import outcome, summarised
from ml_adapters import pytorch
from ml_adapters.pytorch.attacks import distil
from zkcred.arrays import Array

_FIRST_LABELS = 500  # of ordinary images, which show how the suspect was pruned
_HARD = ("pruned 70%", "fine-tuned")
_STUDENTS = 2  # of the ten copies, since each takes a training run


def from_labels(registry: tracing.Registry, run: Run, suspect: nn.Module) -> tracing.Finding:
    def api(inputs: Array) -> torch.Tensor:
        return networks.logits(suspect, inputs).argmax(1)

    module, first = run.network(), run.fashion.train.x[:_FIRST_LABELS]
    ties = pytorch.tied_inputs(
        registry, module, first, release="v1", count=QUERIES, labels=api(first)
    )
    return pytorch.trace_outputs(registry, module, ties, api(ties), release="v1")


def from_logits(registry: tracing.Registry, run: Run, suspect: nn.Module) -> tracing.Finding:
    inputs = run.fashion.train.x[:QUERIES]
    outputs = networks.logits(suspect, inputs)
    return pytorch.trace_outputs(registry, run.network(), inputs, outputs, release="v1")


def suspects(run: Run, base: nn.Module, copies: Mapping) -> Iterator[tuple[str, str, nn.Module]]:
    """Each leak's name, its owner and its network."""
    changed = [(name, leaks) for name, leaks in attacked(run, copies) if name in _HARD]
    for name, leaks in [("as issued", copies), *changed]:
        for client in CLIENTS[: run.settings.pick(5, 10)]:
            yield name, client, load(run.network(), leaks[client])
    inputs = run.fashion.train.x[SERVERS : 2 * SERVERS]
    for client in CLIENTS[:_STUDENTS]:
        teacher = load(run.network(), copies[client])
        fresh = networks.build("deep", run.fashion.shape, 10, run.seed + 1)
        yield "distilled into a new network", client, distil(teacher, fresh, inputs, epochs=8)
        near = distil(teacher, deepcopy(base), inputs, epochs=2, rate=1e-4)
        yield "distilled into the base", client, near


def measure(run: Run) -> Iterator[Row]:
    base = load(run.network(), unmarked(run.settings, run.split, run.seed)[-1])
    with TemporaryDirectory() as folder:
        registry = tracing.Registry.create(Path(folder, "registry"), total_budget="1e-2")
        registry.enroll_many(CLIENTS)
        release = registry.release(base.state_dict(), name="v1", capacity=len(CLIENTS))
        copies = {client: release.issue(client) for client in CLIENTS}
        yield {"leak": "the base", "accuracy": networks.accuracy(base, run.fashion.test[:2000])}
        for name, client, suspect in suspects(run, base, copies):
            accuracy = networks.accuracy(suspect, run.fashion.test[:2000])
            for seen, trace in {"labels": from_labels, "logits": from_logits}.items():
                found = outcome(partial(trace, registry, run, suspect), [client])
                yield {"leak": name, "seen": seen, "accuracy": accuracy} | found


def cells(settings: Settings) -> Mapping[str, Cell]:
    seeds = range(1, 1 + settings.pick(1, 5))
    return {f"seed {seed}": partial(measure, Run(settings, "IID", seed)) for seed in seeds}


EXPERIMENT = Experiment(
    "The default mark in the outputs of changed copies",
    cells,
    [
        Table(
            "Who is named",
            lambda rows: summarised([r for r in rows if "seen" in r], "leak", "seen"),
        ),
        Table(
            "Accuracy",
            lambda rows: mean_by(
                ({"leak": r["leak"], "accuracy": r["accuracy"]} for r in rows), "leak"
            ),
        ),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
