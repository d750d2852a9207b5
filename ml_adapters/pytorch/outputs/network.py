"""A private module that holds a release's base, or a reference, and gathers gradients."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ml_adapters.pytorch.outputs.backends import full_precision
from ml_adapters.pytorch.training import Device, as_tensor, choose_device, isolated, workbench
from tracing.carriers.interface import Carrier
from tracing.carriers.spread.carrier import SpreadCarrier
from tracing.carriers.spread.floats import widen
from tracing.carriers.spread.references import REFERENCES, Reference, Weights, count_layers
from tracing.carriers.spread.sites import Floats, Site
from tracing.models import describe, is_float
from zkcred.arrays import Array, Model
from zkcred.errors import MalformedInput, UnsupportedModel
from zkcred.threads import Job, in_threads

_SMALL_MOVE = 1  # in amplitudes, over all weights: a mark has about 1 in any one direction
_SAMPLE = 251  # values by which a tensor is recognised

_Changed: TypeAlias = tuple[Floats, Floats | None]  # a matrix's values, and any gains


@dataclass
class _HeldMatrix:
    tensor: Tensor
    source: str  # its name in the base
    site: Site | None
    names: list[str] = field(default_factory=list)  # in the module
    gains: Tensor | None = None  # under the current reference

    def __post_init__(self) -> None:
        # A judge takes sites from evidence, and the kernels of references check no bounds.
        if self.site and self.site.size != self.tensor.numel():
            raise MalformedInput(f"the mark of {self.source!r} is not of that tensor's size")

    def changed(self, base: Array, reference: Reference | None, layers: int) -> _Changed:
        """By a `reference`, if any, in a network of so many `layers`."""
        site, values = self.site, widen(base).reshape(len(self.tensor), -1)
        if reference:
            amplitudes = np.outer(site.rows, site.columns) if site else np.zeros_like(values)
            weights = Weights(tuple(self.names), values, amplitudes, bool(site), layers)
            if altered := reference(weights):
                return altered
        return values.copy(), None


class Network:
    """Tensors are matched to the base by their values, since loaders rename them."""

    def __init__(self, module: nn.Module, carrier: SpreadCarrier) -> None:
        self.module, self.carrier = module, carrier
        _prepare(module)
        self._matrices = _find_matrices(module, carrier)
        self._marked: dict[int, list[_HeldMatrix]] = {}  # by the start of their site
        for matrix in self._matrices:
            if matrix.site:
                self._marked.setdefault(matrix.site.start, []).append(matrix)
        if not self._marked:
            raise UnsupportedModel(
                "the module holds none of the release's marked tensors as the base has them; "
                "pass the module that the release was made from"
            )
        self._tensors = [each.tensor.requires_grad_() for each in self._matrices if each.site]
        self.device = self._tensors[0].device
        self.reference = ""  # the base itself

    @torch.no_grad()
    def become(self, reference: str) -> None:
        """Take the weights of one of `REFERENCES` or, given "", of the base."""
        if reference == self.reference:
            return
        layers = count_layers([matrix.names[0] for matrix in self._matrices])

        def job(matrix: _HeldMatrix) -> Job[_Changed]:
            base = self.carrier.context.base[matrix.source]
            return partial(matrix.changed, base, REFERENCES.get(reference), layers), base.nbytes

        changed = in_threads(map(job, self._matrices))
        for matrix, (values, gains) in zip(self._matrices, changed, strict=True):
            matrix.tensor.copy_(torch.from_numpy(values).view(matrix.tensor.shape))
            matrix.gains = None
            if matrix.site and gains is not None:
                matrix.gains = torch.from_numpy(gains).to(self.device, torch.bfloat16)
        self.reference = reference

    @contextmanager
    def holding(self, copy: Model) -> Iterator[None]:
        """Take the weights of a throwaway copy for a while."""
        self._load(copy)
        try:
            yield
        finally:
            self._load(self.carrier.context.base)

    @torch.no_grad()
    def _load(self, model: Model) -> None:
        for matrix in self._matrices:
            matrix.tensor.copy_(as_tensor(model[matrix.source]))

    def pull_back(self, outputs: Tensor, residuals: Tensor) -> None:
        """Add J^T r to the gradient."""
        if outputs.requires_grad:
            outputs.backward(residuals, inputs=self._tensors)
        if all(tensor.grad is None for tensor in self._tensors):
            raise UnsupportedModel(
                "the outputs have no gradient in the marked weights; they must come from the "
                "module that `forward` is given, with no detach, argmax or no_grad"
            )

    def clear_gradient(self) -> None:
        for tensor in self._tensors:
            tensor.grad = None

    @contextmanager
    def moved_along_gradient(self) -> Iterator[float]:
        """Add a small multiple of S g, where S holds the mark's variances. Give that multiple.

        This uses up the gradient, whose memory holds first the move and then the unmoved weights.
        """
        spare, length = [], 0.0
        for matrix in self._matrices:
            if matrix.site and matrix.tensor.grad is not None:
                amplitudes = torch.from_numpy(np.outer(matrix.site.rows, matrix.site.columns))
                amplitudes = amplitudes.to(self.device).view(matrix.tensor.shape)
                if matrix.gains is not None:
                    amplitudes = amplitudes * matrix.gains.view(amplitudes.shape)
                in_amplitudes = matrix.tensor.grad.to_dense().mul_(amplitudes)
                length += float(in_amplitudes.double().square().sum())
                spare.append((matrix.tensor.detach(), in_amplitudes.mul_(amplitudes)))
        self.clear_gradient()
        multiple = _SMALL_MOVE / (math.sqrt(length) or 1)
        for weights, memory in spare:
            move = multiple * memory
            memory.copy_(weights)
            weights += move
        try:
            yield multiple
        finally:
            for weights, memory in reversed(spare):  # two may share their memory
                weights.copy_(memory)

    def gradient_of(self, site: Site) -> Floats | None:
        """For the mark, and so through the reference's gains."""
        total = None
        for matrix in self._marked.get(site.start, ()):
            if matrix.tensor.grad is not None:
                gradient = matrix.tensor.grad.to_dense()  # an embedding's may be sparse
                if matrix.gains is not None:
                    gradient = gradient * matrix.gains.view(gradient.shape)
                total = gradient if total is None else total + gradient
        return None if total is None else total.cpu().numpy()


