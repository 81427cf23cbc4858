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
from .device import INTERPRETED, Matrix, Target, alignment, constexpr, jit, tl
from .fp8 import E8M0, FN, odd_bytes_as_halves
from .loads import e8m0_value, row_pointer
from .matrix import as_matrix
from .words import byte, half, opaque_word, permute, words

MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MXFP4_GROUP = 32  # values under one scale
NVFP4_GROUP = 16
# With no FP4 hardware, a code's bits are moved into an fp16's fields, which is this many times too small.
SOFTWARE_GAIN = 2.0**14
_SOFTWARE_GAIN = constexpr(SOFTWARE_GAIN)
_LARGEST = constexpr(torch.finfo(torch.float32).max)


class _Options(NamedTuple):
    aligned: int  # bytes that divide every piece's address


def late_gain(target: Target) -> float:
    """Return the factor by which a kernel must multiply its finished sums of MXFP4 values.

    Folding SOFTWARE_GAIN into a large scale would overflow it, so it is applied last. That is not possible
    with operands in fp16, which lack the range for the small values.
    """
    decodes_at_full_size = target.native_fp4 or target.packed_dots
    if decodes_at_full_size or target.operands == torch.float16:
        return 1.0
    return SOFTWARE_GAIN


def for_fp4(target: Target) -> Target:
    """Return the target without packed dots where the card converts FP4, which takes fewer instructions."""
    return target._replace(packed_dots=False) if target.native_fp4 else target


