"""Experts and batches as experts.h declares them."""

import ctypes
import math
import re
from ctypes import c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch

from ...checks import Unsupported
from ...formats import DenseWeight, Fp4Weight, Fp8Weight, GgufWeight, IntWeight, Weight
from ...formats.fp8 import E8M0, FN, FNUZ
from ...formats.gguf import PLAIN_TYPES
from ...spec import OPTIONS, Experts

PIECE = 32
FORMATS = re.findall(r"DO\((\w+)\)", Path(__file__).with_name("experts.h").read_text())
_FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
TYPES = {
    dtype: number
    for number, dtype in enumerate((*_FLOATS, E8M0, FN, torch.uint8, torch.int32, torch.int64), start=1)
}


def _fields(*groups: tuple[str, Any]) -> list[tuple[str, Any]]:
    return [(name, kind) for names, kind in groups for name in names.split()]


class View(ctypes.Structure):
    _fields_ = _fields(("data", c_void_p), ("expert row column", c_int64), ("type rows_each", c_int32))


class Table(ctypes.Structure):
    _fields_ = _fields(
        ("codes scale zero row_scale bias", View),
        ("format rows columns group is_signed", c_int32),
        ("gain", c_float),
    )


class Activation(ctypes.Structure):
    _fields_ = _fields(("function gated interleaved", c_int32), ("limit alpha up_offset up_limit", c_float))


class Layer(ctypes.Structure):
    _fields_ = _fields(
        ("up down", Table),
        ("expert_map", View),
        ("activation", Activation),
        ("experts ids weight_on_input", c_int32),
    )


class Batch(ctypes.Structure):
    _fields_ = _fields(("x weights ids", View), ("out", c_void_p), ("tokens top_k", c_int32))


def _view(tensor: torch.Tensor | None, rows_each: int = 1) -> View:
    if tensor is None:
        return View()
    strides = [stride * tensor.itemsize for stride in (*tensor.stride(), 0, 0)[:3]]
    return View(tensor.data_ptr(), *strides, TYPES.get(tensor.dtype, 0), rows_each)


def _rows(tensor: torch.Tensor) -> View:
    (row, column), size = tensor.stride(), tensor.itemsize
    return View(tensor.data_ptr(), 0, row * size, column * size, TYPES[tensor.dtype], 1)


def batch_of(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> Batch:
    return Batch(_rows(x), _rows(weights), _rows(ids), out.data_ptr(), *ids.shape)


def _format_of(weight: Weight) -> tuple[str, dict[str, Any]]:
    """With the fields of its table. The name is empty if no kernel reads it."""
    if weight.format.shuffled or weight.data.stride(2) != 1:
        return "", {}
    if isinstance(weight, DenseWeight):
        return _FLOATS[weight.data.dtype], {}
    if isinstance(weight, GgufWeight):
        known = weight.ggml_type in PLAIN_TYPES or weight.ggml_type in FORMATS[FORMATS.index("Q4_0") :]
        return weight.ggml_type * known, dict(gain=0.5 if weight.ggml_type == "MXFP4" else 1)
    if isinstance(weight, Fp8Weight):
        gain = 128 if weight.data.dtype == FNUZ else 256
        if weight.block is None:
            return "FP8", dict(row_scale=_view(weight.scale), gain=gain)
        return "FP8_BLOCKS", dict(
            scale=_view(weight.scale, weight.block[0]), group=weight.block[1], gain=gain
        )
    if isinstance(weight, Fp4Weight):
        if weight.group == 32:
            return "MX", dict(scale=_view(weight.scale.view(E8M0)), gain=0.5)
        outer = weight.global_scale
        halves = 2 if outer is not None and outer.dim() == 2 else 1
        row_scale = _view(outer, weight.shape[1] // halves)
        return "NVFP4", dict(scale=_view(weight.scale), row_scale=row_scale, gain=0.5)
    if isinstance(weight, IntWeight) and (weight.group % PIECE == 0 or weight.group == weight.shape[2]):
        sides = dict(scale=_view(weight.scale), zero=_view(weight.zero, weight.zeros_packed))
        return f"INT{weight.bits}", dict(sides, group=weight.group, is_signed=weight.data.dtype == torch.int8)
    return "", {}


def _table(weight: Weight, bias: torch.Tensor | None) -> Table:
    name, fields = _format_of(weight)
    if not name:
        strided = "" if weight.data.stride(2) == 1 else " in rows that are not contiguous"
        raise Unsupported(f"the CPU kernels do not read {weight.format.name}{strided}")
    _, rows, columns = weight.shape
    given = dict(codes=_view(weight.data), bias=_view(bias), rows=rows, columns=columns, gain=1) | fields
    return Table(format=FORMATS.index(name), **given)


def layer_of(experts: Experts) -> Layer:
    """It keeps their memory alive. Raises Unsupported."""
    name, gated, interleaved, limit, alpha, up_offset, up_limit = experts.nonlinearity
    options = limit or math.inf, alpha or 1, up_offset or 0, up_limit or math.inf
    layer = Layer(
        *map(_table, experts.matrices, (experts.gate_up_bias, experts.down_bias)),
        expert_map=_view(None if experts.expert_map is None else experts.expert_map[None]),
        activation=Activation(list(OPTIONS).index(name), gated, interleaved, *options),
        experts=experts.matrices[1].shape[0],
        ids=experts.id_count,
        weight_on_input=experts.weight_on_input,
    )
    layer.tensors = [each.detach() for each in experts.tensors]
    return layer


def projection_of(weight: Weight, bias: torch.Tensor | None) -> Layer:
    """Raises Unsupported."""
    layer = Layer(up=_table(weight, bias), experts=weight.shape[0], ids=weight.shape[0])
    layer.tensors = [each.detach() for each in (*weight.tensors.values(), bias) if each is not None]
    return layer
