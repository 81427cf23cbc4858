"""Gate and up in two ggml types. Each lane decodes both and keeps one, so this is slower than either."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..base import Draw, ExpertIndex, Format, Size, Weight, format_named
from ..device import Matrix, Target, jit, tl
from ..loads import row_pointer, split_columns
from ..matrix import as_matrix
from . import GGML_TYPES, PLAIN_TYPES, GgufWeight
from .blocks import BlockLayout
from .codebooks import GRIDS, codebook
from .loaders import Reading, piece_at


class _Options(NamedTuple):
    gate: Reading
    up: Reading
    first_up_row: int  # 0 if the rows alternate


def _row_bytes(ggml_type: str, columns: int) -> int:
    return columns // GGML_TYPES[ggml_type].block_values * GGML_TYPES[ggml_type].block_bytes


def _whole_words(size: int) -> int:
    return -(-size // 4) * 4


@dataclass(frozen=True, eq=False)
class GgufPair(Weight):
    """A first table whose gate and up have different ggml types.

    `data` is uint8 `[E, I, bytes]`: a gate row, then its up row, each padded to whole words.
    """

    data: torch.Tensor
    gate_type: str
    up_type: str
    columns: int
    alternating: bool = False

    @classmethod
    def of(cls, gate: GgufWeight, up: GgufWeight, alternating: bool = False) -> GgufPair:
        rows = [F.pad(each.data, (0, -each.data.shape[2] % 4)) for each in (gate, up)]
        return cls(torch.cat(rows, 2), gate.ggml_type, up.ggml_type, gate.shape[2], alternating)

    @classmethod
    def formats(cls) -> list[Format]:
        return []

    @classmethod
    def compound(cls, name: str) -> Format | None:
        """Return the format for a name such as "Q4_K+Q6_K", or None for any other name."""
        names = name.split("+")
        if len(names) != 2 or names[0] not in GGML_TYPES or names[1] not in GGML_TYPES:
            return None
        gate, up = map(format_named, names)
        block_values = max(32, gate.block_values, up.block_values)
        value_bytes = (gate.value_bytes + up.value_bytes) / 2
        return Format(name, cls, "ggml pair", value_bytes, block_values, block_bytes=1, piece=32, slow=True)

    @classmethod
    def sample(cls, format: Format, size: Size, draw: Draw, fp8: torch.dtype) -> Weight:
        half = size[0], size[1] // 2, size[2]
        gate, up = (GgufWeight.sample(format_named(name), half, draw, fp8) for name in format.name.split("+"))
        return cls.of(gate, up)

    @property
    def format(self) -> Format:
        return format_named(f"{self.gate_type}+{self.up_type}")

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.data), 2 * self.data.shape[1], self.columns

    @property
    def _starts(self) -> tuple[tuple[str, int], ...]:
        return (self.gate_type, 0), (self.up_type, _whole_words(_row_bytes(self.gate_type, self.columns)))

    def decode(self, experts: ExpertIndex, dtype: torch.dtype) -> torch.Tensor:
        """Decode the two halves, and put their rows in the layer's order."""
        halves = [
            GgufWeight(self.data.narrow(2, start, _row_bytes(name, self.columns)), name).decode(
                experts, dtype
            )
            for name, start in self._starts
        ]
        return torch.stack(halves, -2 if self.alternating else -3).flatten(-3, -2)

    def decode_rows(self, expert: int, rows: range) -> torch.Tensor:
        wanted = torch.tensor(rows)
        half = self.data.shape[1]
        stored_rows = wanted // 2 if self.alternating else wanted % half
        is_up = wanted % 2 if self.alternating else wanted // half
        own = replace(self, data=self.data[expert, stored_rows][None], alternating=True)
        return own.decode(0, torch.float32)[2 * torch.arange(len(rows)) + is_up]

    def matrix(self, target: Target) -> Matrix:
        """Describe the table to the Triton kernels, with a way to read each half."""
        halves = []
        sides: list[torch.Tensor] = []
        for name, start in self._starts:
            kind = GGML_TYPES[name]
            if name in PLAIN_TYPES:
                reading = Reading(
                    _PLAIN[name], BlockLayout(32, 32 * kind.block_bytes), pieces=1, codebook=-1, weave=1
                )
            elif name in GRIDS:
                reading = kind.reading(codebook=len(sides))
                sides.append(codebook(name, self.data.device))
            else:
                reading = kind.reading(codebook=-1)
            halves.append(reading._replace(start=start))
        gate, up = halves
        options = _Options(gate, up, first_up_row=0 if self.alternating else self.data.shape[1])
        return as_matrix(self, target._replace(packed_dots=False), _unpack, options, sides=tuple(sides))


@jit
def _floats(block: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    at = block.to(tl.pointer_type(DTYPE))[:, None] + tl.arange(0, 32)[None, :]
    return ((split_columns(tl.load(at).to(tl.float32)), 1.0),)


@jit
def _f32(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    return _floats(block, tl.float32)


@jit
def _f16(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    return _floats(block, tl.float16)


@jit
def _bf16(matrix: Matrix, block: tl.tensor, piece: tl.tensor, AT: BlockLayout) -> tl.tuple:
    return _floats(block, tl.bfloat16)


_PLAIN = {"F32": _f32, "F16": _f16, "BF16": _bf16}


@jit
def _scaled(run: tl.tuple) -> tl.tuple:
    values = ()
    for at in tl.static_range(len(run[0])):
        value = run[0][at] * run[1]
        values += (value + run[2] if len(run) > 2 else value,)
    return values


@jit
def _either(second: tl.tensor, firsts: tl.tuple, seconds: tl.tuple) -> tl.tuple:
    values = ()
    for at in tl.static_range(len(firsts)):
        values += (tl.where(second, seconds[at], firsts[at]),)
    return values


@jit
def _in_order(matrix: Matrix, row: tl.tensor, piece: tl.tensor, READING: Reading) -> tl.tuple:
    """Decode 32 neighbouring values, whatever the type's own order."""
    WEAVE: tl.constexpr = READING.weave
    start = row + READING.start
    values = ()
    if WEAVE == 1:
        runs = piece_at(matrix, start, piece, READING)
        for index in tl.static_range(len(runs)):
            values += _scaled(runs[index])
    else:
        for half in tl.static_range(2):
            sixteen = piece * 2 + half
            runs = piece_at(matrix, start, piece // WEAVE * WEAVE + sixteen % WEAVE, READING)
            values += _either(sixteen // WEAVE % 2 == 1, _scaled(runs[0]), _scaled(runs[1]))
    return values


@jit
def _unpack(matrix: Matrix, expert: tl.tensor, row: tl.tensor, piece: tl.tensor) -> tl.tuple:
    HALF: tl.constexpr = matrix.OPTIONS.first_up_row
    if HALF == 0:
        is_up = row % 2 == 1
        at = row_pointer(matrix, expert, row // 2)
    else:
        is_up = row >= HALF
        at = row_pointer(matrix, expert, row % HALF)
    gate = _in_order(matrix, at, piece, matrix.OPTIONS.gate)
    up = _in_order(matrix, at, piece, matrix.OPTIONS.up)
    return ((_either(is_up, gate, up),),)
