"""A whole file format, as an example: a signature, then a JSON object of lists of numbers."""

from functools import partial

import msgspec
import numpy as np

from tracing.formats import Layout
from tracing.formats.damage import parsed
from tracing.formats.model_file import stored_specs
from tracing.models import TensorSpec

SIGNATURE = b"WEIGHTS\n"


def read_json(contents):
    text = contents.path.read_bytes().removeprefix(SIGNATURE)
    for name, values in parsed(msgspec.json.decode, text, type=dict[str, list]).items():
        array = parsed(np.array, values, np.float32)
        contents.add(name, TensorSpec(array.dtype, array.shape), array.copy, array.nbytes)
    return partial(Layout, format="json", suffix=".weights", tensors=stored_specs(contents.specs))


def write_json(model, layout, path):
    lists = {name: array.tolist() for name, array in model.items()}
    path.write_bytes(SIGNATURE + msgspec.json.encode(lists))
