"""E2M1 codes: MXFP4, with a power of two for every 32, and NVFP4, with an e4m3 scale for every 16."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..checks import (
    FLOAT_DTYPES,
    check_choice,
    check_device,
    check_optional_tensors,
    check_shape,
    check_tensors,
)
from .base import FORMATS, Draw, ExpertIndex, Format, Size, Weight, check_table
from .device import INTERPRETED, Matrix, Target, alignment, as_matrix, constexpr, jit, tl
from .fp8 import E8M0, FN, odd_bytes_as_halves
from .loads import e8m0_value, row_pointer
from .words import byte, half, opaque_word, permute, words

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# A code, moved into an fp16's fields, is its value over this.
SOFTWARE_GAIN = 2.0**14
_SOFTWARE_GAIN, _LARGEST = constexpr(SOFTWARE_GAIN), constexpr(torch.finfo(torch.float32).max)


class _Options(NamedTuple):
    aligned: int


def late_gain(target: Target) -> float:
    """The sum makes up MXFP4's gain, which would overflow a large scale. Operands in fp16 lack the range."""
    exact = target.native_fp4 or target.packed_dots
    return 1.0 if exact or target.operands == torch.float16 else SOFTWARE_GAIN


def for_fp4(target: Target) -> Target:
    """Return the target without packed dots where the card converts FP4, which takes fewer instructions."""
    return target._replace(packed_dots=False) if target.native_fp4 else target


