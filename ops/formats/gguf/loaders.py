"""In-kernel decoders for ggml's quantised types.

Every type keeps 16 neighbouring values in 16 neighbouring bytes under one scale, so a tile is read as
[rows, runs, 16]. A decoder gets `block`, pointers [rows, runs, 1] to each run's block, and `run`, the
run's place in that block, and returns fp32.
"""

from __future__ import annotations

from ..device import Matrix, jit, tl, to_operand
from .decoders import IQ4_LEVELS

_IQ4_BYTES = bytes(level + 128 for level in IQ4_LEVELS)
IQ4_LOW = (tl.constexpr if tl else int)(int.from_bytes(_IQ4_BYTES[:8], "little"))
IQ4_HIGH = (tl.constexpr if tl else int)(int.from_bytes(_IQ4_BYTES[8:], "little"))


@jit
def _half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@jit
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@jit
def _run(at: tl.tensor, shift: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (tl.load(at + tl.arange(0, 16)[None, None, :]).to(tl.int32) >> shift) & ((1 << BITS) - 1)


@jit
def _five_bits(at: tl.tensor, run: tl.tensor) -> tl.tensor:
    fifths = tl.load((at + run * 2).to(tl.pointer_type(tl.uint16))).to(tl.int32)
    return _run(at + 4, run * 4, 4) | (((fifths >> tl.arange(0, 16)[None, None, :]) & 1) << 4)


@jit
def _iq4(index: tl.tensor) -> tl.tensor:
    # The 16 levels sit in two constants, so a lookup costs no memory access.
    low, high = tl.full((), IQ4_LOW, tl.uint64), tl.full((), IQ4_HIGH, tl.uint64)
    levels = tl.where(index < 8, low, high) >> ((index & 7) * 8).to(tl.uint64)
    return (levels.to(tl.int32) & 255).to(tl.float32) - 128.0


@jit
def _with_six_bit_scales(block: tl.tensor, run: tl.tensor, values: tl.tensor) -> tl.tensor:
    at = block + run // 2 % 4
    scale, minimum, rest = _byte(at + 4), _byte(at + 8), _byte(at + 12)
    scale = tl.where(run < 8, scale & 63, (rest & 15) | (scale >> 6 << 4))
    minimum = tl.where(run < 8, minimum & 63, (rest >> 4) | (minimum >> 6 << 4))
    return _half(block) * scale * values - _half(block + 2) * minimum


@jit
def _two_bits(at: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _run(at + run // 8 * 32 + run % 2 * 16, run // 2 % 4 * 2, 2)


@jit
def _four_bits(at: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _run(at + run // 4 * 32 + run % 2 * 16, run // 2 % 2 * 4, 4)


@jit
def q4_0(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _half(block) * (_run(block + 2, run * 4, 4) - 8)


@jit
def q4_1(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _half(block) * _run(block + 4, run * 4, 4) + _half(block + 2)


@jit
def q5_0(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _half(block) * (_five_bits(block + 2, run) - 16)


@jit
def q5_1(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _half(block) * _five_bits(block + 4, run) + _half(block + 2)


@jit
def q8_0(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _half(block) * _run(block + 2 + run * 16, 0, 8).to(tl.int8)


@jit
def q2_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    pair = _byte(block + run)
    return _half(block + 80) * (pair & 15) * _two_bits(block + 16, run) - _half(block + 82) * (pair >> 4)


@jit
def q3_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    low = (_byte(block + 96 + run % 8) >> (run // 8 * 4)) & 15
    high = (_byte(block + 104 + run % 4) >> (run // 4 * 2)) & 3
    values = _two_bits(block + 32, run) | (_run(block + run % 2 * 16, run // 2, 1) << 2)
    return _half(block + 108) * ((low | (high << 4)) - 32) * (values - 4)


@jit
def q4_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _with_six_bit_scales(block, run, _four_bits(block + 16, run))


@jit
def q5_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    values = _four_bits(block + 48, run) | (_run(block + 16 + run % 2 * 16, run // 2, 1) << 4)
    return _with_six_bit_scales(block, run, values)


@jit
def q6_k(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    low = _run(block + run // 8 * 64 + run % 4 * 16, run // 4 % 2 * 4, 4)
    values = low | (_two_bits(block + 128, run) << 4)
    return _half(block + 208) * _byte(block + 192 + run).to(tl.int8) * (values - 32)


@jit
def iq4_nl(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    return _half(block) * _iq4(_run(block + 2, run * 4, 4))


@jit
def iq4_xs(block: tl.tensor, run: tl.tensor) -> tl.tensor:
    group = run // 2
    low = (_byte(block + 4 + group // 2) >> (group % 2 * 4)) & 15
    high = (_byte(block + 2 + group // 4) >> (group % 4 * 2)) & 3
    values = _iq4(_run(block + 8 + group * 16, run % 2 * 4, 4))
    return _half(block) * ((low | (high << 4)) - 32) * values


@jit
def load(
    matrix: Matrix, rows: tl.tensor, start: tl.tensor, DEPTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    DECODE: tl.constexpr = matrix.OPTIONS[0]
    RUNS: tl.constexpr = matrix.OPTIONS[1] // 16
    run = (start // 16 + tl.arange(0, DEPTH // 16))[None, :, None]
    values = DECODE(rows[:, None, None] + run // RUNS * matrix.OPTIONS[2], run % RUNS)
    return tl.reshape(to_operand(values, DTYPE), (rows.shape[0], DEPTH))
