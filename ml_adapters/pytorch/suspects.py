"""Examine a live module: by its weights and its answers at once, or by its feature margins."""

from torch import nn

from ml_adapters.blackbox import answers_of
from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.training import Device, Workbench, workbench
from tracing import Answers, Finding, Registry
from tracing.budget import DEFAULT_BUDGET, BudgetLike, parse_budget
from tracing.carriers.answers import as_rows
from tracing.carriers.feature import FeatureCarrier, MarginCertificate
from zkcred.arrays import Array
from zkcred.errors import MalformedInput, UnsupportedModel


def trace(
    registry: Registry,
    module: nn.Module,
    *,
    budget: BudgetLike | None = None,
    device: Device = None,
) -> Finding:
    """One investigation of a module of any architecture, on every carrier that can read it."""
    with workbench(module, device=device) as bench:
        answers = answers_on(registry, bench)
    return registry.trace(module.state_dict(), answers=answers, budget=budget)


def margin_certificate(
    registry: Registry,
    *,
    release: str,
    name: str,
    copy: nn.Module,
    student: nn.Module,
    budget: BudgetLike = DEFAULT_BUDGET,
) -> MarginCertificate:
    """How much of the feature mark in `name`'s `copy` is bound to survive in `student`.

    This studies robustness and accuses nobody. Keep it private: it shows scores below a threshold.
    """
    source = registry.get_release(release)
    carrier, code = source.carrier("feature"), source.code("feature")
    assert isinstance(carrier, FeatureCarrier)
    probes, features = carrier.arrays["probes"], []
    for module in (copy, student):
        with workbench(module) as bench:
            found = Classifier.of(bench, probes).observe(bench, probes).features
        features.append(as_rows(found, carrier.probing.width, "features"))
    level = parse_budget(budget) * code.scheme.share("symmetric", "positive") / source.capacity
    row = code.row(registry.recipient(name).slot)
    return carrier.certify_margins(code, row, features[0], features[1], float(level))


def answers_on(registry: Registry, bench: Workbench) -> list[Answers]:
    """What the bench's module answers to the probes of every release that fits it."""

    def outputs(probes: Array) -> list[Array]:
        try:
            model = Classifier.of(bench, probes)
        except (MalformedInput, UnsupportedModel):  # it is no classifier of such inputs
            return []
        return model.outputs(bench, probes)

    return answers_of(registry, outputs)
