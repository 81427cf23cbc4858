"""One matrix of one expert, in its producer's own tensors, before any cut, padding or merge."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ....ops.formats.base import cut_rows, values_per_element
from ....ops.formats.fp4 import MAGNITUDES

DATA = ("weight", "qweight", "weight_packed")
SCALES = ("weight_scale", "weight_scale_inv", "scales")
ZEROS = ("qzeros", "weight_zero_point")
KNOWN = (*DATA, *SCALES, *ZEROS, "weight_scale_2", "weight_global_scale", "bias")
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's eight rows

Tensors = Mapping[str, torch.Tensor]  # by how their names end


class Convention(NamedTuple):
    """What a checkpoint's config says, and its tensors do not."""

    transposed: bool = False  # its tensors are [K, N]
    packs_rows: bool = False  # a word holds neighbouring rows, not columns
    awq_order: bool = False
    signed: bool = False  # codes are in two's complement
    symmetric: bool = True  # integer zero points are the middle code, whatever the file holds
    zero_offset: int = 0  # GPTQ's first version stores each zero point less one
    bits: int = 4
    group: int = 0


def row_count(data: torch.Tensor, convention: Convention) -> int:
    if not convention.transposed:
        return data.shape[0]
    return data.shape[1] * (32 // convention.bits if convention.packs_rows else 1)


def some_rows(tensor: torch.Tensor, convention: Convention, total: int, rows: range) -> torch.Tensor:
    """Copy what those rows need of any of the matrix's tensors. `rows` starts at a multiple of 16."""
    if tensor.numel() > 1:
        tensor = cut_rows(tensor, int(convention.transposed and tensor.dim() == 2), total, rows)
    return tensor.to("cpu", copy=True)


def decoded(tensors: Tensors, convention: Convention, rows: int) -> torch.Tensor:
    """Decode what `some_rows` kept into fp32 `[rows, K]`."""
    if convention.transposed:
        tensors = {name: each.T if each.dim() == 2 else each for name, each in tensors.items()}
    data = next(tensors[name] for name in DATA if name in tensors)
    scale, zero = (
        next((tensors[name] for name in names if name in tensors), None) for names in (SCALES, ZEROS)
    )
    if data.dtype == torch.uint8:
        levels = data.new_tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], dtype=torch.float32)
        values = levels[_fields(data.flatten(1), 4, 1)]
    elif data.dtype == torch.int32:
        values = _integers(data, zero, convention)
    else:
        values = data.float()
        values = values if zero is None else values - _spread(zero.float(), values, convention)
    if scale is not None:
        is_exponent = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
        scale = torch.exp2(scale.view(torch.uint8).float() - 127) if is_exponent else scale.float()
        values = values * _spread(scale, values, convention)
    return (values * tensors.get("weight_scale_2", 1.0) / tensors.get("weight_global_scale", 1.0))[:rows]


def unpacked_rows(words: torch.Tensor, convention: Convention) -> torch.Tensor:
    """Unpack words `[N / p, columns]` into codes `[N, columns]`."""
    codes = _fields(words, convention.bits, 0)
    return codes.unflatten(0, (-1, 8))[:, AWQ_ORDER].flatten(0, 1) if convention.awq_order else codes


def _fields(packed: torch.Tensor, bits: int, axis: int) -> torch.Tensor:
    """Unpack each element's fields, lowest first, side by side along `axis`."""
    shifts = range(0, 8 * packed.element_size(), bits)
    return torch.stack([packed.int() >> shift for shift in shifts], axis + 1).flatten(axis, axis + 1) & (
        2**bits - 1
    )


def _integers(data: torch.Tensor, zero: torch.Tensor | None, convention: Convention) -> torch.Tensor:
    middle = 2 ** (convention.bits - 1)
    codes = unpacked_rows(data, convention) if convention.packs_rows else _fields(data, convention.bits, 1)
    if convention.signed:
        return ((codes ^ middle) - middle).float()
    if zero is None or convention.symmetric:
        return (codes - middle).float()
    zero = (unpacked_rows(zero, convention)[: len(codes)] + convention.zero_offset) % (2 * middle)
    return (codes - _spread(zero, codes, convention)).float()


def _spread(grid: torch.Tensor, values: torch.Tensor, convention: Convention) -> torch.Tensor:
    """Repeat a scale or a zero point of the matrix, of each row or of each block, for each value."""
    grid = grid.reshape(len(grid) if grid.dim() else 1, -1)
    columns = values.shape[1]
    stated = convention.group > 0 and -(-columns // convention.group) == grid.shape[1]
    group = min(convention.group, columns) if stated else values_per_element(columns, grid.shape[1])
    return grid.repeat_interleave(group, 1)[:, :columns]