@dataclass(frozen=True, eq=False)
class Fp4Weight(Weight):
    """FP4 experts. `data` is uint8 `[E, N, K / 2]`, with even columns in the low nibbles.

    A uint8 `scale` `[E, N, K / 32]` is MXFP4, and means `2 ** (scale - 127)`. An e4m3fn `scale`
    `[E, N, K / 16]` is NVFP4, multiplied by `global_scale`: `[E]`, or `[E, 2]` for the rows' two halves.
    """

    data: torch.Tensor
    scale: torch.Tensor
    global_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_tensors(data=self.data, scale=self.scale)
        check_optional_tensors(global_scale=self.global_scale)
        check_choice("the dtype of Fp4Weight data", self.data.dtype, (torch.uint8,))
        check_table("Fp4Weight data", self.data)
        check_choice("the dtype of Fp4Weight scale", self.scale.dtype, (torch.uint8, E8M0, FN))
        check_device(self.data.device, scale=self.scale, global_scale=self.global_scale)
        (experts, rows, columns), group = self.shape, self.group
        if columns % group or self.data.stride(2) != 1:
            raise ValueError(
                f"Fp4Weight data has rows of {columns} values, {self.data.stride(2)} bytes apart; "
                f"they must be contiguous, in whole groups of {group}"
            )
        check_shape(
            "Fp4Weight scale", self.scale, (experts, rows, columns // group), f"one for {group} values"
        )
        if self.global_scale is not None:
            if group == 32:
                raise ValueError("Fp4Weight has a global_scale, which MXFP4 does not take; leave it out")
            check_choice("the dtype of Fp4Weight global_scale", self.global_scale.dtype, FLOAT_DTYPES)
            if self.global_scale.shape != (experts, 2) or rows % 2:
                check_shape("Fp4Weight global_scale", self.global_scale, (experts,), "one for each expert")

    @classmethod
    def formats(cls) -> list[Format]:
        mxfp4 = Format("mxfp4", cls, "mxfp4", 17 / 32, 32, block_bytes=16, piece=32, bits=4, pair_gap=4)
        return [
            mxfp4,
            replace(mxfp4, name="nvfp4", family="nvfp4", value_bytes=9 / 16),
            # Rows that end in half a piece.
            Format("nvfp4_fine", cls, "nvfp4", 9 / 16, block_bytes=8, bits=4, slow=True),
        ]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        (experts, rows, columns), spread = size, size[2] ** -0.5 / 3
        data = draw.bytes(experts, rows, columns // 2)
        if format.family == "mxfp4":
            powers = draw.normal(experts, rows, columns // 32).mul(0.3).exp().mul(spread).log2().round()
            return cls(data, (powers + 127).to(torch.uint8))
        scale = draw.normal(experts, rows, columns // 16).mul(0.3).exp().mul(64).clamp(max=448).to(FN)
        return cls(data, scale, draw.normal(experts).mul(0.2).exp() * spread / 64)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:2], self.data.shape[2] * 2)

    @property
    def group(self) -> int:
        return 16 if self.scale.dtype == FN else 32

    @property
    def format(self) -> Format:
        return FORMATS["mxfp4" if self.group == 32 else "nvfp4_fine" if self.shape[2] % 32 else "nvfp4"]

    def _outer(self) -> torch.Tensor | None:
        """[E, parts of the rows, 1]."""
        outer = self.global_scale
        return None if outer is None else (outer[:, None] if outer.dim() == 1 else outer)[:, :, None]

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        stored, scale, outer = self.data[experts], self.scale[experts], self._outer()
        levels = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=stored.device)
        pairs = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1).float()
        scale = scale.float() if self.group == 16 else torch.exp2(scale.view(torch.uint8).float() - 127)
        if outer is not None:
            scale = scale * outer[experts].repeat_interleave(self.shape[1] // outer.shape[1], -2)
        values = torch.nn.functional.embedding(stored.int(), pairs).reshape(*scale.shape, self.group)
        return (values * scale[..., None]).flatten(-2).to(dtype)

    def cut(self, expert: int, rows: range) -> Weight:
        if self.global_scale is None or self.global_scale.dim() == 1:
            return super().cut(expert, rows)
        return replace(self, global_scale=self.global_scale[:, 2 * rows.start // self.shape[1]]).cut(
            expert, rows
        )

    def trimmed(self, rows: int, columns: int) -> Weight | None:
        if self.global_scale is not None or columns % 32:
            return None
        return Fp4Weight(self.data[:, :rows, : columns // 2], self.scale[:, :rows, : columns // self.group])

    def matrix(self, target: Target) -> Matrix:
        target = for_fp4(target)
        outer, sides = self._outer(), (self.scale.view(torch.uint8),)
        block = self.shape[1] // (1 if outer is None else outer.shape[1]), 0
        aligned = min(alignment(self.data), self.format.block_bytes)
        is_mx = self.group == 32
        return as_matrix(
            self,
            target,
            _unpack,
            _Options(aligned),
            sides=sides,
            # Elsewhere Triton unpacks in software, at greater length than `_unpack`.
            dot=_dot_scaled if is_mx and target.native_fp4 and target.operands == torch.bfloat16 else None,
            run=self.group,
            scale=outer,
            scale_block=block,
            gain=late_gain(target) if is_mx else 1.0,
        )


@jit
def _dot_scaled(
    matrix: Matrix,
    a: tl.tensor,
    total: tl.tensor,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    MASKED: tl.constexpr,
) -> tl.tensor:
    pair, group = start // 2 + tl.arange(0, a.shape[1] // 2), start // 32 + tl.arange(0, a.shape[1] // 32)
    codes = row_pointer(matrix, expert, rows)[None, :] + pair[:, None]
    scales = row_pointer(matrix.sides[0], expert, rows)[:, None] + group[None, :] * matrix.sides[0].strides[2]
    if MASKED:
        b = tl.load(codes, pair[:, None] < matrix.COLUMNS // 2, 0, cache_modifier=matrix.CACHE)
        scale = tl.load(scales, group[None, :] < matrix.COLUMNS // 32, 0)
    else:
        b, scale = tl.load(codes, cache_modifier=matrix.CACHE), tl.load(scales)
    return tl.dot_scaled(a, None, "bf16", b, scale, "e2m1", total, fast_math=True)


@jit
def mx_scale(matrix: Matrix, exponent: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """For what `eight_values` gives. It stays finite, so that a block of zeros is zero under any scale."""
    EARLY: tl.constexpr = 1.0 if NATIVE or matrix.PAIR_GAP > 0 else _SOFTWARE_GAIN / matrix.GAIN
    if EARLY == 1.0:
        return e8m0_value(exponent)
    else:
        return tl.minimum(e8m0_value(exponent) * EARLY, _LARGEST)


@jit
def _in_hardware(word: tl.tensor, ASSEMBLY: tl.constexpr) -> tl.tuple:
    pair = tl.inline_asm_elementwise(ASSEMBLY, "=v,v", [word], tl.uint64, is_pure=True, pack=1)
    return pair.to(tl.uint32).to(tl.float32, bitcast=True), (pair >> 32).to(tl.uint32).to(
        tl.float32, bitcast=True
    )


@jit
def _two_pairs(matrix: Matrix, magnitudes: tl.tensor, signs: tl.tensor) -> tl.tuple:
    """Look up four codes' fp16s. A byte of `magnitudes` holds one in its low bits, and of `signs` at the top.

    A table, because moving the bits would make 0.5 a subnormal, which a dot instruction may flush.
    """
    high_bytes = permute(
        matrix, opaque_word(matrix, 0x46444240), opaque_word(matrix, 0x3E3C3800), magnitudes & 0x07070707
    )
    high_bytes |= signs & opaque_word(matrix, 0x80808080)
    even_places = opaque_word(matrix, 0x02040004) + tl.zeros_like(high_bytes)
    return permute(matrix, opaque_word(matrix, 0), high_bytes, even_places), high_bytes & 0xFF00FF00


@jit
def eight_values(matrix: Matrix, word: tl.tensor, NATIVE: tl.constexpr) -> tl.tuple:
    """Decode a word's eight codes. For packed dots they come as four pairs, each four nibbles apart."""
    if matrix.PAIR_GAP > 0:
        even = _two_pairs(matrix, word, word << 4)
        odd = _two_pairs(matrix, word >> 4, word)
        return even[0], odd[0], even[1], odd[1]
    elif NATIVE:
        values = _in_hardware(word, "v_cvt_scalef32_pk_f32_fp4 $0, $1, 1.0")
        values += _in_hardware(word, "v_cvt_scalef32_pk_f32_fp4 $0, $1, 1.0 op_sel:[1,0,0]")
        values += _in_hardware(word, "v_cvt_scalef32_pk_f32_fp4 $0, $1, 1.0 op_sel:[0,1,0]")
        return values + _in_hardware(word, "v_cvt_scalef32_pk_f32_fp4 $0, $1, 1.0 op_sel:[1,1,0]")
    else:
        # Each nibble becomes the high byte of an fp16.
        even = ((word << 4) & 0x80808080) | ((word << 1) & 0x0E0E0E0E)
        odd = (word & 0x80808080) | ((word >> 3) & 0x0E0E0E0E)
        c, d = even & 0xFF00FF00, odd & 0xFF00FF00
        if matrix.AMD:  # one instruction each
            nothing, places = opaque_word(matrix, 0), opaque_word(matrix, 0x02040004) + tl.zeros_like(word)
            a, b = permute(matrix, nothing, even, places), permute(matrix, nothing, odd, places)
        else:
            a, b = (even << 8) & 0xFF00FF00, (odd << 8) & 0xFF00FF00
        return half(a), half(b), half(c), half(d), half(a >> 16), half(b >> 16), half(c >> 16), half(d >> 16)


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    NATIVE: tl.constexpr = matrix.NATIVE_FP4 and not INTERPRETED
    GAIN: tl.constexpr = 1.0 if NATIVE or matrix.PAIR_GAP > 0 else _SOFTWARE_GAIN
    at = row_pointer(matrix, expert, row) + piece * (matrix.PIECE // 2)
    packed = words(matrix, at, matrix.PIECE // 8, matrix.OPTIONS.aligned)
    scales = row_pointer(matrix.sides[0], expert, row) + piece * (
        matrix.PIECE // matrix.RUN * matrix.sides[0].strides[2]
    )
    first = eight_values(matrix, packed[0], NATIVE) + eight_values(matrix, packed[1], NATIVE)
    if matrix.PIECE == 16:
        return ((first, half(odd_bytes_as_halves(byte(scales) << 8)) * (256 * GAIN)),)
    else:
        second = eight_values(matrix, packed[2], NATIVE) + eight_values(matrix, packed[3], NATIVE)
        if matrix.RUN == 32:
            return ((first + second, mx_scale(matrix, byte(scales), NATIVE)),)
        else:
            both = odd_bytes_as_halves(
                (byte(scales) << 8) | (byte(scales + matrix.sides[0].strides[2]) << 24)
            )
            return (first, half(both) * (256 * GAIN)), (second, half(both >> 16) * (256 * GAIN))
