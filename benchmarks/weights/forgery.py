"""Framing a recipient from its API's answers, beside real leaks: where do the two part?"""

import itertools
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Cell, Experiment, Row, Settings, Table, main
from benchmarks.support import forgers, pretrained
from benchmarks.support.handouts import RECIPIENTS, Handout, handout
from benchmarks.weights.spread_cost import having
from tracing import attacks
from tracing.records.forgery import BEYOND_ANSWERS, numbers_to_forge, weight_scores
from zkcred.arrays import Model

VICTIM, FORGER = RECIPIENTS[:2]
PASSAGE, BATCH = 250, 500  # tokens
TOPS = (5, 20)
STEPS = (4, 16, 64)  # the size of the forger's change, in units of the mark's own
PERCEPTRONS = {  # the widths of the layers, and the forger's learning rate
    "small perceptron": ((20, 256, 288, 320, 10), 0.004),
    "wide perceptron": ((512, 2200, 2232, 2264, 1000), 0.002),
}


def assess(out: Handout, suspect: Model) -> Row:
    """What a trace says of the victim. Its figure is computed even if it is not certified."""
    suspect = dict(suspect)
    scores = {entry.name: entry.score for entry in out.registry.trace(suspect).accused}
    others = [name for name in scores if name != VICTIM]
    slots = [out.registry.recipient(name).slot for name in (VICTIM, *others)]
    readout, code = out.release.carrier("spread").read(suspect), out.release.code("spread")
    figure = numbers_to_forge(readout, code, slots)[0]
    return {
        "certified at": scores.get(VICTIM),
        "others certified": len(others),
        "z squared": int(weight_scores(readout, code, slots)[0][0] ** 2),
        "numbers to forge": figure,
        "beyond answers": figure >= BEYOND_ANSWERS,
    }


def leaks(model: str) -> Iterator[Row]:
    """Real leaks of the victim's copy, and the most that forgers could gain by pooling copies."""
    base = pretrained.weights(pretrained.GPT2) if model == "GPT-2" else state(perceptron(model))
    with handout(base) as out:
        copies = [out.copy(name) for name in RECIPIENTS[:32]]
        suspects = {
            "as issued": copies[0],
            "int8": attacks.quantised(copies[0], 8),
            "int4": attacks.quantised(copies[0], 4),
            "30% noise": attacks.noisy(copies[0], 0.3),
            **{f"average of {count}": attacks.average(copies[:count]) for count in (3, 8, 32)},
            "average of 8, int4": attacks.quantised(attacks.average(copies[:8]), 4),
        }
        for leak, suspect in suspects.items():
            yield {"model": model, "leak": leak, **assess(out, suspect)}
        for count in (2, 8):
            suspect = pooled(copies[1 : 1 + count], copies[0])
            yield {"model": model, "copies pooled": count, **assess(out, suspect)}


def pooled(copies: list[Model], victim: Model) -> Model:
    """The victim's weights wherever `copies` differ. That takes one bit for each code position."""
    forged = {}
    for name, own in copies[0].items():
        agreed = np.logical_and.reduce([copy[name] == own for copy in copies[1:]])
        forged[name] = np.where(agreed, own, victim[name])
    return forged


def marked_layers(out: Handout, network: nn.Module) -> dict[str, nn.Module]:
    names = [site.names[0] for site in out.release.carrier("spread").sites]
    return {name: network.get_submodule(name.removesuffix(".weight")) for name in names}


