"""Plain decoders for ggml's types: uint8 `[blocks, bytes]` to floats, in row order once flattened."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..fp4 import MAGNITUDES
from .codebooks import GRIDS, codebook

FP4_LEVELS = tuple(int(sign * 2 * each) for sign in (1, -1) for each in MAGNITUDES)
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


def mxfp4(blocks: Tensor) -> Tensor:
    levels = torch.tensor(FP4_LEVELS, dtype=torch.float32, device=blocks.device)
    return torch.exp2(blocks[:, :1].float() - 128) * levels[_fields(blocks[:, 1:], 4, 16).long()]


def _integers(packed: Tensor, size: int) -> Tensor:
    """Unsigned, of `size` bytes each."""
    shifts = torch.arange(0, 8 * size, 8, device=packed.device)
    return (packed.unflatten(1, (-1, size)).long() << shifts).sum(2)


def _each(numbers: Tensor, bits: int) -> Tensor:
    """The four lowest `bits`-wide fields of each number."""
    return (
        (numbers[:, :, None] >> torch.arange(0, 4 * bits, bits, device=numbers.device)) % 2**bits
    ).flatten(1)


def _entries(ggml_type: str, indices: Tensor, width: int) -> Tensor:
    grid = codebook(ggml_type, indices.device).view(-1, width).float() - GRIDS[ggml_type][2]
    return torch.nn.functional.embedding(indices.long(), grid).flatten(1)


def _signs(packed: Tensor, stored_bits: int = 8) -> Tensor:
    """Eight for each number. Where only seven are stored, the last makes the negatives even."""
    bits = (torch.arange(256, device=packed.device)[:, None] >> torch.arange(8, device=packed.device)) & 1
    if stored_bits == 7:
        bits = torch.cat([bits[:, :7], bits[:, :7].sum(1, keepdim=True) % 2], 1)
    return torch.nn.functional.embedding(packed.long(), 1 - 2 * bits.float()).flatten(1)


def iq1_s(blocks: Tensor) -> Tensor:
    high = _integers(blocks[:, 34:], 2)
    scales = _half(blocks, 0) * (2 * (high >> 12 & 7) + 1)
    values = _entries("IQ1_S", blocks[:, 2:34] + 256 * _each(high, 3), 8)
    return _scaled(values, scales, scales * ((high >> 15) / 4 - 0.125))


def iq1_m(blocks: Tensor) -> Tensor:
    high, shorts = _fields(blocks[:, 32:48], 4, 1), _integers(blocks[:, 48:], 2)
    outer = ((shorts >> 12) << torch.arange(0, 16, 4, device=blocks.device)).sum(1, keepdim=True)
    scales = outer.to(torch.int16).view(torch.float16).float() * (2 * _each(shorts, 3) + 1)
    scales = scales.repeat_interleave(2, 1)
    values = _entries("IQ1_M", blocks[:, :32] + 256 * (high % 8), 8)
    return _scaled(values, scales, scales * (high // 8 / 4 - 0.125))


def iq2_xxs(blocks: Tensor) -> Tensor:
    indices, rest = (half.flatten(1) for half in blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2))
    rest = _integers(rest, 4)
    values = _entries("IQ2_XXS", indices, 8) * _signs(_each(rest, 7), 7)
    return _scaled(values, _half(blocks, 0) * ((rest >> 28) + 0.5) / 4)


def iq2_xs(blocks: Tensor) -> Tensor:
    shorts = _integers(blocks[:, 2:66], 2)
    values = _entries("IQ2_XS", shorts & 511, 8) * _signs(shorts >> 9, 7)
    return _scaled(values, _half(blocks, 0) * (_fields(blocks[:, 66:], 4, 1) + 0.5) / 4)


def iq2_s(blocks: Tensor) -> Tensor:
    values = _entries("IQ2_S", blocks[:, 2:34] + 256 * _fields(blocks[:, 66:74], 2, 1), 8)
    scales = _half(blocks, 0) * (_fields(blocks[:, 74:], 4, 1) + 0.5) / 4
    return _scaled(values * _signs(blocks[:, 34:66]), scales)


def iq3_xxs(blocks: Tensor) -> Tensor:
    rest = _integers(blocks[:, 66:], 4)
    values = _entries("IQ3_XXS", blocks[:, 2:66], 4) * _signs(_each(rest, 7), 7)
    return _scaled(values, _half(blocks, 0) * ((rest >> 28) + 0.5) / 2)


def iq3_s(blocks: Tensor) -> Tensor:
    values = _entries("IQ3_S", blocks[:, 2:66] + 256 * _fields(blocks[:, 66:74], 1, 1), 4)
    scales = _half(blocks, 0) * (2 * _fields(blocks[:, 106:], 4, 1) + 1)
    return _scaled(values * _signs(blocks[:, 74:106]), scales)
