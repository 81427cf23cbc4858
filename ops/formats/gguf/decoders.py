"""Plain decoders for ggml's types: from the fields of some blocks to floats, in row order once flattened."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..fp4 import MAGNITUDES
from .blocks import Fields
from .codebooks import GRIDS, codebook

FP4_LEVELS = tuple(int(sign * 2 * each) for sign in (1, -1) for each in MAGNITUDES)
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16).float()


def _unpacked(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpack numbers of `bits` bits. Each `run` bytes give all their lowest numbers, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    runs = packed.reshape(len(packed), -1, 1, run)
    return ((runs >> shifts) & (2**bits - 1)).flatten(1).float()


def _scaled(values: Tensor, scales: Tensor, minimums: Tensor | None = None) -> Tensor:
    groups = values.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]
    return groups if minimums is None else groups - minimums[:, :, None]


def _levels(levels: tuple[int, ...], packed: Tensor) -> Tensor:
    table = torch.tensor(levels, dtype=torch.float32, device=packed.device)
    return table[_unpacked(packed, 4, 16).long()]


def _five_bits(block: Fields) -> Tensor:
    return _unpacked(block.codes, 4, 16) + 16 * _unpacked(block.high_bits, 1, 1)


def _with_six_bit_scales(block: Fields, values: Tensor) -> Tensor:
    scales, minimums, rest = block.sub_scales.split(4, dim=1)
    scales = torch.cat([scales & 63, (rest & 15) | (scales >> 6 << 4)], 1)
    minimums = torch.cat([minimums & 63, (rest >> 4) | (minimums >> 6 << 4)], 1)
    return _scaled(values, _half(block.scale) * scales, _half(block.minimum) * minimums)


def plain(dtype: torch.dtype) -> Callable[[Fields], Tensor]:
    return lambda block: block.codes.view(dtype)


def q4_0(block: Fields) -> Tensor:
    return _half(block.scale) * (_unpacked(block.codes, 4, 16) - 8)


def q4_1(block: Fields) -> Tensor:
    return _half(block.scale) * _unpacked(block.codes, 4, 16) + _half(block.minimum)


def q5_0(block: Fields) -> Tensor:
    return _half(block.scale) * (_five_bits(block) - 16)


def q5_1(block: Fields) -> Tensor:
    return _half(block.scale) * _five_bits(block) + _half(block.minimum)


def q8_0(block: Fields) -> Tensor:
    return _half(block.scale) * block.codes.view(torch.int8)


def q2_k(block: Fields) -> Tensor:
    scales = _half(block.scale) * (block.sub_scales & 15)
    minimums = _half(block.minimum) * (block.sub_scales >> 4)
    return _scaled(_unpacked(block.codes, 2, 32), scales, minimums)


def q3_k(block: Fields) -> Tensor:
    values = _unpacked(block.codes, 2, 32) + 4 * _unpacked(block.high_bits, 1, 32) - 4
    scales = _unpacked(block.sub_scales, 4, 8) + 16 * _unpacked(block.high_sub_scales, 2, 4) - 32
    return _scaled(values, _half(block.scale) * scales)


def q4_k(block: Fields) -> Tensor:
    return _with_six_bit_scales(block, _unpacked(block.codes, 4, 32))


def q5_k(block: Fields) -> Tensor:
    values = _unpacked(block.codes, 4, 32) + 16 * _unpacked(block.high_bits, 1, 32)
    return _with_six_bit_scales(block, values)


def q6_k(block: Fields) -> Tensor:
    values = _unpacked(block.codes, 4, 64) + 16 * _unpacked(block.high_bits, 2, 32) - 32
    return _scaled(values, _half(block.scale) * block.sub_scales.view(torch.int8))


def iq4_nl(block: Fields) -> Tensor:
    return _half(block.scale) * _levels(IQ4_LEVELS, block.codes)


def iq4_xs(block: Fields) -> Tensor:
    scales = _unpacked(block.sub_scales, 4, 1) + 16 * _unpacked(block.high_sub_scales, 2, 1) - 32
    return _scaled(_levels(IQ4_LEVELS, block.codes), _half(block.scale) * scales)


def mxfp4(block: Fields) -> Tensor:
    return torch.exp2(block.exponent.float() - 128) * _levels(FP4_LEVELS, block.codes)


def _integers(packed: Tensor, size: int) -> Tensor:
    """Read unsigned integers of `size` bytes each."""
    shifts = torch.arange(0, 8 * size, 8, device=packed.device)
    return (packed.unflatten(1, (-1, size)).long() << shifts).sum(2)


def _lowest_four(numbers: Tensor, bits: int) -> Tensor:
    """Take four numbers of `bits` bits from the low end of each."""
    shifts = torch.arange(0, 4 * bits, bits, device=numbers.device)
    return ((numbers[:, :, None] >> shifts) % 2**bits).flatten(1)


def _entries(ggml_type: str, indices: Tensor) -> Tensor:
    grid = GRIDS[ggml_type]
    entries = codebook(ggml_type, indices.device).view(-1, grid.width).float() - grid.offset
    return torch.nn.functional.embedding(indices.long(), entries).flatten(1)


def _signs(packed: Tensor, stored_bits: int = 8) -> Tensor:
    """Give eight signs for each number. Where only seven are stored, the last makes the negatives even."""
    bits = (torch.arange(256, device=packed.device)[:, None] >> torch.arange(8, device=packed.device)) & 1
    if stored_bits == 7:
        bits = torch.cat([bits[:, :7], bits[:, :7].sum(1, keepdim=True) % 2], 1)
    return torch.nn.functional.embedding(packed.long(), 1 - 2 * bits.float()).flatten(1)


def iq1_s(block: Fields) -> Tensor:
    high = _integers(block.high_bits, 2)
    scales = _half(block.scale) * (2 * (high >> 12 & 7) + 1)
    values = _entries("IQ1_S", block.codes + 256 * _lowest_four(high, 3))
    return _scaled(values, scales, scales * ((high >> 15) / 4 - 0.125))


def iq1_m(block: Fields) -> Tensor:
    """Decode IQ1_M, whose fp16 scale is spread over the top nibbles of its sub-scales."""
    high = _unpacked(block.high_bits, 4, 1)
    shorts = _integers(block.sub_scales, 2)
    outer = ((shorts >> 12) << torch.arange(0, 16, 4, device=shorts.device)).sum(1, keepdim=True)
    scales = outer.to(torch.int16).view(torch.float16).float() * (2 * _lowest_four(shorts, 3) + 1)
    scales = scales.repeat_interleave(2, 1)
    values = _entries("IQ1_M", block.codes + 256 * (high % 8))
    return _scaled(values, scales, scales * (high // 8 / 4 - 0.125))


def iq2_xxs(block: Fields) -> Tensor:
    indices, rest = (half.flatten(1) for half in block.codes.unflatten(1, (8, 2, 4)).unbind(2))
    rest = _integers(rest, 4)
    values = _entries("IQ2_XXS", indices) * _signs(_lowest_four(rest, 7), 7)
    return _scaled(values, _half(block.scale) * ((rest >> 28) + 0.5) / 4)


def iq2_xs(block: Fields) -> Tensor:
    shorts = _integers(block.codes, 2)
    values = _entries("IQ2_XS", shorts & 511) * _signs(shorts >> 9, 7)
    return _scaled(values, _half(block.scale) * (_unpacked(block.sub_scales, 4, 1) + 0.5) / 4)


def iq2_s(block: Fields) -> Tensor:
    values = _entries("IQ2_S", block.codes + 256 * _unpacked(block.high_bits, 2, 1))
    scales = _half(block.scale) * (_unpacked(block.sub_scales, 4, 1) + 0.5) / 4
    return _scaled(values * _signs(block.signs), scales)


def iq3_xxs(block: Fields) -> Tensor:
    words = _integers(block.signs, 4)
    values = _entries("IQ3_XXS", block.codes) * _signs(_lowest_four(words, 7), 7)
    return _scaled(values, _half(block.scale) * ((words >> 28) + 0.5) / 2)


def iq3_s(block: Fields) -> Tensor:
    values = _entries("IQ3_S", block.codes + 256 * _unpacked(block.high_bits, 1, 1))
    scales = _half(block.scale) * (2 * _unpacked(block.sub_scales, 4, 1) + 1)
    return _scaled(values * _signs(block.signs), scales)