@dataclass(frozen=True, eq=False)
class Fp4Weight(Weight):
    """This holds FP4 experts. `data` is uint8 `[E, N, K / 2]`, with even columns in the low nibbles.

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
        experts, rows, columns = self.shape
        group = self.group
        if columns % group or self.data.stride(2) != 1:
            raise ValueError(
                f"Fp4Weight data has rows of {columns} values, {self.data.stride(2)} bytes apart; "
                f"they must be contiguous, in whole groups of {group}"
            )
        check_shape(
            "Fp4Weight scale", self.scale, (experts, rows, columns // group), f"one for {group} values"
        )
        if self.global_scale is not None:
            if group == MXFP4_GROUP:
                raise ValueError("Fp4Weight has a global_scale, which MXFP4 does not take; leave it out")
            check_choice("the dtype of Fp4Weight global_scale", self.global_scale.dtype, FLOAT_DTYPES)
            is_by_halves = self.global_scale.shape == (experts, 2) and rows % 2 == 0
            if not is_by_halves:
                check_shape("Fp4Weight global_scale", self.global_scale, (experts,), "one for each expert")

    @classmethod
    def formats(cls) -> list[Format]:
        """List MXFP4, NVFP4, and a slow NVFP4 for rows that end in half a piece."""
        mxfp4 = Format(
            "mxfp4",
            cls,
            "mxfp4",
            value_bytes=17 / 32,
            block_values=32,
            block_bytes=16,
            piece=32,
            bits=4,
            pair_gap=4,
        )
        nvfp4 = replace(mxfp4, name="nvfp4", family="nvfp4", value_bytes=9 / 16)
        fine = Format("nvfp4_fine", cls, "nvfp4", value_bytes=9 / 16, block_bytes=8, bits=4, slow=True)
        return [mxfp4, nvfp4, fine]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        """Draw random codes, with scales that vary from group to group."""
        experts, rows, columns = size
        spread = columns**-0.5 / 3  # a random code's value is about 3
        data = draw.bytes(experts, rows, columns // 2)
        is_mx = format.family == "mxfp4"
        groups = columns // (MXFP4_GROUP if is_mx else NVFP4_GROUP)
        variation = draw.normal(experts, rows, groups).mul(0.3).exp()
        if is_mx:
            powers = variation.mul(spread).log2().round()
            return cls(data, (powers + 127).to(torch.uint8))
        scale = variation.mul(64).clamp(max=448).to(FN)
        global_scale = draw.normal(experts).mul(0.2).exp() * spread / 64
        return cls(data, scale, global_scale)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:2], self.data.shape[2] * 2)

    @property
    def group(self) -> int:
        """Return how many values share a scale."""
        return NVFP4_GROUP if self.scale.dtype == FN else MXFP4_GROUP

    @property
    def format(self) -> Format:
        if self.group == MXFP4_GROUP:
            return FORMATS["mxfp4"]
        return FORMATS["nvfp4_fine" if self.shape[2] % 32 else "nvfp4"]

    def _global_grid(self) -> torch.Tensor | None:
        """Return the global scale, if there is one, as [E, 1 or 2 parts of the rows, 1]."""
        if self.global_scale is None:
            return None
        if self.global_scale.dim() == 1:
            return self.global_scale[:, None, None]
        return self.global_scale[:, :, None]

    def _decoded_scales(self, experts: ExpertIndex) -> torch.Tensor:
        """Return each group's whole scale, in fp32."""
        if self.group == MXFP4_GROUP:
            return torch.exp2(self.scale[experts].view(torch.uint8).float() - 127)
        scale = self.scale[experts].float()
        grid = self._global_grid()
        if grid is None:
            return scale
        rows_per_part = self.shape[1] // grid.shape[1]
        return scale * grid[experts].repeat_interleave(rows_per_part, -2)

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        """Look each byte up in a table of its two values, and scale them."""
        stored = self.data[experts]
        scale = self._decoded_scales(experts)
        levels = torch.tensor([*MAGNITUDES, *(-each for each in MAGNITUDES)], device=stored.device)
        values_of_byte = torch.stack([levels.repeat(16), levels.repeat_interleave(16)], 1).float()
        values = torch.nn.functional.embedding(stored.int(), values_of_byte).reshape(*scale.shape, self.group)
        return (values * scale[..., None]).flatten(-2).to(dtype)

    def cut(self, expert: int, rows: range) -> Weight:
        """Cut out some rows, with the global scale of the half that they lie in."""
        if self.global_scale is None or self.global_scale.dim() == 1:
            return super().cut(expert, rows)
        which_half = 2 * rows.start // self.shape[1]
        with_one_scale = replace(self, global_scale=self.global_scale[:, which_half])
        return with_one_scale.cut(expert, rows)

    def trimmed(self, rows: int, columns: int) -> Weight | None:
        if self.global_scale is not None or columns % 32:
            return None
        return Fp4Weight(self.data[:, :rows, : columns // 2], self.scale[:, :rows, : columns // self.group])

    def matrix(self, target: Target) -> Matrix:
        """Describe the table to the kernels. The loader applies only the groups' scales."""
        target = for_fp4(target)
        grid = self._global_grid()
        parts = 1 if grid is None else grid.shape[1]
        is_mx = self.group == MXFP4_GROUP
        # Anywhere else, Triton's scaled dot unpacks in software, at greater length than `_unpack`.
        has_scaled_dot = is_mx and target.native_fp4 and target.operands == torch.bfloat16
        return as_matrix(
            self,
            target,
            _unpack,
            _Options(aligned=min(alignment(self.data), self.format.block_bytes)),
            sides=(self.scale.view(torch.uint8),),
            dot=_dot_scaled if has_scaled_dot else None,
            run=self.group,
            scale=grid,
            scale_block=(self.shape[1] // parts, 0),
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
    """Add one step's product to `total`, by the card's own MXFP4 matrix instruction."""
    pair = start // 2 + tl.arange(0, a.shape[1] // 2)
    group = start // 32 + tl.arange(0, a.shape[1] // 32)
    codes = row_pointer(matrix, expert, rows)[None, :] + pair[:, None]
    scales = row_pointer(matrix.sides[0], expert, rows)[:, None] + group[None, :] * matrix.sides[0].strides[2]
    if MASKED:
        b = tl.load(codes, pair[:, None] < matrix.COLUMNS // 2, 0, cache_modifier=matrix.CACHE)
        scale = tl.load(scales, group[None, :] < matrix.COLUMNS // 32, 0)
    else:
        b = tl.load(codes, cache_modifier=matrix.CACHE)
        scale = tl.load(scales)
    return tl.dot_scaled(a, None, "bf16", b, scale, "e2m1", total, fast_math=True)


@jit
def mx_scale(matrix: Matrix, exponent: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Turn an e8m0 byte into the scale for the values that `eight_values` gives.

    It includes any gain that the kernel does not apply to its sums. It stays finite, so that a block of
    zeros is zero under any scale.
    """
    EARLY: tl.constexpr = 1.0 if NATIVE or matrix.PAIR_GAP > 0 else _SOFTWARE_GAIN / matrix.GAIN
    if EARLY == 1.0:
        return e8m0_value(exponent)
    else:
        return tl.minimum(e8m0_value(exponent) * EARLY, _LARGEST)


@jit
def _in_hardware(word: tl.tensor, ASSEMBLY: tl.constexpr) -> tl.tuple:
    """Convert one byte of a word to two fp32 values, by the instruction in ASSEMBLY."""
    pair = tl.inline_asm_elementwise(ASSEMBLY, "=v,v", [word], tl.uint64, is_pure=True, pack=1)
    low = pair.to(tl.uint32).to(tl.float32, bitcast=True)
    high = (pair >> 32).to(tl.uint32).to(tl.float32, bitcast=True)
    return low, high


@jit
def _two_pairs(matrix: Matrix, magnitudes: tl.tensor, signs: tl.tensor) -> tl.tuple:
    """Look up the fp16s of four codes, and return them as two words of two.

    Each byte of `magnitudes` holds a code in its low bits, and each byte of `signs` its sign at the top.
    It takes a table, because moving the bits would make 0.5 a subnormal, which a dot instruction may flush.
    """
    large = opaque_word(matrix, 0x46444240)  # the high bytes of 2, 3, 4 and 6 in fp16
    small = opaque_word(matrix, 0x3E3C3800)  # and of 0, 0.5, 1 and 1.5
    high_bytes = permute(matrix, large, small, magnitudes & 0x07070707)
    high_bytes |= signs & opaque_word(matrix, 0x80808080)
    even_places = opaque_word(matrix, 0x02040004) + tl.zeros_like(high_bytes)
    even_bytes = permute(matrix, opaque_word(matrix, 0), high_bytes, even_places)
    return even_bytes, high_bytes & 0xFF00FF00


@jit
def _in_software(matrix: Matrix, word: tl.tensor) -> tl.tuple:
    """Decode a word's eight codes to values that are SOFTWARE_GAIN times too small."""
    # Each nibble becomes the high byte of an fp16. The numbers in the names are the codes' columns.
    even = ((word << 4) & 0x80808080) | ((word << 1) & 0x0E0E0E0E)
    odd = (word & 0x80808080) | ((word >> 3) & 0x0E0E0E0E)
    pair_2_6 = even & 0xFF00FF00
    pair_3_7 = odd & 0xFF00FF00
    if matrix.AMD:  # a permute shifts and masks in one instruction
        nothing = opaque_word(matrix, 0)
        places = opaque_word(matrix, 0x02040004) + tl.zeros_like(word)
        pair_0_4 = permute(matrix, nothing, even, places)
        pair_1_5 = permute(matrix, nothing, odd, places)
    else:
        pair_0_4 = (even << 8) & 0xFF00FF00
        pair_1_5 = (odd << 8) & 0xFF00FF00
    first = (half(pair_0_4), half(pair_1_5), half(pair_2_6), half(pair_3_7))
    second = (half(pair_0_4 >> 16), half(pair_1_5 >> 16), half(pair_2_6 >> 16), half(pair_3_7 >> 16))
    return first + second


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
        return _in_software(matrix, word)


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return a piece as one run for each of its scales. device.py has the contract."""
    NATIVE: tl.constexpr = matrix.NATIVE_FP4 and not INTERPRETED
    GAIN: tl.constexpr = 1.0 if NATIVE or matrix.PAIR_GAP > 0 else _SOFTWARE_GAIN
    # `odd_bytes_as_halves` makes an e4m3 scale 256 times too small.
    NVFP4_GAIN: tl.constexpr = 256 * GAIN
    SCALE_STRIDE: tl.constexpr = matrix.sides[0].strides[2]
    RUNS: tl.constexpr = matrix.PIECE // matrix.RUN
    at = row_pointer(matrix, expert, row) + piece * (matrix.PIECE // 2)
    packed = words(matrix, at, matrix.PIECE // 8, matrix.OPTIONS.aligned)
    scales = row_pointer(matrix.sides[0], expert, row) + piece * (RUNS * SCALE_STRIDE)
    first = eight_values(matrix, packed[0], NATIVE) + eight_values(matrix, packed[1], NATIVE)
    if matrix.PIECE == 16:  # one group of NVFP4
        scale = half(odd_bytes_as_halves(byte(scales) << 8)) * NVFP4_GAIN
        return ((first, scale),)
    else:
        second = eight_values(matrix, packed[2], NATIVE) + eight_values(matrix, packed[3], NATIVE)
        if matrix.RUN == 32:  # one group of MXFP4
            return ((first + second, mx_scale(matrix, byte(scales), NATIVE)),)
        else:  # two groups of NVFP4
            both = odd_bytes_as_halves((byte(scales) << 8) | (byte(scales + SCALE_STRIDE) << 24))
            return (first, half(both) * NVFP4_GAIN), (second, half(both >> 16) * NVFP4_GAIN)