def passages() -> Tensor:
    """Python's language reference, as shuffled passages of GPT-2's tokens."""
    from transformers import AutoTokenizer

    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # topics overlap
    text = " ".join(" ".join(paragraphs).split())
    tokens = AutoTokenizer.from_pretrained(pretrained.GPT2)(text, verbose=False)["input_ids"]
    cut = torch.tensor(tokens[: len(tokens) // PASSAGE * PASSAGE]).reshape(-1, PASSAGE)
    return cut[torch.randperm(len(cut), generator=torch.Generator().manual_seed(0))]


class LanguageForger:
    """It holds its own copy of GPT-2, and sees the top log-probabilities of the victim's."""

    def __init__(self, out: Handout) -> None:
        self.out, self.copy = out, dict(out.copy(FORGER))
        self.own, self.served = pretrained.gpt2(self.copy), pretrained.gpt2(out.copy(VICTIM))
        self.layers = marked_layers(out, self.own.transformer)
        text = passages()
        self.held_out, self.batches = text[:4], text[4:].split(BATCH // PASSAGE)
        self.whitener = forgers.Whitener(
            self.layers, lambda batch: self.observe(batch)[max(TOPS)][0], self.batches[:12]
        )
        self.clean = self.perplexity(self.copy)

    def observe(self, batch: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """For each of `TOPS`, the forger's outputs and r, with tokens weighted about alike."""
        with torch.no_grad():
            answers, tokens = self.served(batch).logits.topk(max(TOPS))
        hidden = self.own.transformer(batch).last_hidden_state
        logits = (self.own.lm_head.weight.detach()[tokens] * hidden[:, :, None]).sum(-1)
        observed = {}
        for top in TOPS:
            own, served = centred(logits[..., :top]), centred(answers[..., :top])
            r = served - own.detach()
            power = r.square().mean(-1, keepdim=True)
            weight = (power + power.mean()).rsqrt()
            observed[top] = own * weight, r * weight
        return observed

    @torch.no_grad()
    def perplexity(self, weights: Model) -> float:
        changed = {f"transformer.{name}": torch.tensor(weights[name]) for name in self.layers}
        arguments = {"input_ids": self.held_out, "labels": self.held_out}
        return math.exp(torch.func.functional_call(self.own, changed, (), arguments).loss)

    def sweep(self, change: forgers.Matrices, **setting: Any) -> Iterator[Row]:
        """Add `change` to the forger's copy, shaped like the mark, at each of `STEPS`."""
        shaped = {}
        for site in self.out.release.carrier("spread").sites:
            name = site.names[0]
            shaped[name] = forgers.levelled(change[name]).numpy() * np.outer(
                site.rows, site.columns
            )
        for step in STEPS:
            forged = self.copy | {name: self.copy[name] + step * shaped[name] for name in shaped}
            cost = {"perplexity": self.perplexity(forged), "own perplexity": self.clean}
            yield {**setting, "step": step, **assess(self.out, forged), **cost}


def centred(logits: Tensor) -> Tensor:
    """Log-probabilities hide the logits' level."""
    return logits - logits.mean(-1, keepdim=True)


def language_model(checkpoints: list[int], iterations: int) -> Iterator[Row]:
    with handout(pretrained.weights(pretrained.GPT2)) as out:
        forger = LanguageForger(out)
        yield from one_pass(forger, checkpoints)
        forger.own.set_attn_implementation("eager")  # the fused one has no second derivative
        outputs, r = forger.observe(forger.batches[0])[20]
        change = forgers.conjugate_gradients(forger.whitener, outputs, r, iterations)
        yield from forger.sweep(change, tokens=BATCH, top=20, method="conjugate gradients")


def one_pass(forger: LanguageForger, checkpoints: list[int]) -> Iterator[Row]:
    """Sum J^T r over the text, and forge from what has been summed at each checkpoint."""
    methods = [
        (5, "plain", dict),
        (5, "inputs whitened", forger.whitener.of_inputs),
        (5, "both sides whitened", forger.whitener.of_both),
        (20, "both sides whitened", forger.whitener.of_both),
    ]
    sums = {top: dict.fromkeys(forger.layers, 0) for top in TOPS}
    for index in range(max(checkpoints) // BATCH):
        for top, (outputs, r) in forger.observe(forger.batches[index]).items():
            for name, gradient in forgers.transposed_product(forger.layers, outputs, r).items():
                sums[top][name] += gradient
        tokens = (index + 1) * BATCH
        if tokens in checkpoints:
            for top, method, whiten in methods:
                yield from forger.sweep(whiten(sums[top]), tokens=tokens, top=top, method=method)


def perceptron(model: str, weights: Model | None = None) -> nn.Module:
    """An untrained network. All its units are active, so all its weights show in its answers."""
    torch.manual_seed(0)
    widths, _ = PERCEPTRONS[model]
    modules = []
    for inputs, outputs in itertools.pairwise(widths):
        modules += [nn.Linear(inputs, outputs), nn.ReLU()]
        nn.init.normal_(modules[-2].weight, std=inputs**-0.5)
    network = nn.Sequential(*modules[:-1])
    if weights is not None:
        network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return network


def state(network: nn.Module) -> Model:
    return {name: value.numpy().copy() for name, value in network.state_dict().items()}


def classifier(model: str, queries: int, checkpoints: list[int]) -> Iterator[Row]:
    """The forger trains its own copy to give all of the victim's logits on random inputs."""
    widths, rate = PERCEPTRONS[model]
    with handout(state(perceptron(model))) as out:
        own, served = (perceptron(model, out.copy(name)) for name in (FORGER, VICTIM))
        inputs = torch.randn(queries, widths[0])
        with torch.no_grad():
            answers = served(inputs)
        training = forgers.least_squares(own, marked_layers(out, own), inputs, answers, rate)
        for epoch in range(1, max(checkpoints) + 1):
            next(training)
            if epoch in checkpoints:
                setting = {"queries": queries, "numbers seen": answers.numel(), "epochs": epoch}
                yield {"model": model, **setting, **assess(out, state(own))}


def cells(settings: Settings) -> Mapping[str, Cell]:
    small, wide = PERCEPTRONS
    tokens = settings.pick([500], [500, 5000, 50_000])
    return {
        "GPT-2, forged": partial(language_model, tokens, settings.pick(4, 16)),
        **{
            f"{small}, {queries} queries": partial(classifier, small, queries, [10, 100])
            for queries in settings.pick([500, 5000], [500, 5000, 50_000])
        },
        f"{wide}, forged": partial(classifier, wide, settings.pick(5000, 50_000), [1, 2]),
        **{f"{model}, leaks": partial(leaks, model) for model in ("GPT-2", *PERCEPTRONS)},
    }


EXPERIMENT = Experiment(
    "Forging a mark from answers",
    cells,
    [
        Table("Forgeries of GPT-2", partial(having, "tokens")),
        Table("Forgeries of classifiers", partial(having, "queries")),
        Table(
            "Forgers who pool their copies",
            partial(having, "copies pooled"),
            note="They are given the victim's bits wherever their copies differ.",
        ),
        Table("Real leaks", partial(having, "leak")),
    ],
)

if __name__ == "__main__":
    main(EXPERIMENT)
