"""Trace a suspect by what it answers: a Python callable, or an ONNX file of any architecture."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Any, TypeAlias

import numpy as np

from tracing import Answers, Finding, Registry, progress
from tracing.budget import BudgetLike, parse_budget
from tracing.carriers.interface import Observed
from tracing.carriers.probing import Runner
from tracing.formats import DEFAULT_LIMITS, Limits, describe
from zkcred.arrays import Array, as_array
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.outputs import PathLike

__all__ = ["answers_of", "ask", "onnx_answers", "trace"]

Suspect: TypeAlias = Callable[[Array], Any]


def trace(
    registry: Registry,
    suspect: Suspect,
    *,
    release: str,
    count: int | None = None,
    labels: bool = False,
    batch: int = 64,
    budget: BudgetLike | None = None,
) -> Finding:
    """Put `count` probes to `suspect`, a `batch` at a time, and trace its answers.

    It returns logits or probabilities for each input or, with `labels`, a class counted from 0.
    None stands for a refused input or batch. By default, all of the release's probes are used.
    """
    if budget is not None:
        parse_budget(budget)  # before any query is paid for
    source = registry.get_release(release)
    for kind, carrier in source.probed_carriers():
        if Observed.SCORES in carrier.observes:
            if count is None:
                count = carrier.most_probes(carrier.answer_kind(labels=labels))
            probes = registry.probes(release, count=count, labels=labels, kind=kind)
            answers = Answers(probes, ask(suspect, probes, batch))
            return registry.trace(answers=answers, budget=budget)
    raise UnsupportedModel(
        f"{source.name} has no carrier that shows in a model's outputs; "
        "make the release with ml_adapters.pytorch.release"
    )


def ask(suspect: Suspect, probes: Array, batch: int = 64) -> Array:
    """The suspect's answers as one array, with NaN wherever it gave None."""
    if batch < 1:
        raise MalformedInput(f"a batch holds at least one input, not {batch}")
    rows: list[Array | None] = []
    with progress.shown():
        for start in progress.track(range(0, len(probes), batch), "Querying"):
            rows += _replies(suspect, probes[start : start + batch])
    widths = {len(row) for row in rows if row is not None}
    if not widths:
        raise MalformedInput("the suspect answered no probe, so nothing was traced or charged")
    if len(widths) > 1:
        raise MalformedInput("the answers differ in length; give NaN for a class that is left out")
    gap = np.full(widths.pop(), np.nan)
    return np.stack([gap if row is None else row for row in rows])


def _replies(suspect: Suspect, probes: Array) -> list[Array | None]:
    replies = suspect(probes.copy())  # it may normalise them in place
    if replies is None:
        return [None] * len(probes)
    if not isinstance(replies, list | tuple):
        replies = np.atleast_1d(as_array(replies, "the suspect's reply"))
    if len(replies) != len(probes):
        raise MalformedInput(
            f"the suspect gave {len(replies)} answers to a batch of {len(probes)}; "
            "it must give one for each input, in order"
        )
    return [
        None if reply is None else as_array(reply, "an answer").astype(np.float64).ravel()
        for reply in replies
    ]


def onnx_answers(
    registry: Registry,
    path: PathLike,
    *,
    limits: Limits = DEFAULT_LIMITS,
    unread: list[str] | None = None,
) -> list[Answers]:
    """Run the probes of every release that fits an ONNX file, for `Registry.trace`.

    A graph that cannot be run within `limits` gives a warning and no answers, since its weights
    can still be read. Give the suspect's own list as `unread`, and the finding will say so too.
    """
    carriers = [each for release in registry.releases() for _, each in release.probed_carriers()]
    if not carriers:
        return []
    from ml_adapters.blackbox.onnx_graph import OnnxGraph

    features = any(Observed.FEATURES in carrier.observes for carrier in carriers)
    bases = (describe(carrier.context.base) for carrier in carriers)
    base_bytes = max(sum(spec.nbytes for spec in base.values()) for base in bases)
    try:
        graph = OnnxGraph(path, features=features, limits=limits, base_bytes=base_bytes)
        with closing(graph):
            return answers_of(registry, graph)
    except UnsupportedModel as error:
        logging.getLogger("zkcred").warning("%s; only its weights are traced", error)
        if unread is not None:
            unread.append(str(error))
        return []


def answers_of(registry: Registry, run: Runner) -> list[Answers]:
    """A local model's answers for every probed carrier whose inputs and classes it shares."""
    found = []
    for release in registry.releases():
        for kind, carrier in release.probed_carriers():
            if answered := carrier.ask(run):
                count, labels = len(answered.probes), answered.kind == Observed.LABELS
                logged = registry.probes(release.name, count=count, labels=labels, kind=kind)
                found.append(Answers(logged, answered.answers))
    return found
