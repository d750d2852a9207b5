"""The one place where modules are run and trained, always on a private copy."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tracing import progress
from zkcred.arrays import Array, Model, as_array
from zkcred.errors import MalformedInput, UnsupportedModel

Device: TypeAlias = str | torch.device | None

_BATCH_VALUES = {"cpu": 1 << 18, "cuda": 1 << 23}  # of input at a time: a CPU wants it in cache
_MIXED_PRECISION = ("cuda",)
_WARM_UP = 0.1  # of the steps


def as_tensor(value: Any) -> Tensor:
    """Copy an array of any layout, and of a dtype from ml_dtypes too, into a tensor."""
    array = np.array(as_array(value), order="C")
    if array.dtype.name.startswith(("bfloat16", "float8")):
        bits = torch.from_numpy(array.view(f"u{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


@dataclass(frozen=True)
class Workbench:
    """A float32 copy of a module, on the training device and in eval mode."""

    module: nn.Module
    device: torch.device
    dtypes: dict[str, torch.dtype]  # of the caller's own tensors

    def tensor(self, value: Any) -> Tensor:
        """An array or tensor on this device, as float32 unless it holds integers."""
        tensor = value.detach() if isinstance(value, Tensor) else as_tensor(value)
        dtype = torch.float32 if tensor.is_floating_point() else None
        return tensor.to(self.device, dtype, copy=tensor.is_inference())

    def load(self, model: Model) -> None:
        """Replace the weights, which must have the module's own names and shapes."""
        for name, tensor in _tensors(self.module).items():
            value = model.get(name)
            if value is None or value.shape != tensor.shape:
                raise UnsupportedModel(
                    f"the module does not fit these weights, which hold no tensor {name!r} of "
                    f"shape {tuple(tensor.shape)}; pass the module that they belong to"
                )
            tensor.copy_(as_tensor(value))

    def state(self) -> dict[str, Array]:
        """A copy of the weights, in the caller's dtypes."""
        return {
            name: as_array(tensor.to("cpu", self.dtypes[name], copy=True).contiguous())
            for name, tensor in _tensors(self.module).items()
        }

    @torch.no_grad()
    def run(self, inputs: Any, forward: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """The outputs of the module, or of `forward`, a batch at a time and without autocast."""
        inputs = inputs if isinstance(inputs, Tensor) else as_tensor(inputs)
        values = _BATCH_VALUES.get(self.device.type, _BATCH_VALUES["cpu"])
        batches = inputs.split(min(max(values // inputs[0].numel(), 8), 4096))
        return torch.cat([(forward or self.module)(self.tensor(batch)) for batch in batches])

    def draw(self, among: int, count: int) -> Tensor:
        """Random indices for one batch, made on the device so that no step waits for it."""
        return torch.randint(among, (count,), device=self.device)

    def minimise(
        self,
        loss: Callable[[], Tensor],
        parameters: Iterable[Tensor],
        *,
        steps: int,
        rate: float,
        description: str,
        relative: bool = False,
        until: Callable[[int], bool] | None = None,
    ) -> None:
        """Run Adam on `parameters` alone, at a rate that warms up and then falls to zero.

        A `relative` rate is a fraction of each tensor's RMS. `until(step)` may end the run early.
        The caller sets the module's mode. On CUDA, `loss` runs in mixed precision.
        """
        parameters = [parameter.requires_grad_() for parameter in parameters]
        cuda = self.device.type == "cuda"
        half = cuda and not torch.cuda.is_bf16_supported(including_emulation=False)
        mixed, low = self.device.type in _MIXED_PRECISION, torch.float16 if half else torch.bfloat16
        scaler = torch.amp.GradScaler("cuda", enabled=half)
        sizes = _by_size(parameters) if relative else {1.0: parameters}
        groups = [{"params": members, "peak": rate * size} for size, members in sizes.items()]
        adam = torch.optim.Adam(groups, fused=cuda or self.device.type == "cpu")
        for step in progress.track(range(steps), description):
            if until and until(step):
                break
            ramp = min(1, (step + 1) / (_WARM_UP * steps))
            for group in adam.param_groups:
                group["lr"] = group["peak"] * ramp * math.cos(math.pi / 2 * step / steps) ** 2
            # Inside another autocast block, a cache would serve the first step's weights for ever.
            with torch.autocast(self.device.type, low, enabled=mixed, cache_enabled=False):
                value = loss()
            scaler.scale(value).backward(inputs=parameters)
            scaler.step(adam)
            scaler.update()
            adam.zero_grad()
        if not all(parameter.isfinite().all() for parameter in parameters):
            raise UnsupportedModel(
                f"{description} diverged; check that the inputs are scaled as the model expects"
            )


def _by_size(parameters: list[Tensor]) -> dict[float, list[Tensor]]:
    """Group tensors by their RMS, rounded to a power of two. One near zero may still move."""
    sizes = [float(parameter.detach().square().mean().sqrt()) for parameter in parameters]
    floor = float(np.median(sizes)) / 8 or 1e-3
    groups: dict[float, list[Tensor]] = {}
    for size, parameter in zip(sizes, parameters, strict=True):
        groups.setdefault(2.0 ** round(math.log2(max(floor, size))), []).append(parameter)
    return groups


def choose_device(module: nn.Module, device: Device) -> torch.device:
    """The device that was asked for, or else the one that holds the module."""
    if device is None:
        return next((tensor.device for tensor in module.parameters()), torch.device("cpu"))
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # torch asserts that CUDA was built in
        cause = str(error).partition("\n")[0]
        raise MalformedInput(f"cannot use the device {str(device)!r}: {cause}") from error


@contextmanager
def workbench(
    module: nn.Module, weights: Model | None = None, *, device: Device = None, seed: int = 0
) -> Iterator[Workbench]:
    """Work on a copy of `module`, holding `weights` if given, with progress bars shown.

    Torch's generators start from `seed`. The caller's module, its mode and the random state are as
    they were afterwards, and a caller's `no_grad` does not reach in.
    """
    if not isinstance(module, nn.Module):
        raise MalformedInput(f"expected a torch.nn.Module, not a {type(module).__name__}")
    place = choose_device(module, device)
    with isolated(place, seed):
        dtypes = {name: tensor.dtype for name, tensor in _tensors(module).items()}
        bench = Workbench(placed(_copy_of(module), place), place, dtypes)
        if weights is not None:
            bench.load(weights)
        yield bench


@contextmanager
def isolated(place: torch.device, seed: int = 0) -> Iterator[None]:
    """Gradients on, autocast off, progress bars shown, and a random state of the block's own."""
    accelerators = [] if place.type == "cpu" else [place]
    with (
        torch.random.fork_rng(accelerators, device_type=place.type if accelerators else "cuda"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(place.type, enabled=False),
        progress.shown(),
    ):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            state = torch.Generator(place).manual_seed(seed).get_state()
            torch.get_device_module(place).set_rng_state(state, place)
        yield


def placed(module: nn.Module, device: torch.device) -> nn.Module:
    """Make `module` float32, in eval mode and on `device`."""
    return module.to(device).float().eval()


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    """The state dict without its other entries, such as a quantised layer's packed weights."""
    return {name: each for name, each in module.state_dict().items() if isinstance(each, Tensor)}


def _copy_of(module: nn.Module) -> nn.Module:
    try:
        return copy.deepcopy(module)
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise UnsupportedModel(
            f"the module must allow copy.deepcopy, so that yours stays untouched: {cause}"
        ) from error
