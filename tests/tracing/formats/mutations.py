"""Files that are well framed and hold nonsense, which flipping bits would seldom make.

Each function takes a `random.Random`, and writes one such file.
"""

import io
import json
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from functools import cache

import numpy as np
import onnx
import torch
from onnx import helper

NUMBERS = [0, 1, 2, 3, 4, 8, 32, -1, -2, 2**31, 2**40, 2**57, 2**62]
SHAPES = [(), (1,), (2,), (4,), (8,), (4, 1), (4, 2), (4, 4), (4, 1, 2), (0,), (0, 4), (1,) * 64]
ODD_SHAPES = [(-1,), (0, 2**61), (0, 2**40), (1,) * 65, (2**40, 2**40)]
VALUES = [None, True, 1.5, float("nan"), "", "\udc80", "storage", "0", 10**400, [], {}, [[1]], [1]]
VALUES += [*NUMBERS, *SHAPES, *ODD_SHAPES]


def safetensors(rng, path):
    header = {"__metadata__": {"a": "b"}}
    header |= {name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "ab"}
    for _ in range(rng.randint(1, 3)):
        target = rng.choice([header, *(v for v in header.values() if isinstance(v, dict) and v)])
        value = rng.choice([*VALUES, "BF16", "F8_E8M0", "BOOL", [0, 0], [1, 9], [99, 99]])
        target[rng.choice(list(target))] = json.loads(json.dumps(value))
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(16))


def _write_zip(rng, path, members):
    with zipfile.ZipFile(path, "w", rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])) as out:
        for name, data in members.items():
            out.writestr(zipfile.ZipInfo(name), data, out.compression)
        if rng.random() < 0.2:  # the directory lies about a member
            field = rng.choice(["file_size", "compress_size", "header_offset"])
            setattr(rng.choice(out.filelist), field, rng.choice([0, 3, 200, 2**31, 2**62, 2**63]))


def npz(rng, path):
    types = ["<f4", ">f8", "|V2", "|b1", "<U2", "|S0", "|O", "T", "<M8[s]", "(2,)f4", [("a", "f4")]]
    members = {}
    for name in ("a.npy", "b.npy"):
        fields = {"descr": rng.choice(types), "fortran_order": False, "shape": rng.choice(SHAPES)}
        if rng.random() < 0.4:
            fields[rng.choice(list(fields))] = rng.choice([*VALUES, (True,)])
        text = rng.choice([repr(fields)] * 20 + ["-" * 9000 + "1", "(" * 300, "{[]: 1}"]).encode()
        members[name] = b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + bytes(64)
    _write_zip(rng, path, members)


@cache
def _checkpoint(zipped):
    weight, scales, zeros = torch.ones(4, 2), torch.ones(4), torch.zeros(4, dtype=torch.int64)
    state = {
        "weight": torch.nn.Parameter(torch.arange(8.0).reshape(4, 2)),
        "new": weight.to(torch.float8_e5m2),
        "flagged": (weight * 1j).conj().imag,
    }
    others = [
        torch.quantize_per_tensor(weight, 0.1, 0, torch.qint8),
        torch.quantize_per_channel(weight, scales, zeros, 0, torch.qint8),
        weight.to_sparse(),
        weight.to_sparse_csr(),
    ]
    file = io.BytesIO()
    torch.save(
        {"model": OrderedDict(state), "ema": others}, file, _use_new_zipfile_serialization=zipped
    )
    return file.getvalue()


