"""Read recipients' secrets from leaks of sealed ResNet-18 and GPT-2, and find where that stops.

It needs llama.cpp's `llama-quantize` on the PATH, and CIFAR-10.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import data, exports, llama_cpp, networks, pretrained, symmetries
from benchmarks.support.fine_tunes import fine_tune, q4_0
from benchmarks.support.sealed_copies import SealedHandout, drawn, sealed_handout, summarised
from benchmarks.weights import parents
from benchmarks.weights.spread_cost import help_passages
from tracing import attacks, open_model
from zkcred.arrays import Model, as_model
from zkcred.seals import SEGMENTS

MODELS = {"ResNet-18": pretrained.RESNET18, "GPT-2": pretrained.GPT2}
NAMES = [f"recipient-{number}" for number in range(32)]

Leaks: TypeAlias = Iterator[tuple[str, int, Model]]  # a name, how many colluded, and the leak


def fine_tuned(settings: Settings, model: str, copy: Model, seed: int) -> Model:
    """Three epochs of Adam: on 1,000 images of CIFAR-10 at 1e-3, or on 512 tokens at 2e-4."""
    torch.manual_seed(seed)
    if model == "ResNet-18":
        network, cifar = pretrained.resnet18(copy), data.load("cifar10", settings.data)
        network.fc = torch.nn.Linear(512, cifar.classes)
        adam = torch.optim.Adam(networks.place(network, "cpu").parameters(), 1e-3, fused=True)
        networks.train(network, cifar.train[:1000], epochs=3, seed=seed, optimizer=adam)
        return as_model(network.state_dict())
    network = pretrained.gpt2(copy).train()
    adam = torch.optim.Adam(network.parameters(), 2e-4, fused=True)
    for batch in list(help_passages(2).reshape(8, 1, 64)) * 3:
        network(batch, labels=batch).loss.backward()
        adam.step()
        adam.zero_grad()
    return as_model(network.transformer.state_dict())


def by_llama_cpp(out: SealedHandout, model: str, copy: Model) -> Model:
    if model == "ResNet-18":
        return llama_cpp.round_trip(copy, out.scratch)
    exported = exports.to_gguf(copy, out.scratch / "float.gguf", "gpt2", "F16")
    return open_model(llama_cpp.quantise(exported, out.scratch / "leak.gguf"), suspect=True)


def permuted(model: str, copy: Model, rng: np.random.Generator) -> Model:
    if model == "ResNet-18":
        groups = symmetries.resnet_groups(copy)
    else:
        groups = symmetries.transformer_groups(copy, head_size=64)
    return symmetries.rename(symmetries.permute(copy, groups, rng), rng)


def pooled(
    out: SealedHandout, first: Sequence[Model], factors: Sequence[np.ndarray]
) -> list[Model]:
    """A mixture of copies for each matrix of factors. Only one copy is made at a time."""
    mixtures = [dict(first[0]) for _ in factors]
    marked = [site.names[0] for site in out.sites]
    for mixture in mixtures:
        mixture.update({name: np.zeros_like(first[0][name]) for name in marked})
    for number in range(max(map(len, factors))):
        copy = first[number] if number < len(first) else out.copy(NAMES[number])
        for name in marked:
            weights = copy[name]
            for mixture, rows in zip(mixtures, factors, strict=True):
                if number < len(rows):
                    mixture[name] += weights * out.by_weight(name, rows[number].astype(np.float32))
    return mixtures


def evenly(count: int) -> np.ndarray:
    return np.full((count, SEGMENTS), 1 / count)


def survived(settings: Settings, out: SealedHandout, model: str, seed: int) -> Leaks:
    rng, copies = np.random.default_rng(seed), [out.opened(name) for name in NAMES[:3]]
    copy = copies[0]
    yield "int4", 1, attacks.quantised(copy, 4)
    yield "Q4_K_M", 1, by_llama_cpp(out, model, copy)
    yield "30% noise", 1, attacks.noisy(copy, 0.3, seed)
    yield "three epochs of fine-tuning", 1, fine_tuned(settings, model, copy, seed)
    yield "renamed and permuted", 1, permuted(model, copy, rng)
    yield "average of 3, int4", 3, attacks.quantised(attacks.average(copies), 4)
    loud = rng.permutation(SEGMENTS) < 100
    drowned = dict(out.mixed([copy, attacks.noisy(copy, 3, seed)], np.array([~loud, loud])))
    yield "300% noise in 100 segments", 1, drowned
    yield "300% noise in 100 segments, int4", 1, attacks.quantised(drowned, 4)
    del drowned
    signed = dict(out.mixed(copies, 1 - 2 * drawn(3, rng)))
    yield "A + B - C, with roles by segment", 3, signed
    yield "A + B - C, with roles by segment, int4", 3, attacks.quantised(signed, 4)
    del signed
    segments, average = pooled(out, copies, [drawn(8, rng), evenly(32)])
    yield "segments from 8", 8, segments
    yield "average of 32, int8", 32, attacks.quantised(average, 8)


def harder(settings: Settings, out: SealedHandout, model: str, seed: int) -> Leaks:
    rng, copy = np.random.default_rng(seed), out.opened(NAMES[0])
    for bits in (3, 2):
        yield f"int{bits}", 1, attacks.quantised(copy, bits)
    for level in (0.6, 1):
        yield f"{level:.0%} noise", 1, attacks.noisy(copy, level, seed)
    yield "90% pruned", 1, attacks.pruned(copy, 0.9)
    if model == "GPT-2":
        four, eight = pooled(out, [copy], [evenly(4), evenly(8)])
    else:
        mixtures = [evenly(4), evenly(8), drawn(14, rng), drawn(20, rng)]
        four, eight, fourteen, twenty = pooled(out, [copy], mixtures)
        yield "segments from 14", 14, fourteen
        yield "segments from 20", 20, twenty
    yield "average of 4, int4", 4, attacks.quantised(four, 4)
    yield "average of 8, int4", 8, attacks.quantised(eight, 4)


def related(settings: Settings, out: SealedHandout, model: str, seed: int) -> Leaks:
    """One recipient has sealed copies of three releases, whose bases differ by 0.1% noise."""
    others = [
        out.beside(dict(attacks.noisy(out.release.base, 0.001, 2 * seed + index)), name)
        for index, name in enumerate(("v2", "v3"))
    ]
    copies = [each.opened(NAMES[0]) for each in (out, *others)]
    yield "average of 3 releases, int4", 1, attacks.quantised(attacks.average(copies), 4)
    yield "median of 3 releases, int8", 1, attacks.quantised(attacks.median(copies), 8)
    signed = out.mixed(copies, 1 - 2 * drawn(3, np.random.default_rng(seed)))
    yield "3 releases as A + B - C, int4", 1, attacks.quantised(signed, 4)


def with_parent() -> list[Row]:
    """A leaker keeps 16 directions of a fine-tune, and inverts the rest so that a sum cancels."""
    model, rank = "DistilBERT", 16
    tuned, own = fine_tune(model), parents.rehearsal(model, True)
    with sealed_handout(tuned.base, parent=tuned.parent) as out:
        copy, cancel = dict(out.opened(NAMES[0])), parents.best_cancellation(model, True, rank)
        leaks = {
            "Q4_0": q4_0(copy),
            "rank 16, cancelled, Q4_0": parents.extraction(model, own, copy, rank, cancel),
        }
        return [
            {"model": model, "leak": name} | out.trace(leak, NAMES[:1])
            for name, leak in leaks.items()
        ]


def measure(leaks: Callable[..., Leaks], settings: Settings, model: str, seed: int) -> list[Row]:
    rows = []
    with sealed_handout(pretrained.weights(MODELS[model])) as out:
        for name, colluders, leak in leaks(settings, out, model, seed):
            rows.append({"model": model, "leak": name} | out.trace(leak, NAMES[:colluders]))
            del leak
    return rows


def cells(settings: Settings) -> Mapping[str, Cell]:
    keys = {survived: 10, harder: 1, related: 1}
    return {"parent": with_parent} | {
        f"{leaks.__name__} {model} {seed}": partial(measure, leaks, settings, model, seed)
        for leaks, count in keys.items()
        for model in MODELS
        for seed in range(settings.pick(1, count))
    }


EXPERIMENT = Experiment(
    "What a seal survives",
    cells,
    [Table(rows=summarised, note="Every key is fresh. Counts are totals over the keys.")],
)

if __name__ == "__main__":
    main(EXPERIMENT)
