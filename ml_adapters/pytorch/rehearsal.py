"""The audit, with attacks that train and with the carriers that are read from answers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from ml_adapters.pytorch import attacks
from ml_adapters.pytorch.carriers.trainer import Trainer, read_copy
from ml_adapters.pytorch.classifier import norm_layers
from ml_adapters.pytorch.inputs import Examples, prepare
from ml_adapters.pytorch.students import reinitialised
from ml_adapters.pytorch.training import Device, workbench
from tracing import Registry
from tracing.attacks import Attack, alone, average
from tracing.audit import Audit, audit_release
from zkcred.arrays import Model, as_model


def audit(
    registry: Registry,
    module: nn.Module,
    *,
    name: str,
    inputs: Any,
    labels: Any = None,
    device: Device = None,
) -> Audit:
    """Rehearse training attacks on throwaway copies of a release, at no cost to its budget.

    `inputs` are the attacker's, so they should not be the release's own. With `labels`, the
    attacker also fine-tunes. `module` gives the architecture, which the students share.
    """
    release = registry.get_release(name)
    with workbench(module, release.base, device=device) as bench:
        model, examples = prepare(bench, inputs, labels)
        trainer = Trainer.of(release, bench, model, examples, max_cost=1)
        return audit_release(
            release,
            attacks=training_attacks(bench.module, examples, headed=model.head is not None),
            embedders=lambda throwaway: trainer.embedders(throwaway, bench) if trainer else {},
            read=partial(read_copy, bench, model),
        )


def training_attacks(module: nn.Module, examples: Examples, *, headed: bool) -> list[Attack]:
    """The attacks that `examples` and the architecture of `module` allow, on arrays."""
    inputs, labels = examples.inputs, examples.labels
    with workbench(module, seed=1) as bench:
        student = reinitialised(bench.module)
    distil = partial(attacks.distil, student=student, inputs=inputs)
    moves: dict[str, Callable[[nn.Module], nn.Module]] = {
        "distilled, T = 4": partial(distil, temperature=4),
        "distilled from top labels": partial(distil, temperature=0),
    }
    if headed:
        moves["features matched"] = partial(attacks.match_features, student=student, inputs=inputs)
    if norm_layers(module) and inputs.dtype.kind == "f":
        moves["BatchNorm reset and retuned"] = partial(
            attacks.retune_batch_norm, shape=inputs.shape[1:]
        )
    if labels is not None:
        tune = partial(attacks.fine_tune, inputs=inputs, labels=labels)
        moves["fine-tuned"] = tune
        moves["fine-tuned, then distilled"] = lambda copy: distil(tune(copy), temperature=4)
        if headed:
            moves["fine-tuned with a new head"] = partial(tune, new_head=True)

    def on_arrays(move: Callable[[nn.Module], nn.Module], copy: Model) -> Model:
        with workbench(module, copy) as bench:
            return as_model(move(bench.module).state_dict())

    def distil_pair(copies: Sequence[Model]) -> Model:
        return on_arrays(moves["distilled, T = 4"], average(copies))

    singles = [alone(name, partial(on_arrays, move)) for name, move in moves.items()]
    return [*singles, Attack("pair averaged, then distilled", 2, distil_pair)]
