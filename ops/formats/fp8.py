"""e4m3 weights, with a scale for each expert, row or block."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..checks import FLOAT_DTYPES, check_choice, check_device, check_optional_tensors, check_tensors
from .base import FORMATS, Draw, ExpertIndex, Format, Fp8Scales, Size, Weight, check_table
from .device import Matrix, Target, jit, tl
from .loads import element_pointer, split_columns, stored_piece, stored_tile, truncate_to_bf16
from .matrix import as_matrix
from .words import half, words

FN = torch.float8_e4m3fn
FNUZ = torch.float8_e4m3fnuz
E8M0 = torch.float8_e8m0fnu
# With no FP8 hardware, a byte's bits are moved into an fp16's fields, which is this many times too small.
WIDENING_GAINS = {FN: 256.0, FNUZ: 128.0}
BLOCK_SIZES = (32, 64, 128)


class _Options(NamedTuple):
    early_gain: float  # applied to each value, where `Matrix.GAIN` is applied to the sum
    fnuz: bool


def fp8_name(block_columns: int) -> str:
    """Return the format's name for scale blocks of that width, or with 0, for scales by row."""
    return f"fp8_block{block_columns}" if block_columns else "fp8"


@dataclass(frozen=True, eq=False)
class Fp8Weight(Weight):
    """This holds FP8 experts: the real value is `data * scale`.

    `data` is `[E, N, K]`, e4m3fn or e4m3fnuz. `scale` is `[E]`, `[E, N]` or, with
    `block=(rows, columns)`, `[E, ceil(N / rows), ceil(K / columns)]`. `input_scale` is one static
    scale for this matrix's input, for the paths that quantise it; without one they scale dynamically.
    """

    data: torch.Tensor
    scale: torch.Tensor
    block: tuple[int, int] | None = None
    input_scale: torch.Tensor | None = None
    SHARED = ("input_scale",)

    def __post_init__(self) -> None:
        check_tensors(data=self.data, scale=self.scale)
        check_optional_tensors(input_scale=self.input_scale)
        check_choice("the dtype of Fp8Weight data", self.data.dtype, (FN, FNUZ))
        check_table("Fp8Weight data", self.data)
        check_choice("the dtype of Fp8Weight scale", self.scale.dtype, (*FLOAT_DTYPES, E8M0))
        check_device(self.data.device, scale=self.scale, input_scale=self.input_scale)
        self._check_scale_shapes()

    def _check_scale_shapes(self) -> None:
        experts, rows, columns = self.data.shape
        if self.block is None:
            expected = [[experts], [experts, rows]]
        else:
            if len(self.block) != 2:
                raise ValueError(f"Fp8Weight block is {self.block}; expected (rows, columns)")
            for size in self.block:
                check_choice("a side of Fp8Weight block", size, BLOCK_SIZES)
            expected = [[experts, -(-rows // self.block[0]), -(-columns // self.block[1])]]
        if list(self.scale.shape) not in expected:
            raise ValueError(
                f"Fp8Weight scale has shape {list(self.scale.shape)}; {self.data.dtype} data of shape "
                f"{list(self.data.shape)} with block={self.block} needs {' or '.join(map(str, expected))}"
            )
        if self.input_scale is not None and self.input_scale.numel() != 1:
            raise ValueError(
                f"Fp8Weight input_scale has shape {list(self.input_scale.shape)}; expected one value, "
                "such as the largest of the experts' scales"
            )

    def to(self, dtype: torch.dtype) -> Fp8Weight:
        """Return exactly the same values in the other FP8 encoding, or `self` if it is in `dtype` already.

        A byte means half as much in e4m3fnuz, so the bytes stay and the scales change.
        """
        check_choice("dtype", dtype, (FN, FNUZ))
        if dtype == self.data.dtype:
            return self
        raw = self.data.view(torch.uint8)
        if dtype == FNUZ:
            raw = raw.masked_fill(raw == 0x80, 0)  # negative zero would be NaN
            factor = 2.0
        elif bool(((raw & 0x7F) == 0x7F).any()):
            raise ValueError("Fp8Weight data holds ±240, whose byte is NaN in e4m3fn; keep it in e4m3fnuz")
        else:
            factor = 0.5
        input_scale = None if self.input_scale is None else self.input_scale * factor
        scale = self.scale.float() if self.scale.dtype == E8M0 else self.scale
        return dataclasses.replace(self, data=raw.view(dtype), scale=scale * factor, input_scale=input_scale)

    @classmethod
    def formats(cls) -> list[Format]:
        return [Format(fp8_name(side), cls, "fp8", 1, scale_block=side) for side in (0, *BLOCK_SIZES)]

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        """Draw random values, with a scale for each row or for each square block."""
        experts, rows, columns = size
        side = format.scale_block
        if side:
            block = (side, side)
            variation = draw.normal(experts, -(-rows // side), -(-columns // side))
        else:
            block = None
            variation = draw.normal(experts, rows)
        scale = variation.mul(0.3).exp() * columns**-0.5 / 16
        return cls(draw.table(size, fp8, 16), scale, block)

    @property
    def format(self) -> Format:
        return FORMATS[fp8_name(self.block[1] if self.block else 0)]

    @property
    def fp8_scales(self) -> Fp8Scales:
        """Return the scales as given, and as a grid in which a row is a block if there are no others."""
        grid = self.scale
        if grid.dim() == 1:
            grid = grid[:, None].expand(-1, self.shape[1])
        if self.block is None:
            grid = grid[:, :, None]
        return Fp8Scales(self.scale, grid, self.block)

    @property
    def static_scale(self) -> torch.Tensor | None:
        return self.input_scale

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        scale = self.fp8_scales.grid[experts].float()
        if self.block is not None:
            _, rows, columns = self.data.shape
            scale = scale.repeat_interleave(self.block[0], -2)[..., :rows, :]
            scale = scale.repeat_interleave(self.block[1], -1)[..., :columns]
        return (self.codes(experts).float() * scale).to(dtype)

    def codes(self, experts: ExpertIndex) -> torch.Tensor:
        """Return some experts' FP8 values, unscaled, in the order of their rows and columns."""
        return self.data[experts]

    def matrix(self, target: Target) -> Matrix:
        """Describe the table to the kernels, which widen its bytes by hand unless the card takes them."""
        native = self.data.dtype == target.native_fp8
        gain = 1.0 if native else WIDENING_GAINS[self.data.dtype]
        # The sum can make up the gain, except in fp16, whose subnormals an MI200 would flush.
        early_gain = gain if target.operands == torch.float16 else 1.0
        by_words = self.data.dtype == FN and not native and self._has_aligned_rows()
        # Unpacking by words takes a third of the instructions, but a pipeline would hold those in registers.
        always_unpacks = by_words and not target.pipelined
        grid = self.fp8_scales.grid
        return as_matrix(
            self,
            target,
            _unpack_words if by_words else _unpack,
            _Options(early_gain=early_gain, fnuz=self.data.dtype == FNUZ),
            data=self.data if native else self.data.view(torch.int8),
            load=None if always_unpacks else _load,
            scale=grid.view(torch.uint8) if grid.dtype == E8M0 else grid,
            scale_block=self.block or (1, 0),
            gain=gain / early_gain,
        )

    def _has_aligned_rows(self) -> bool:
        """Tell whether every row is contiguous, and starts and ends at a multiple of 16 bytes."""
        expert_stride, row_stride, column_stride = self.data.stride()
        offsets = (expert_stride, row_stride, self.shape[2], self.data.storage_offset())
        return all(offset % 16 == 0 for offset in offsets) and column_stride == 1


@dataclass(frozen=True, eq=False)
class Fp8WeightByExpert(Fp8Weight):
    """This is an FP8 table with a static input scale for each expert, as Intel's op takes."""

    input_scales: torch.Tensor | None = None

    @classmethod
    def formats(cls) -> list[Format]:
        return []

    @property
    def static_scale(self) -> torch.Tensor | None:
        return self.input_scales


@jit
def _widened(matrix: Matrix, values: tl.tensor) -> tl.tensor:
    """Widen e4m3 bytes that were loaded as int8 to fp16. Values loaded as FP8 pass through.

    The results are too small by WIDENING_GAINS, unless the early gain makes that up.
    """
    if values.dtype == tl.int8:
        bits = (values.to(tl.int16) << 7) & ~0x4000
        if matrix.OPTIONS.fnuz:
            bits = tl.where(values == -128, tl.full((), 0x7E00, tl.int16), bits)
        else:
            bits |= (bits + 0x80) & 0x4000  # only NaN's seven ones carry into the exponent
        values = bits.to(tl.float16, bitcast=True)
        if matrix.OPTIONS.early_gain != 1.0:
            values *= matrix.OPTIONS.early_gain
    return values


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return a piece as one run with no scale. device.py has the contract."""
    values = _widened(matrix, stored_piece(matrix, expert, row, piece)).to(tl.float32)
    run = (split_columns(values),)
    return (run,)


@jit
def odd_bytes_as_halves(word: tl.tensor) -> tl.tensor:
    """Widen the e4m3fn values in bytes 1 and 3 of a word to two fp16s, each 256 times too small."""
    bits = (word & 0x80008000) | ((word >> 1) & 0x3F803F80)
    return bits | ((bits + 0x00800080) & 0x40004000)  # only NaN's seven ones carry into the exponent


@jit
def _unpack_words(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Do what `_unpack` does, but load whole words and widen two values at once."""
    packed = words(matrix, element_pointer(matrix, expert, row, piece * 16), 4, 16)
    values = ()
    for index in tl.static_range(4):
        even = odd_bytes_as_halves(packed[index] << 8)
        odd = odd_bytes_as_halves(packed[index])
        values += (half(even), half(odd), half(even >> 16), half(odd >> 16))
    if matrix.OPTIONS.early_gain != 1.0:
        return ((values, matrix.OPTIONS.early_gain),)
    else:
        return ((values,),)


@jit
def _load(
    matrix: Matrix,
    expert: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Load [BLOCK_K, rows] values as operands of a matrix instruction."""
    values = _widened(matrix, stored_tile(matrix, expert, rows, start, BLOCK_K, MASKED))
    if tl.bfloat16 == DTYPE:
        return truncate_to_bf16(values.to(tl.float32))  # exact: three mantissa bits
    else:
        return values.to(DTYPE)
