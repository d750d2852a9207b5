"""Release a live module, and issue copies that `load_state_dict` takes."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn

from ml_adapters.pytorch.carriers.planning import check_request, make_plans
from ml_adapters.pytorch.carriers.recipe import Request, Setup
from ml_adapters.pytorch.carriers.trainer import Trainer
from ml_adapters.pytorch.inputs import prepare
from ml_adapters.pytorch.suspects import answers_on
from ml_adapters.pytorch.training import Device, as_tensor, workbench
from tracing import Registry, Release
from tracing.carriers.interface import Embedder
from zkcred.arrays import ModelLike, as_model
from zkcred.errors import MalformedInput
from zkcred.outputs import PathLike

DEFAULT_MAX_COST = 0.01


def release(
    registry: Registry,
    module: nn.Module,
    *,
    name: str,
    inputs: Any,
    max_cost: float = DEFAULT_MAX_COST,
    carriers: str | Sequence[str] = ("spread", "function"),
    labels: Any = None,
    students: int = 3,
    colluders: int = 8,
    capacity: int | None = None,
    trained_on: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    parent: ModelLike | None = None,
    device: Device = None,
) -> "ModuleRelease":
    """Release a classifier whose copies can be traced through distillation and through an API.

    `inputs` are like those that it will be given, and it was not trained on them. `max_cost` is the
    share of them that a copy may get wrong beyond the module's own errors, as estimated on a
    held-out part. `students` reference students sharpen the reading of distilled suspects.
    Only the "-hinge" carriers use `labels`. The other options are `Registry.release`'s.
    """
    request = Request(
        carriers=[carriers] if isinstance(carriers, str) else list(carriers),
        max_cost=_checked(max_cost),
        students=students,
        capacity=registry.choose_capacity(capacity),
        colluders=colluders,
        exclude=[exclude] if isinstance(exclude, str) else list(exclude),
        parent=None if parent is None else as_model(parent),
    )
    check_request(request)
    with workbench(module, device=device) as bench:
        model, examples = prepare(bench, inputs, labels)
        base = {key: np.require(a, None, "C") for key, a in as_model(module.state_dict()).items()}
        training, held_out = examples.split()
        unmarked = model.observe(bench, held_out.inputs)
        plans = make_plans(Setup(request, bench, model, base, training, held_out, unmarked))
        made = registry.release(
            base,
            name=name,
            capacity=request.capacity,
            trained_on=trained_on,
            parent=request.parent,
            plans=plans,
            answers=answers_on(registry, bench),
        )
        return ModuleRelease(made, Trainer.of(made, bench, model, examples, max_cost))


def open_release(
    registry: Registry,
    module: nn.Module,
    *,
    name: str,
    inputs: Any = None,
    max_cost: float = DEFAULT_MAX_COST,
    labels: Any = None,
    device: Device = None,
) -> "ModuleRelease":
    """Issue again from an earlier release. `module` gives the architecture; its weights are unused.

    Only carriers that train each copy need the other arguments.
    """
    found = registry.get_release(name)
    with workbench(module, found.base, device=device) as bench:
        if not found.trained_kinds():
            return ModuleRelease(found)
        if inputs is None:
            raise MalformedInput(f"{found.name} trains each copy, so it needs `inputs`")
        trainer = Trainer.of(found, bench, *prepare(bench, inputs, labels), _checked(max_cost))
        return ModuleRelease(found, trainer)


@dataclass(frozen=True)
class ModuleRelease:
    """`stored` is the registry's own `Release`, whose copies are arrays."""

    stored: Release
    _trainer: Trainer | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return self.stored.name

    def issue(self, name: str) -> dict[str, Tensor]:
        """Return `name`'s copy as a state dict on the CPU, read back and recorded."""
        with self._embedders(name) as embedders:
            copy = self.stored.issue(name, embedders=embedders)
        return {key: as_tensor(array) for key, array in copy.items()}

    def save(self, name: str, path: PathLike, *, overwrite: bool = False) -> bytes:
        """Write `name`'s copy as .safetensors, .pt or .npz, and return its digest."""
        with self._embedders(name) as embedders:
            return self.stored.save(name, path, overwrite=overwrite, embedders=embedders)

    @contextmanager
    def _embedders(self, name: str) -> Iterator[dict[str, Embedder]]:
        if self._trainer is None:
            yield {}
            return
        # The seed only orders batches. It is public, and the same recipient gets the same copy.
        with workbench(self._trainer.model.module, seed=self.stored.admit(name).slot) as bench:
            yield self._trainer.embedders(self.stored, bench)


def _checked(max_cost: float) -> float:
    if not isinstance(max_cost, Real) or not 0 < float(max_cost) < 1:
        raise MalformedInput(
            f"max_cost is a share between 0 and 1, such as 0.01 for one point, not {max_cost!r}"
        )
    return float(max_cost)
