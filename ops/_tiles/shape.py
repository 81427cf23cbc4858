"""The records that tile choice works on, and the test of whether a tile may be launched."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._experts.spec import Experts
from .._formats.dense import DENSE_DTYPES, DENSE_NAMES
from .._formats.gguf import GGML_TYPES, PLAIN_TYPES
from .devices import Profile

DECODE_TOKENS = 64
MATRIX_SIDE = 16


def is_decode(tokens: int) -> bool:
    return tokens <= DECODE_TOKENS


class Tile(NamedTuple):
    rows: int  # slots
    columns: int  # weight rows; half gate and half up in a gated first GEMM
    depth: int
    warps: int
    stages: int


class Tiles(NamedTuple):
    up: Tile
    down: Tile


class Gemm(NamedTuple):
    format: str
    outputs: int  # weight rows
    depth: int

    @property
    def packed(self) -> bool:
        """Whether the kernel decodes ggml blocks."""
        return self.format in GGML_TYPES and self.format not in PLAIN_TYPES

    @property
    def scale_block(self) -> int:
        return int(self.format.partition("fp8_block")[2] or 0)

    @property
    def value_bytes(self) -> float:
        if self.format in GGML_TYPES:
            values, size, _ = GGML_TYPES[self.format]
            return size / values
        return 1 if self.format.startswith("fp8") else DENSE_DTYPES[self.format].itemsize


@dataclass(frozen=True)
class Shape:
    experts: int  # on this rank
    hidden: int
    width: int
    top_k: int
    dtype: str = "bf16"
    up_format: str = "bf16"
    down_format: str = "bf16"
    gated: bool = True
    ranks: int = 1  # over which the experts are spread
    fp8_encoding: str = ""

    @classmethod
    def of(cls, experts: Experts, top_k: int, dtype: torch.dtype) -> "Shape":
        up, down = experts._up, experts._down
        count, hidden, width = down._shape
        ranks = max(1, round(experts._id_count / count))
        fp8 = up._format.startswith("fp8") and up.data.dtype == down.data.dtype
        formats = DENSE_NAMES[dtype], up._format, down._format
        return cls(
            count, hidden, width, top_k, *formats, experts.gated, ranks, str(up.data.dtype) if fp8 else ""
        )

    @property
    def up(self) -> Gemm:
        return Gemm(self.up_format, self.width * (2 if self.gated else 1), self.hidden)

    @property
    def down(self) -> Gemm:
        return Gemm(self.down_format, self.hidden, self.width)

    def multiplies_in_fp8(self, profile: Profile) -> bool:
        """Whether prefill quantises its activations. Decode waits on memory, so it never does."""
        return self.fp8_encoding == str(profile.fp8) and self.dtype != "fp32"

    def experts_hit(self, tokens: int) -> float:
        """The expected number on this rank, under even routing."""
        chance = min(1.0, self.top_k / (self.experts * self.ranks))
        return max(1.0, self.experts * (1 - (1 - chance) ** tokens))

    def slots_per_expert(self, tokens: int) -> float:
        return tokens * self.top_k / (self.experts * self.ranks)


def shared_bytes(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> int:
    """An upper bound, which `vllm-moe audit` holds to what the compiler really allocates."""
    size = DENSE_DTYPES[shape.dtype].itemsize
    if not is_decode(tokens) and shape.multiplies_in_fp8(profile):
        size = 1
    columns = max(tile.columns, MATRIX_SIDE)
    operands = (tile.rows + columns) * tile.depth * max(size, gemm.value_bytes)
    # Cards that copy straight into shared memory hold every stage there; the others keep one in registers.
    direct = profile.family not in ("cdna", "rdna") or profile.arch == "gfx950"
    buffers = tile.stages if direct else max(1, tile.stages - 1)
    converted = 0 if gemm.format == shape.dtype or size == 1 else columns * tile.depth * size
    return int(1.125 * (operands * buffers + converted))


def why_unsound(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> str | None:
    for name, tile, gemm in (("up", tiles.up, shape.up), ("down", tiles.down, shape.down)):
        powers = tile[:4]
        if any(type(size) is not int or size < 1 for size in tile) or any(n & (n - 1) for n in powers):
            return f"{name} tile {list(tile)} has a size that is not a power of two"
        if tile.rows < MATRIX_SIDE or tile.columns < 2 or tile.depth < 32 or tile.warps * profile.wave > 1024:
            return f"{name} tile {list(tile)} is outside what the kernels can run"
        if gemm.packed and gemm.depth % tile.depth:
            return f"{name} tile depth {tile.depth} does not divide {gemm.depth}, as {gemm.format} needs"
        if 0 < gemm.scale_block < tile.depth:
            return f"{name} tile depth {tile.depth} spans more than one scale block of {gemm.scale_block}"
        needed = shared_bytes(tile, gemm, shape, tokens, profile)
        if needed > profile.shared_bytes:
            return f"{name} tile {list(tile)} may need {needed} of {profile.shared_bytes} shared bytes"
    group = tiles.up.columns // (2 if shape.gated else 1)
    if not is_decode(tokens) and shape.multiplies_in_fp8(profile) and tiles.down.depth > group:
        return f"down tile depth {tiles.down.depth} spans more than the {group} values that share a scale"
    return None
