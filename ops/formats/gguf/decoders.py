"""Plain decoders for ggml's types: uint8 `[blocks, bytes]` to floats, in row order once flattened."""

from collections.abc import Callable

import torch
from torch import Tensor

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack `bits`-wide fields. Each `run` bytes give all their lowest fields, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    runs = packed.reshape(len(packed), -1, 1, run)
    return ((runs >> shifts) & (2**bits - 1)).flatten(1).float()


def _scaled(values: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    groups = values.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]
    return groups if minimums is None else groups - minimums[:, :, None]


def _iq4(packed: Tensor) -> Tensor:
    return torch.tensor(IQ4_LEVELS, dtype=torch.float32, device=packed.device)[_fields(packed, 4, 16).long()]


def _five_bits(packed: Tensor) -> Tensor:
    return _fields(packed[:, 4:], 4, 16) + 16 * _fields(packed[:, :4], 1, 1)


def _with_six_bit_scales(blocks: Tensor, values: Tensor) -> Tensor:
    scales, minimums, rest = blocks[:, 4:16].split(4, dim=1)
    scales = torch.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], 1)
    minimums = torch.cat([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], 1)
    return _scaled(values, _half(blocks, 0) * scales, _half(blocks, 2) * minimums)


def plain(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    return lambda blocks: blocks.view(dtype)


def q4_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * (_fields(blocks[:, 2:], 4, 16) - 8)


def q4_1(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * _fields(blocks[:, 4:], 4, 16) + _half(blocks, 2)


def q5_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * (_five_bits(blocks[:, 2:]) - 16)


def q5_1(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * _five_bits(blocks[:, 4:]) + _half(blocks, 2)


def q8_0(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)


def q2_k(blocks: Tensor) -> Tensor:
    pairs = blocks[:, :16]
    values = _fields(blocks[:, 16:80], 2, 32)
    return _scaled(values, _half(blocks, 80) * (pairs & 15), _half(blocks, 82) * (pairs >> 4))


def q3_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[:, 32:96], 2, 32) + 4 * _fields(blocks[:, :32], 1, 32) - 4
    scales = _fields(blocks[:, 96:104], 4, 8) + 16 * _fields(blocks[:, 104:108], 2, 4) - 32
    return _scaled(values, _half(blocks, 108) * scales)


def q4_k(blocks: Tensor) -> Tensor:
    return _with_six_bit_scales(blocks, _fields(blocks[:, 16:], 4, 32))


def q5_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[:, 48:], 4, 32) + 16 * _fields(blocks[:, 16:48], 1, 32)
    return _with_six_bit_scales(blocks, values)


def q6_k(blocks: Tensor) -> Tensor:
    values = _fields(blocks[:, :128], 4, 64) + 16 * _fields(blocks[:, 128:192], 2, 32) - 32
    return _scaled(values, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8))


def iq4_nl(blocks: Tensor) -> Tensor:
    return _half(blocks, 0) * _iq4(blocks[:, 2:])


def iq4_xs(blocks: Tensor) -> Tensor:
    scales = _fields(blocks[:, 4:8], 4, 1) + 16 * _fields(blocks[:, 2:4], 2, 1) - 32
    return _scaled(_iq4(blocks[:, 8:]), _half(blocks, 0) * scales)
