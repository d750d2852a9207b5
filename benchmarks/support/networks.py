"""Small networks that train on a CPU in seconds, and the plain training that benchmarks share."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.support.data import Split

Shape = tuple[int, ...]


def build(name: str, shape: Shape, classes: int, seed: int = 0) -> nn.Sequential:
    """A network of `NETWORKS` for inputs of `shape`. Its last module is the linear head."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return NETWORKS[name](shape, classes)


def _cnn(
    shape: Shape, classes: int, widths: Shape, hidden: Shape, kernel: int = 3, norm: bool = False
) -> nn.Sequential:
    layers: list[nn.Module] = []
    channels, height, width = shape
    for out in widths:
        layers.append(nn.Conv2d(channels, out, kernel, padding=kernel // 2, bias=not norm))
        layers += [nn.BatchNorm2d(out)] if norm else []
        layers += [nn.MaxPool2d(2), nn.ReLU()]  # in this order the ReLU has a quarter of the work
        channels, height, width = out, height // 2, width // 2
    return nn.Sequential(*layers, *_mlp((channels, height, width), classes, hidden, norm))


def _mlp(shape: Shape, classes: int, widths: Shape, norm: bool = False) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    features = math.prod(shape)
    for out in widths:
        layers.append(nn.Linear(features, out, bias=not norm))
        layers += [nn.BatchNorm1d(out), nn.ReLU()] if norm else [nn.ReLU()]
        features = out
    return nn.Sequential(*layers, nn.Linear(features, classes))


NETWORKS: dict[str, Callable[[Shape, int], nn.Sequential]] = {
    "mlp": partial(_mlp, widths=(256, 128)),
    "mlp-bn": partial(_mlp, widths=(512, 512), norm=True),
    "tiny": partial(_cnn, widths=(8, 16), hidden=(128,)),
    "cnn": partial(_cnn, widths=(16, 32), hidden=(128,)),
    "cnn-bn": partial(_cnn, widths=(16, 32), hidden=(128,), norm=True),
    "wide-bn": partial(_cnn, widths=(16, 32, 64), hidden=(1024,), norm=True),  # 1,136 scales
    "many-scales": partial(_cnn, widths=(8, 16), hidden=(64, 4096), norm=True),  # 4,184
    "deep": partial(_cnn, widths=(12, 24, 48), hidden=(96,)),
    "tramark": partial(_cnn, widths=(32, 64), hidden=(512,), kernel=5),
}


def place(model: nn.Module, device: str) -> nn.Module:
    """Move to `device`, channels last: on a CPU that makes pooling several times faster."""
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload,no-any-return]


def train(
    model: nn.Module,
    split: Split,
    *,
    epochs: float = 1,
    batch: int = 64,
    rate: float = 2e-3,
    seed: int = 0,
    device: str = "cpu",
    optimizer: torch.optim.Optimizer | None = None,
    penalty: Callable[[nn.Module], Tensor] | None = None,
) -> nn.Module:
    """Train in place on cross-entropy plus `penalty(model)`, and return the model in eval mode.

    Without an `optimizer` it uses Adam, with a rate that falls from `rate` to zero.
    """
    place(model, device).train()
    x, y = torch.as_tensor(split.x, device=device), torch.as_tensor(split.y, device=device)
    batch = min(batch, len(y))
    steps = math.ceil(epochs * len(y) / batch)
    generator = torch.Generator().manual_seed(seed)
    passes = [torch.randperm(len(y), generator=generator) for _ in range(math.ceil(epochs) + 1)]
    schedule = None
    if optimizer is None:
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for index in torch.cat(passes).to(device).split(batch)[:steps]:
        loss = nn.functional.cross_entropy(model(x[index]), y[index])
        optimizer.zero_grad()
        (loss + penalty(model) if penalty else loss).backward()
        optimizer.step()
        if schedule:
            schedule.step()
    model.zero_grad()
    return model.eval()


@torch.no_grad()
def logits(model: nn.Module, x: object, device: str = "cpu") -> Tensor:
    """The model's outputs in eval mode, on the CPU."""
    place(model, device).eval()
    batches = torch.as_tensor(x).split(256 if device == "cpu" else 4096)
    return torch.cat([model(batch.to(device)) for batch in batches]).cpu()


def accuracy(model: nn.Module, split: Split, device: str = "cpu") -> float:
    """Top-1 accuracy, in points."""
    return 100 * float((logits(model, split.x, device).argmax(1).numpy() == split.y).mean())