def _prepare(module: nn.Module) -> None:
    """Freeze a module that is in eval mode, and let a gradient pass through it."""
    for parameter in module.parameters():
        parameter.detach_()  # those of a scripted module's copy are not even leaves
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN has a backward pass only for training
            layer.dropout = 0.0
            layer.train()


def _find_matrices(module: nn.Module, carrier: SpreadCarrier) -> list[_HeldMatrix]:
    base = carrier.context.base
    site_of = {name: site for site in carrier.sites for name in site.names}
    sources = {}
    # Marked tensors come last, so that one of them wins over an unmarked one that it is tied to.
    for name, spec in sorted(describe(base).items(), key=lambda pair: pair[0] in site_of):
        if is_float(spec.dtype) and len(spec.shape) > 1 and spec.size:
            sources[spec.shape, widen(_sampled(base[name])).tobytes()] = name
    matrices: dict[int, _HeldMatrix] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel():
            sample = _sampled(tensor.detach()).cpu().numpy().tobytes()
            if source := sources.get((tuple(tensor.shape), sample)):
                found = _HeldMatrix(tensor, source, site_of.get(source))
                matrices.setdefault(id(tensor), found).names.append(name)
    return list(matrices.values())


def _sampled(tensor: Any) -> Any:
    values = tensor.reshape(-1)
    stride = len(values) // _SAMPLE | 1  # odd, so that it does not keep to a few columns
    return values[::stride]


def spread_carrier(carrier: Carrier) -> SpreadCarrier:
    assert isinstance(carrier, SpreadCarrier)
    if carrier.marks_adapter:
        raise UnsupportedModel(
            "a release of a LoRA adapter is traced from weights only; to trace outputs, release "
            "the merged model, with its parent"
        )
    return carrier


@contextmanager
def network_like(module: nn.Module, carrier: Carrier, device: Device) -> Iterator[Network]:
    """The base in the architecture of `module`, none of whose own weights are used.

    It may be a recipient's copy, and a readout must not depend on any row.
    """
    spread = spread_carrier(carrier)
    if hasattr(type(module), "from_pretrained") and hasattr(type(module), "config_class"):
        with pretrained_network(type(module), module.config, spread, device) as network:
            yield network
        return
    weights = _named_as_in(module, spread.context.base) if isinstance(module, nn.Module) else None
    device = _gpu_by_default(device)
    with workbench(module, weights, device=device) as bench, full_precision():
        yield Network(bench.module, spread)


@contextmanager
def pretrained_network(
    kind: Any, config: Any, carrier: SpreadCarrier, device: Device
) -> Iterator[Network]:
    """The base as a class of `transformers`, whose own loader knows how files name its tensors."""
    place = choose_device(nn.Module(), _gpu_by_default(device))
    with isolated(place), full_precision():
        state = {name: as_tensor(array) for name, array in carrier.context.base.items()}
        try:
            module, report = kind.from_pretrained(
                None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
            )
        except RuntimeError as error:
            raise UnsupportedModel(f"the base does not fit a {kind.__name__}: {error}") from error
        del state
        # Encoders are often saved without the layer on top of their first token.
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise UnsupportedModel(f"the base lacks {missing[0]!r}, which a {kind.__name__} needs")
        yield Network(module.to(place).eval(), carrier)


def _gpu_by_default(device: Device) -> Device:
    return "cuda" if device is None and torch.cuda.is_available() else device


def _named_as_in(module: nn.Module, base: Model) -> Mapping[str, Array]:
    """The base under the module's names, which may have a prefix, or be tied to another name."""
    tensors = module.state_dict(keep_vars=True)
    sources: dict[int, str] = {}
    for name, tensor in tensors.items():
        parts = name.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        if source := next((ending for ending in endings if ending in base), None):
            sources.setdefault(id(tensor), source)
    return {name: base[sources[id(t)]] for name, t in tensors.items() if id(t) in sources}
