"""onnxruntime's own format, .ort: an ONNX graph in a flatbuffer, which is turned back into one.

The numbers of the fields are those of onnxruntime's schema, ort.fbs.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tracing.extras import require
from tracing.formats.contents import Contents
from tracing.formats.damage import MOST_AXES, Damage
from tracing.formats.mapped_file import MappedFile
from tracing.formats.onnx.reader import OWN_FILE, list_constants

if TYPE_CHECKING:
    import onnx
else:
    onnx = require("onnx", "onnx", "reading ONNX")

_DEEPEST = 24  # graphs within graphs
_LONGEST_TEXT = 1024
_REORDERED = "com.microsoft.nchwc"


@dataclass(frozen=True)
class _FlatTable:
    """A flatbuffer's record. Several may point at one, so all that is read is counted."""

    contents: Contents
    file: MappedFile
    start: int

    def number(self, field: int, code: str) -> int:
        place = self._place(field)
        return self._at(place, code) if place else 0

    def numbers(self, field: int, most: int) -> list[int]:
        start, count = self.vector(field)
        return [self._at(start + 8 * index, "q") for index in range(min(count, most))]

    def table(self, field: int) -> "_FlatTable | None":
        place = self._place(field)
        return self.pointed_at(place) if place else None

    def tables(self, field: int) -> Iterator["_FlatTable"]:
        start, count = self.vector(field)
        return (self.pointed_at(start + 4 * index) for index in range(count))

    def text(self, field: int) -> str:
        table = self.table(field)
        return table.as_text() if table else ""

    def vector(self, field: int) -> tuple[int, int]:
        """Where its elements begin, and how many they are."""
        table = self.table(field)
        return (table.start + 4, self._at(table.start, "I")) if table else (0, 0)

    def as_text(self) -> str:
        length = min(self._at(self.start, "I"), _LONGEST_TEXT)
        return self.file.read(self.start + 4, length).decode(errors="replace")

    def pointed_at(self, place: int) -> "_FlatTable":
        self.contents.count_values(2)
        return _FlatTable(self.contents, self.file, place + self._at(place, "I"))

    def _place(self, field: int) -> int:
        """Where a field lies, or 0 if it is absent."""
        index, entry = self.start - self._at(self.start, "i"), 4 + 2 * field
        offset = self._at(index + entry, "H") if entry < self._at(index, "H") else 0
        return self.start + offset if offset else 0

    def _at(self, place: int, code: str) -> int:
        size = struct.calcsize(code)
        if not 0 <= place <= self.file.size - size:
            raise Damage("it points outside itself")
        number: int = struct.unpack("<" + code, self.file.read(place, size))[0]
        return number


def read_ort(contents: Contents) -> None:
    session = _FlatTable(contents, contents.mapped(), 0).pointed_at(0)
    stored = session.table(1)
    graph = stored.table(7) if stored else None
    if graph is None:
        raise Damage("it holds no graph")
    model = onnx.ModelProto()
    _copy_graph(graph, model.graph, _DEEPEST)
    list_constants(contents, model)
    if any(node.domain == _REORDERED for node in model.graph.node):
        contents.leave_unread(
            f"{contents.path} has convolutions whose weights onnxruntime reordered for one "
            "processor (NCHWc), which is not undone; trace the ONNX file that it was made from"
        )


def _copy_graph(stored: _FlatTable, graph: onnx.GraphProto, levels: int) -> None:
    """Copy what the ONNX reader looks at: constants, and the nodes that say how they are scaled."""
    if not levels:
        raise Damage("its graphs nest without end")
    for tensor in stored.tables(0):
        _copy_tensor(tensor, graph.initializer.add())
    for source in stored.tables(2):
        node = graph.node.add(op_type=source.text(5), domain=source.text(2))
        node.input.extend(name.as_text() for name in source.tables(8))
        node.output.extend(name.as_text() for name in source.tables(9))
        for option in source.tables(10):
            attribute = node.attribute.add(name=option.text(0), i=option.number(4, "q"))
            if inner := option.table(7):
                _copy_graph(inner, attribute.g, levels - 1)


def _copy_tensor(stored: _FlatTable, tensor: onnx.TensorProto) -> None:
    """Its data stays in the file."""
    tensor.name, tensor.data_type = stored.text(0), stored.number(3, "i")
    tensor.dims.extend(stored.numbers(2, MOST_AXES + 1))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=OWN_FILE)
    tensor.external_data.add(key="offset", value=str(stored.vector(4)[0]))