def _mutated_pickles(rng, data, count):
    """Swap values for others, which keeps a pickle valid, and now and then move an opcode."""
    stream, opcodes = io.BytesIO(data), []
    for _ in range(count):
        opcodes += [
            (opcode, data[at : stream.tell()]) for opcode, _, at in pickletools.genops(stream)
        ]
    pieces = [piece for _, piece in opcodes]
    values = [
        index
        for index, (opcode, _) in enumerate(opcodes)
        if len(opcode.stack_after) == 1 and opcode.name != "MARK"
    ]
    for _ in range(rng.randint(1, 3)):
        index, draw = rng.choice(values), rng.random()
        if draw < 0.6:
            value = pickletools.optimize(pickle.dumps(rng.choice(VALUES), 2))[2:-1]
            pieces[index] += pickle.POP + value
        elif draw < 0.85:
            pieces[index] += pickle.POP + pickle.BINGET + bytes([rng.randrange(index // 4 + 1)])
        else:
            other = rng.choice(pickletools.opcodes).code.encode("latin-1")
            pieces[rng.randrange(len(pieces))] = rng.choice([b"", other, rng.choice(pieces)])
    return b"".join(pieces) + stream.read()


def checkpoint(rng, path):
    with zipfile.ZipFile(io.BytesIO(_checkpoint(zipped=True))) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["archive/data.pkl"] = _mutated_pickles(rng, members["archive/data.pkl"], 1)
    members["archive/byteorder"] = rng.choice([b"little", b"big"])
    _write_zip(rng, path, members)


def old_checkpoint(rng, path):
    path.write_bytes(_mutated_pickles(rng, _checkpoint(zipped=False), 5))


OPERATORS = ["DequantizeLinear", "QLinearConv", "QLinearMatMul", "QLinearAdd", "QGemm", "Gather"]
OPERATORS += ["QAttention", "QEmbedLayerNormalization", "MatMulInteger", "Cast", "Mul"]
OPERATORS += ["GatherBlockQuantized", "MatMulNBits", "MatMulBnb4"]
# Sizes that fit one another, so that a weight is often dequantised.
ATTRIBUTES = {"N": 4, "K": 4, "block_size": 4, "bits": 4, "quant_type": 1, "axis": 0}


def _onnx_tensor(rng, name):
    kind = rng.choice([onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT] * 2 + [rng.randrange(30)])
    shape = rng.choice(SHAPES * 4 + [(4, 2), (4, 1)] * 9 + ODD_SHAPES)
    tensor = onnx.TensorProto(name=name, data_type=kind, dims=shape)
    width = {onnx.TensorProto.UINT8: 1, onnx.TensorProto.FLOAT: 4}.get(kind, rng.choice([1, 2, 8]))
    tensor.raw_data = bytes(min(abs(int(np.prod(shape))), 64) * width)
    if rng.random() < 0.05:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key in rng.sample(["location", "offset"], rng.randint(0, 2)):
            tensor.external_data.add(key=key, value=rng.choice(["m", "1", "-1", "", "TEXT", "\0"]))
    return tensor


def onnx_graph(rng, path):
    constants, values = ["a", "b", "c", "TEXT"], ["x", "y"]
    nodes = []
    for _ in range(rng.randint(1, 5)):
        inputs = rng.choices(constants * 3 + values, k=rng.choice([0, 1, 2, 3, 3, 4, 4, 9, 18]))
        options = {
            key: value if rng.random() < 0.85 else rng.choice(NUMBERS)
            for key, value in ATTRIBUTES.items()
            if rng.random() < 0.95
        }
        operator, outputs = rng.choice([*OPERATORS, "TEXT"]), rng.sample(values, rng.randint(0, 1))
        nodes.append(helper.make_node(operator, inputs, outputs, **options))
    graph = helper.make_graph(nodes, "g", [], [], [_onnx_tensor(rng, n) for n in constants])
    places = onnx.numpy_helper.from_array(np.full(rng.choice(SHAPES), rng.choice(NUMBERS)))
    sparse = _onnx_tensor(rng, "a"), rng.choice([places, _onnx_tensor(rng, "")])
    if rng.random() < 0.3:
        graph.sparse_initializer.append(helper.make_sparse_tensor(*sparse, rng.choice(SHAPES)))
    data = helper.make_model(graph).SerializeToString()
    path.write_bytes(data.replace(b"TEXT", rng.choice([b"TEXT", b"\xff\xff\xff\xff"])))


def gguf(rng, path):
    def text(value):
        return struct.pack("<Q", len(value)) + value.encode()

    def odd_value():
        array = struct.pack("<IIQ", 9, rng.randrange(14), rng.choice([0, 0, 1, 2**62]))
        nested = struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 2000 + struct.pack("<IQ", 0, 0)
        number = struct.pack("<Iq", 11, rng.choice(NUMBERS))
        return rng.choice([array, nested, number, b"\7\0\0\0\1", b"\6\0\0\0\xff\xff\xff\xff"])

    settings = {
        "general.architecture": struct.pack("<I", 8) + text("llama"),
        "general.alignment": struct.pack("<II", 4, 32),
        "llama.attention.head_count": struct.pack("<II", 4, 1),
    }
    settings[rng.choice([*settings, "other"])] = odd_value()
    data = b"GGUF" + struct.pack("<IQQ", 3, 2, len(settings))
    data += b"".join(text(key) + value for key, value in settings.items())
    for name in ("blk.0.attn_q.weight", "b"):
        shape = rng.choice([*SHAPES, *ODD_SHAPES[1:], *[(32, 2), (256, 2), (256, 0), (256,)] * 3])
        kind, offset = rng.choice([0, rng.randrange(45)]), rng.choice([0] * 9 + [1, 2**62])
        data += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    path.write_bytes(data + bytes(2200))


MUTATIONS = [safetensors, npz, checkpoint, old_checkpoint, onnx_graph, gguf]
