"""Quantise a matrix as each library stores it. Shares no code with the readers.

Each function gives the layer's tensors, by the last part of their names, and the matrix that they
stand for. Those agree with the dequantisers of auto-gptq 0.7.1, autoawq 0.2.7, bitsandbytes 0.51,
compressed-tensors 0.21 and mlx 0.32.
"""

import json
import struct

import ml_dtypes
import numpy as np
from scipy.special import ndtri

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def in_words(codes, bits, dtype=np.int32):
    """Each row as one long number, with its first code lowest."""
    digits = np.unpackbits(codes.astype(np.uint8)[..., None], -1, bits, "little")
    digits = digits.reshape(*codes.shape[:-1], -1)
    padding = [(0, 0)] * (codes.ndim - 1) + [(0, -digits.shape[-1] % 32)]
    return np.ascontiguousarray(np.packbits(np.pad(digits, padding), -1, "little")).view(dtype)


def nearest(values, levels):
    return abs(values[..., None] - levels).argmin(axis=-1).astype(np.uint8)


def affine(weight, bits, groups, symmetric):
    """`groups` is each column's group. Gives codes, scales, zero points and what they stand for."""
    parts = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low = np.stack([-abs(p).max(1) if symmetric else p.min(1) for p in parts], axis=1)
    high = np.stack([abs(p).max(1) if symmetric else p.max(1) for p in parts], axis=1)
    scales = ((high - low) / (2**bits - 1)).astype(np.float16)
    zeros = np.full(low.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales).clip(1)
    steps = scales.astype(np.float32)[:, groups]
    codes = (np.rint(weight / steps) + zeros[:, groups]).clip(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * steps


def column_groups(weight, size, shuffled=False):
    groups = np.arange(weight.shape[1], dtype=np.int32) // size
    return np.random.default_rng(0).permutation(groups) if shuffled else groups


def gptq(weight, bits=4, group=32, symmetric=True, shuffled=False, version=1, listed=True):
    groups = column_groups(weight, group, shuffled)
    codes, scales, zeros, real = affine(weight, bits, groups, symmetric)
    stored_zeros = zeros - 1 if version == 1 else zeros
    tensors = {"qweight": in_words(codes, bits).T, "qzeros": in_words(stored_zeros.T, bits)}
    return tensors | {"scales": scales.T} | ({"g_idx": groups} if listed else {}), real


def awq(weight, group=32):
    def interleaved(codes):
        eights = codes.T.reshape(codes.shape[1], -1, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
        return in_words(eights.reshape(codes.T.shape), 4)

    codes, scales, zeros, real = affine(weight, 4, column_groups(weight, group), symmetric=False)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, real


def bitsandbytes_4bit(weight, kind="nf4", nested=False, storage=np.uint8):
    below, above = (ndtri(np.linspace(0.5, 0.9677083, count)) for count in (8, 9))
    nf4 = np.concatenate([-below[:0:-1], above]) / above[-1]
    positive = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
    levels = (nf4 if kind == "nf4" else np.concatenate([positive, -positive])).astype(np.float32)
    blocks = weight.reshape(-1, 64)
    absmax = abs(blocks).max(axis=1)
    codes = nearest(blocks / absmax[:, None], levels)
    state = {"quant_type": kind, "blocksize": 64, "dtype": "float32", "shape": weight.shape}
    tensors = {"weight.quant_map": levels, "weight.absmax": absmax}
    if nested:
        offset, outer_levels = absmax.mean(), np.linspace(-1, 1, 256, dtype=np.float32) ** 3
        centred = absmax - offset
        outer = np.maximum.reduceat(abs(centred), range(0, len(absmax), 256))
        spread = outer.repeat(256)[: len(absmax)]
        inner = nearest(centred / spread, outer_levels)
        absmax = outer_levels[inner] * spread + offset
        state |= {"nested_blocksize": 256, "nested_dtype": "float32"}
        state |= {"nested_offset": float(offset)}
        tensors |= {"weight.absmax": inner, "weight.nested_absmax": outer}
        tensors |= {"weight.nested_quant_map": outer_levels}
    tensors["weight"] = (codes[:, ::2] << 4 | codes[:, 1::2]).ravel().view(storage)[:, None]
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    tensors[f"weight.quant_state.bitsandbytes__{kind}"] = text
    return tensors, (levels[codes] * absmax[:, None]).reshape(weight.shape)


def bitsandbytes_int8(weight):
    largest = abs(weight).max(axis=1)
    codes = np.rint(weight * 127 / largest[:, None]).astype(np.int8)
    tensors = {"weight": codes, "SCB": largest, "weight_format": np.array(0, np.uint8)}
    return tensors, codes * largest[:, None] / 127


def compressed_integers(weight, bits=4, group=32, symmetric=True, shuffled=False):
    groups = column_groups(weight, group, shuffled)
    codes, scales, zeros, real = affine(weight, bits, groups, symmetric)
    tensors = {"weight_packed": in_words(codes, bits), "weight_scale": scales}
    tensors["weight_shape"] = np.array(weight.shape)
    if not symmetric:
        tensors["weight_zero_point"] = in_words(zeros.T, bits).T
    return tensors | ({"weight_g_idx": groups} if shuffled else {}), real


def compressed_int8(weight):
    codes, scales, zeros, real = affine(weight, 8, column_groups(weight, 32), symmetric=False)
    tensors = {"weight": codes - 128, "weight_zero_point": zeros - 128}
    return {name: a.astype(np.int8) for name, a in tensors.items()} | {"weight_scale": scales}, real


def fp8_blocks(weight, block=64, scale="weight_scale"):
    scales = abs(weight)
    for axis in (0, 1):
        scales = np.maximum.reduceat(scales, range(0, weight.shape[axis], block), axis)
    scales /= 448
    steps = np.kron(scales, np.ones((block, block), "f4"))[: len(weight), : weight.shape[1]]
    codes = (weight / steps).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": codes, scale: scales}, codes.astype(np.float32) * steps


def _four_bit_floats(weight, mode, overall=1.0):
    blocks = weight.reshape(len(weight), -1, 16 if mode == "nvfp4" else 32)
    wanted = abs(blocks).max(axis=-1) / 6
    if mode == "nvfp4":
        scales = (wanted * overall).astype(ml_dtypes.float8_e4m3fn)
        steps = scales.astype(np.float32) / overall
    else:
        exponents = np.ceil(np.log2(wanted))
        scales, steps = (exponents + 127).astype(np.uint8), 2**exponents
    codes = nearest(blocks / steps[..., None], FP4)
    real = (FP4[codes] * steps[..., None]).reshape(weight.shape)
    return in_words(codes.reshape(weight.shape), 4, np.uint8), scales, real


def compressed_fp4(weight, mode="nvfp4"):
    codes, scales, real = _four_bit_floats(weight, mode, overall=1000.0)
    tensors = {"weight_packed": codes, "weight_scale": scales}
    if mode == "nvfp4":
        tensors["weight_global_scale"] = np.array([1000], np.float32)
    return tensors, real


def mlx_fp4(weight, mode="mxfp4"):
    codes, scales, real = _four_bit_floats(weight, mode)
    return {"weight": codes.view(np.uint32), "scales": scales.view(np.uint8)}, real


def mlx(weight, bits=4, group=64):
    groups = weight.reshape(*weight.shape[:-1], -1, group)
    biases = groups.min(axis=-1, keepdims=True)
    scales = (groups.max(axis=-1, keepdims=True) - biases) / (2**bits - 1)
    codes = np.rint((groups - biases) / scales)
    tensors = {"weight": in_words(codes.reshape(weight.shape), bits, np.uint32)}
    tensors |= {"scales": scales[..., 0], "biases": biases[..., 0]}
    return tensors, (codes * scales + biases).reshape(weight.shape)


def packed_model(model, pack):
    """Quantise each matrix called "weight"."""
    packed = {}
    for name, array in model.items():
        if array.ndim == 2 and name.endswith("weight"):
            prefix = name.removesuffix("weight")
            packed |= {prefix + part: stored for part, stored in pack(array)[0].items()}
        else:
            packed[name] = array
    return packed


def write_ctranslate2(path, model, quantisation="int8", version=6):
    """Gives the numbers that the file stands for. Agrees with ctranslate2 4.9's own writer."""

    def text(value):
        return struct.pack("<H", len(value) + 1) + value.encode() + b"\0"

    variables, real = {}, {}
    for name, array in model.items():
        name = name.replace(".", "/")
        if array.ndim == 2 and quantisation in ("int8", "int16"):
            largest = abs(array).max(axis=1 if quantisation == "int8" else None, keepdims=True)
            scale = (127 if quantisation == "int8" else 1024) / largest
            variables[name] = np.rint(array * scale).astype(quantisation)
            variables[f"{name}_scale"], real[name] = scale.squeeze(), variables[name] / scale
        else:
            dtype = quantisation if "float" in quantisation else "float32"
            variables[name] = real[name] = array.astype(dtype)
    data = struct.pack("<I", version) + text("TransformerDecoderSpec")
    data += struct.pack("<II", 1, len(variables))
    types = ["float32", "int8", "int16", "int32", "float16", "bfloat16"]
    for name, array in sorted(variables.items()):
        fields = array.ndim, *array.shape, types.index(array.dtype.name), array.nbytes
        data += text(name) + struct.pack(f"<B{array.ndim}IBI", *fields) + array.tobytes()
    path.write_bytes(data + struct.pack("<I", 0))
    return real
