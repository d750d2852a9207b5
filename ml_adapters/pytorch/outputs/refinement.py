"""Solve for the mark, where a model is cheap enough to run many times.

One pass gives J^T r, in which a few strong directions of J can drown the rest, as in a small
convolutional network. The weighted residuals a with W J S J^T a = r count all directions alike,
where S holds the mark's variances and W the answers' weights. spec/outputs.md has the details.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.sparse.linalg import LinearOperator, gmres
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ml_adapters.pytorch.outputs.backends import unfused
from ml_adapters.pytorch.outputs.network import Network
from ml_adapters.pytorch.outputs.residuals import Batch, Compared, Comparison
from tracing.progress import ticker
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

_OPERATIONS = 1.5e12  # for all steps together: about half a minute on one core
_PASSES_A_STEP = 4  # forward ones; a backward pass costs two
_FEWEST_STEPS, _MOST_STEPS = 3, 24
_MOST_NUMBERS = 1 << 22  # of all outputs, which each step keeps
_UNEXPLAINED = 0.03  # of the residuals, at which it stops


def affordable_steps(sample: Callable[[], Tensor], rows: int) -> int:
    """For so many `rows` of outputs. `sample` gives a few of them."""
    with unfused(), FlopCounterMode(display=False) as counter:
        outputs = sample()
    each_step = _PASSES_A_STEP * max(counter.get_total_flops(), 1) * rows / len(outputs)
    steps = min(int(_OPERATIONS / each_step), _most_steps(rows * outputs.shape[1]))
    return steps if steps >= _FEWEST_STEPS else 0


def require_allowed(steps: int, numbers: int) -> None:
    """Check the steps that a finding claims, for outputs that hold so many `numbers`."""
    most = _most_steps(numbers)
    if not 0 <= steps <= most:
        raise MalformedInput(f"these outputs are refined in at most {most} steps, not {steps}")


def _most_steps(numbers: int) -> int:
    return _MOST_STEPS if numbers <= _MOST_NUMBERS else 0


def refine(network: Network, comparison: Comparison, batches: Sequence[Batch], steps: int) -> None:
    """Replace the network's gradient by J^T a."""

    def compare(batch: Batch) -> Compared:
        return comparison.compare(batch.run(network.module), batch)

    with torch.no_grad():
        start = [compare(batch) for batch in batches]
    sizes = [each.residuals.numel() for each in start]

    def pull_back(residuals: Array) -> None:
        network.clear_gradient()
        parts = torch.from_numpy(residuals).float().to(network.device).split(sizes)
        for batch, part in zip(batches, parts, strict=True):
            outputs = compare(batch).outputs
            network.pull_back(outputs, part.view(outputs.shape))

    def change(batch: Batch, before: Compared) -> Tensor:
        """Weighted. A logit that the module masks as -inf does not change."""
        return before.weigh((compare(batch).outputs - before.outputs).nan_to_num(0, 0, 0))

    def product(residuals: Array) -> Array:
        pull_back(residuals)
        with torch.no_grad(), network.moved_along_gradient() as distance:
            moves = list(map(change, batches, start))
        tick()
        return _joined(moves) / distance

    residuals = _joined([each.residuals for each in start])
    operator = LinearOperator((len(residuals), len(residuals)), product, dtype=np.float64)
    with ticker("Refining", steps + 1) as tick:
        solution, _ = gmres(operator, residuals, rtol=_UNEXPLAINED, restart=steps, maxiter=1)
    pull_back(solution / (np.linalg.norm(solution) or 1))


def _joined(parts: Sequence[Tensor]) -> Array:
    return torch.cat([part.ravel() for part in parts]).double().cpu().numpy()
