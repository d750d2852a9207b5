"""The operator's inputs: checked, and split into a part to train on and a part to measure on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ml_adapters.pytorch.classifier import Classifier
from ml_adapters.pytorch.training import Workbench
from tracing.carriers.arithmetic import keyed_order
from tracing.derivation import KEY_BYTES
from tracing.models import is_float
from zkcred.arrays import Array, as_array
from zkcred.errors import MalformedInput

FEWEST = 512

_MOST = 20_000
_HELD_OUT = (1024, 4096)  # the fewest that their size may cut them to, and the most
_HELD_OUT_BYTES = 1 << 26  # they become the release's probes, so they are stored


@dataclass(frozen=True, repr=False)
class Examples:
    inputs: Array
    labels: Array | None

    def __getitem__(self, index: slice | Array) -> "Examples":
        return Examples(self.inputs[index], None if self.labels is None else self.labels[index])

    def split(self) -> tuple["Examples", "Examples"]:
        """Training and held-out examples, in a fixed order that mixes a list sorted by class."""
        count = len(self.inputs)
        order = keyed_order(bytes(KEY_BYTES), count)[:_MOST]
        affordable = np.clip(_HELD_OUT_BYTES // self.inputs[0].nbytes, *_HELD_OUT)
        held_out = min(count // 2, int(affordable))
        return self[order[held_out:]], self[order[:held_out]]


def prepare(bench: Workbench, inputs: Any, labels: Any) -> tuple[Classifier, Examples]:
    """The bench's module as a classifier, and examples that it takes."""
    examples = _gather(inputs, labels)
    model = Classifier.of(bench, examples.inputs)
    if examples.labels is not None:
        classes = model.observe(bench, examples.inputs[:2]).logits.shape[1]
        if not 0 <= examples.labels.min() <= examples.labels.max() < classes:
            raise MalformedInput(f"`labels` must lie from 0 to {classes - 1}, as the classes do")
    return model, examples


def _gather(inputs: Any, labels: Any) -> Examples:
    """Take an array, a tensor, a Dataset or a DataLoader. Labels in the last two are ignored."""
    if isinstance(inputs, Dataset):
        inputs = DataLoader(inputs, batch_size=256)
    array = _batches(inputs) if isinstance(inputs, DataLoader) else as_array(inputs, "`inputs`")
    if array.ndim < 2 or len(array) < FEWEST or not array.size:
        raise MalformedInput(
            f"`inputs` must hold at least {FEWEST} inputs along its first axis, and about 10,000 "
            f"serve best; it has the shape {array.shape}"
        )
    if is_float(array.dtype):
        array = array.astype(np.float32, copy=False)
        if not np.isfinite([array.min(), array.max()]).all():
            raise MalformedInput("`inputs` holds NaN or infinite values; leave those inputs out")
    if labels is None:
        return Examples(array, None)
    classes = as_array(labels, "`labels`")
    if classes.shape != array.shape[:1] or classes.dtype.kind not in "iu":
        raise MalformedInput(f"`labels` must be {len(array):,} whole numbers, one for each input")
    return Examples(array, classes.astype(np.int64))


def _batches(loader: Iterable[Any]) -> Array:
    """At most `_MOST` inputs, which the loader should give in a shuffled order if it has more."""
    batches: list[Array] = []
    count = 0
    for batch in loader:
        first = batch[0] if isinstance(batch, tuple | list) else batch
        if not isinstance(first, Tensor):
            raise MalformedInput("each batch of `inputs` must be a tensor, or a tuple led by one")
        batches.append(as_array(first))
        if batches[-1].shape[1:] != batches[0].shape[1:]:
            raise MalformedInput("`inputs` come in several shapes; resize or pad them to one")
        if (count := count + len(first)) >= _MOST:
            break
    return np.concatenate(batches) if batches else np.empty(0)
