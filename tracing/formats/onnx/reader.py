"""ONNX: every constant of a graph, in the order of first use, dequantised where it has a scale."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tracing.extras import require
from tracing.formats.contents import Contents
from tracing.formats.damage import MOST_AXES, Damage, check_shape, parsed
from tracing.formats.detection import refuse_unread_format
from tracing.formats.folder_files import is_confined, is_plain
from tracing.formats.junk import Origin
from tracing.formats.mapped_file import MappedFile
from tracing.formats.onnx.quantisation import OnnxConstant, restore_weights
from tracing.models import TensorSpec
from zkcred.arrays import Array
from zkcred.errors import MalformedInput

if TYPE_CHECKING:
    import onnx
else:
    onnx = require("onnx", "onnx", "reading ONNX")

_Scope: TypeAlias = ChainMap[str, OnnxConstant]

OWN_FILE = "."  # as the location of external data: the very file that is being read
_VALUES_PER_NODE = 4
# Two or four of these fill a byte.
_PACKED = {"int4": 2, "uint4": 2, "float4_e2m1fn": 2, "int2": 4, "uint2": 4}


def read_onnx(contents: Contents) -> None:
    if contents.file_sizes[contents.path] > onnx.checker.MAXIMUM_PROTOBUF:
        raise Damage("it is larger than ONNX allows")
    try:
        model = parsed(onnx.load_model_from_string, contents.path.read_bytes())
    except Damage as error:
        refuse_unread_format(contents.path)  # other protocol buffers begin as ONNX does
        raise Damage("it does not parse as ONNX") from error
    list_constants(contents, model)
    if not contents.specs:
        refuse_unread_format(contents.path)


def list_constants(contents: Contents, model: onnx.ModelProto) -> None:
    collector = _ConstantCollector(contents)
    collector.read_graph(model.graph, ChainMap())
    for function in model.functions:
        collector.read_nodes(function.node, ChainMap())
    constants = list(collector.ordered())
    for constant in constants:
        weight = constant.dequantised or constant
        contents.add(constant.name, weight.spec, weight.load, constant.unpacked)
    contents.origins = lambda: [constant.origin() for constant in constants]
    has_weights = any(len(spec.shape) > 1 for spec in contents.specs.values())
    if collector.external_problems and not has_weights:
        raise MalformedInput(f"{contents.path}: {collector.external_problems[0]}")


class _ConstantCollector:
    """Walks a graph and its subgraphs. A `scope` holds the constants that a node can see."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._found: list[OnnxConstant] = []
        self._used: dict[OnnxConstant, None] = {}
        self.external_problems: list[str] = []

    def ordered(self) -> Iterator[OnnxConstant]:
        constants = dict.fromkeys([*self._used, *self._found])
        return (constant for constant in constants if not constant.is_scale)

    def read_graph(self, graph: onnx.GraphProto, outer: _Scope) -> None:
        self._contents.count_tensors(len(graph.initializer) + len(graph.sparse_initializer))
        scope = outer.new_child()
        for tensor in graph.initializer:
            self._define(tensor.name, partial(self._dense, tensor), scope)
        for sparse in graph.sparse_initializer:
            self._define(sparse.values.name, partial(self._sparse, sparse), scope)
        self.read_nodes(graph.node, scope)

    def read_nodes(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> None:
        self._contents.count_values(_VALUES_PER_NODE * (len(nodes) + 1))
        nodes = list(nodes)
        for node in nodes:
            self._contents.count_values(len(node.input) + len(node.output) + len(node.attribute))
            self._used.update((scope[name], None) for name in node.input if name in scope)
            for attribute in node.attribute:
                output = node.output[0] if node.output else node.name
                if node.op_type == "Constant" and attribute.HasField("t"):
                    self._define(output, partial(self._dense, attribute.t), scope)
                elif attribute.HasField("sparse_tensor"):
                    self._define(output, partial(self._sparse, attribute.sparse_tensor), scope)
                for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    self.read_graph(graph, scope)
        restore_weights(nodes, scope)

    def _define(self, name: str, make: Callable[[str], OnnxConstant], scope: _Scope) -> None:
        name = name if isinstance(name, str) else repr(name)  # bytes, if it is not UTF-8
        try:
            scope[name] = make(name)
        except (Damage, OSError) as error:
            self._contents.reject(name, error)
        else:
            self._found.append(scope[name])

    def _dense(self, tensor: onnx.TensorProto, name: str) -> OnnxConstant:
        dtype = np.dtype(parsed(onnx.helper.tensor_dtype_to_np_dtype, tensor.data_type))
        spec = _spec(dtype, tensor.dims)
        size = math.ceil(spec.nbytes / _PACKED.get(dtype.name, 1))
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            # Numbers may be stored as varints, of a byte at least.
            if size // dtype.itemsize > self._contents.file_sizes[self._contents.path]:
                raise Damage("its shape and its length disagree")
            load_inline = partial(_load_inline, tensor)
            return OnnxConstant(name, spec, load_inline, size, partial(_inline_origin, tensor))
        fields = {entry.key: entry.value for entry in tensor.external_data}
        if not isinstance(fields.get("location"), str):
            raise Damage("it does not name its data file")
        offset = parsed(int, fields.get("offset", "0"))
        path = self._external(fields["location"], offset, size)
        load = partial(_load_external, tensor, path, offset, size, spec)
        origin = Origin((path, offset, spec), size, source=(path, offset))
        return OnnxConstant(name, spec, load, size, lambda: origin)

    def _sparse(self, sparse: onnx.SparseTensorProto, name: str) -> OnnxConstant:
        values, indices = self._dense(sparse.values, name), self._dense(sparse.indices, name)
        spec = _spec(values.spec.dtype, sparse.dims)
        if len(indices.spec.shape) != 1 and indices.spec.shape[1:] != (len(spec.shape),):
            raise Damage("its indices do not fit its shape")

        def load() -> Array:
            dense, places = np.zeros(spec.shape, spec.dtype), indices.load()
            if places.ndim != 1:  # each row holds one value's coordinates
                places = parsed(np.ravel_multi_index, places.T, spec.shape)
            parsed(np.put, dense, places, values.load())
            return dense

        unpacked = spec.nbytes + values.unpacked + indices.unpacked
        return OnnxConstant(name, spec, load, unpacked, partial(_inline_origin, sparse))

    def _external(self, location: str, offset: int, size: int) -> Path:
        folder = self._contents.path.parent
        if location == OWN_FILE:
            if not 0 <= offset <= self._contents.file_sizes[self._contents.path] - size:
                raise Damage("it lies outside the file")
            return self._contents.path
        path = folder / location
        if not is_plain(location) or not is_confined(folder, path):
            problem = f"its data {location!r} lies outside the model's folder; copy it in"
        elif not path.is_file():
            problem = f"its data file {location!r} is missing; put it beside the model"
        elif not 0 <= offset <= path.stat().st_size - size:
            problem = f"its data file {location!r} is truncated; copy or download it again"
        else:
            self._contents.file_sizes[path.resolve()] = path.stat().st_size
            return path
        self.external_problems.append(problem)
        raise Damage(problem)


def _spec(dtype: np.dtype[np.generic], dims: Iterable[int]) -> TensorSpec:
    shape = tuple(islice(dims, MOST_AXES + 1))
    if dtype.hasobject:
        raise Damage("it is not an array of numbers")
    check_shape(shape)
    return TensorSpec(dtype, shape)


def _inline_origin(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Origin:
    return Origin(object(), tensor.ByteSize())


def _load_inline(tensor: onnx.TensorProto) -> Array:
    return parsed(onnx.numpy_helper.to_array, tensor)


def _load_external(
    tensor: onnx.TensorProto, path: Path, offset: int, size: int, spec: TensorSpec
) -> Array:
    with closing(MappedFile(path)) as file:
        if spec.dtype.name not in _PACKED:
            return file.array(offset, spec)
        packed = file.read(offset, size)
    inline = onnx.TensorProto(dims=spec.shape, data_type=tensor.data_type, raw_data=packed)
    return _load_inline(inline)
