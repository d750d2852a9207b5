"""Torch's settings for its kernels, which a pass changes for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch.backends import cuda, cudnn, mkldnn


@contextmanager
def full_precision() -> Iterator[None]:
    """Convolutions, and products if the caller allowed it, would round by as much as a mark."""
    operations = []
    if hasattr(torch.backends, "fp32_precision"):  # from torch 2.9, beside the older settings
        kinds = [(cuda, "matmul"), (cudnn, "conv"), (cudnn, "rnn")]
        kinds += [(mkldnn, name) for name in ("matmul", "conv", "rnn")]
        operations = [getattr(backend, name) for backend, name in kinds]
    with ExitStack() as undo:
        for each in operations:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)
        # An older setting cannot be read if a newer one disagrees with it.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        with suppress(RuntimeError):
            undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for each in operations:
            each.fp32_precision = "ieee"
        yield


@contextmanager
def unfused() -> Iterator[None]:
    """Run recurrent and transformer layers as plain products, whose operations torch can count."""
    with ExitStack() as undo, torch.enable_grad():
        for backend in (cudnn, mkldnn):
            undo.callback(setattr, backend, "enabled", backend.enabled)
            setattr(backend, "enabled", False)  # noqa: B010 (typed as a module)
        yield
