"""These repeat the structures of experts.h, field for field. That file explains them."""

import ctypes
import struct
from ctypes import c_float, c_int32, c_int64, c_void_p

import torch

from ...formats.fp8 import E8M0, FN, FNUZ

# The numbers of `Type`. The kernels read other one-byte types as bytes.
TYPES = {
    torch.float32: 0,
    torch.float16: 1,
    torch.bfloat16: 2,
    E8M0: 3,
    **dict.fromkeys((torch.uint8, torch.int8, FN, FNUZ), 4),
    torch.int32: 5,
    torch.int64: 6,
}
FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu2", "swigluoai", "swiglustep", "situ")
MOST_UP_TABLES = 2


class View(ctypes.Structure):
    """A view gives the C code a tensor's address, strides and type."""

    _fields_ = (
        ("data", c_void_p),
        ("end", c_void_p),
        ("expert_stride", c_int64),
        ("row_stride", c_int64),
        ("column_stride", c_int64),
        ("type", c_int32),
        ("columns", c_int32),
        ("row_bytes", c_int32),
        ("rows_each", c_int32),
        ("is_shuffled", c_int32),
    )


class Codebook(ctypes.Structure):
    """A codebook points to the look-up tables that decode a format's codes."""

    _fields_ = (("values", c_void_p), ("low_bytes", c_void_p), ("high_bytes", c_void_p), ("levels", c_void_p))


class Table(ctypes.Structure):
    """A table holds one matrix for each expert: its codes, and what decodes them."""

    _fields_ = (
        ("format", c_void_p),
        ("codes", View),
        ("scale", View),
        ("zero", View),
        ("row_scale", View),
        ("bias", View),
        ("codebook", Codebook),
        ("rows", c_int32),
        ("columns", c_int32),
        ("group", c_int32),
        ("is_signed", c_int32),
    )


class ActivationStruct(ctypes.Structure):
    """This describes the function between the two GEMMs. `function` is an index into FUNCTIONS."""

    _fields_ = (
        ("function", c_int32),
        ("gated", c_int32),
        ("interleaved", c_int32),
        ("limit", c_float),
        ("alpha", c_float),
        ("up_offset", c_float),
        ("up_limit", c_float),
    )


class LayerStruct(ctypes.Structure):
    """A layer holds the tables and the options that stay the same from call to call."""

    _fields_ = (
        ("up", Table * MOST_UP_TABLES),
        ("down", Table),
        ("expert_map", View),
        ("activation", ActivationStruct),
        ("up_tables", c_int32),
        ("experts", c_int32),
        ("ids", c_int32),
        ("weight_on_input", c_int32),
    )


# A batch is made for every call, and `struct` takes a tenth of the time that ctypes would.
_pack_batch = struct.Struct("Pqqq Pqqq Pqqq P qqq").pack


def batch_of(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor) -> bytes:
    """Give the bytes of a `Batch`, whose result has the precision of x."""
    x_type = TYPES[x.dtype]
    x_row, x_column = x.stride()
    weights_row, weights_column = weights.stride()
    ids_row, ids_column = ids.stride()
    tokens, top_k = ids.shape
    # fmt: off
    return _pack_batch(
        x.data_ptr(), x_row, x_column, x_type,
        weights.data_ptr(), weights_row, weights_column, TYPES[weights.dtype],
        ids.data_ptr(), ids_row, ids_column, TYPES[ids.dtype],
        out.data_ptr(), tokens, top_k, x_type,
    )
    # fmt: on
