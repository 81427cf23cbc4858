"""Whether a tile may be launched."""

import math

from ...checks import DTYPES
from ...spec import Gemm, Shape
from ..base import DECODE_TOKENS, Kernel, Tile, Tiles
from .cards import Profile

MATRIX_SIDE = 16
VECTOR, GROUPED = "vector", "grouped"
VECTOR_TOKENS = 8  # beyond this, some expert is shared in any model


def form_of(tiles: Tiles) -> str:
    return VECTOR if tiles.up.rows == 1 else GROUPED


def kernel_with(tiles: Tiles, shape: Shape, tokens: int, profile: Profile, source: str = "") -> Kernel:
    return Kernel(
        "triton", form_of(tiles), tiles, source, "dynamic" * multiplies_in_fp8(shape, tokens, profile)
    )


def vector_steps(tiles: Tiles, shape: Shape) -> list[int]:
    """Of each GEMM's loop. The second's runs through all of a token's experts."""
    return [
        math.ceil(experts * math.ceil(gemm.depth / gemm.format.piece) * gemm.format.piece / tile.depth)
        for tile, gemm, experts in zip(tiles, (shape.up, shape.down), (1, shape.top_k), strict=True)
    ]


def most_splits(shape: Shape) -> int:
    """As many partial results as fit the scratch memory that vLLM's kernel would take."""
    return max(
        1,
        (max(shape.width, shape.hidden) + max(shape.up.outputs, shape.hidden) - shape.width) // shape.hidden,
    )


def is_decode(tokens: int) -> bool:
    return tokens <= DECODE_TOKENS


def multiplies_in_fp8(shape: Shape, tokens: int, profile: Profile) -> bool:
    """Whether the activations are quantised. Decode waits on memory, so it never does that."""
    return not is_decode(tokens) and shape.fp8_encoding == str(profile.fp8) and shape.dtype != "fp32"


def shared_bytes(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> int:
    """An upper bound, which `vllm-moe audit` holds to what the compiler really allocates."""
    if tile.rows == 1:
        return 4 * max(tile.columns, MATRIX_SIDE) * tile.warps * 4  # for the sum across its waves
    size = DTYPES[shape.dtype].itemsize
    if multiplies_in_fp8(shape, tokens, profile):
        size = 1
    columns = max(tile.columns, MATRIX_SIDE)
    operands = (tile.rows + columns) * tile.depth * max(size, gemm.format.value_bytes)
    # Cards that copy straight into shared memory hold every stage there; the others keep one in registers.
    direct = profile.family not in ("cdna", "rdna") or profile.arch == "gfx950"
    buffers = tile.stages if direct else max(1, tile.stages - 1)
    converted = 0 if gemm.format.plain_name == shape.dtype or size == 1 else columns * tile.depth * size
    return int(1.125 * (operands * buffers + converted))


def why_unsound(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> str | None:
    check = _why_no_vector if form_of(tiles) == VECTOR else _why_no_matrix
    for name, tile, gemm in (("up", tiles.up, shape.up), ("down", tiles.down, shape.down)):
        powers = *tile[:4], tile.splits
        if any(type(size) is not int or size < 1 for size in tile) or any(n & (n - 1) for n in powers):
            return f"{name} tile {list(tile)} has a size that is not a power of two"
        if tile.columns < 2 or (tile.warps * profile.wave > 1024 and not profile.interpreted):
            return f"{name} tile {list(tile)} is outside what the kernels can run"
        if why := check(tile, gemm, shape, tokens, profile):
            return f"{name} tile {list(tile)} {why}"
    if tiles.up.splits > 1 or tiles.down.splits > most_splits(shape):
        return f"only the down tile can be split, at most {most_splits(shape)} ways"
    group = tiles.up.columns // (2 if shape.gated else 1)
    if multiplies_in_fp8(shape, tokens, profile) and tiles.down.depth > group:
        return f"down tile depth {tiles.down.depth} spans more than the {group} values that share a scale"
    return None


def _why_no_vector(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> str | None:
    lanes, across = tile.warps * profile.wave, tile.depth // gemm.format.piece
    if tokens > VECTOR_TOKENS or (tile.rows, tile.stages, tile.splits) != (1, 1, 1):
        return f"is no vector tile for {tokens} tokens"
    if not (1 <= across <= lanes <= tile.columns * across <= 16 * lanes):
        return f"does not give each of {lanes} lanes one piece of 1 to 16 rows"
    return None


def _why_no_matrix(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> str | None:
    if tile.rows < MATRIX_SIDE or tile.depth < max(32, gemm.format.piece):
        return "is outside what the kernels can run"
    if (gemm.format.is_packed or tile.splits > 1) and gemm.depth % (tile.depth * tile.splits):
        return f"does not divide a depth of {gemm.depth}, as {gemm.format.name} or a split needs"
    if 0 < gemm.format.scale_block < tile.depth:
        return f"spans more than one scale block of {gemm.format.scale_block}"
    needed = shared_bytes(tile, gemm, shape, tokens, profile)
    return (
        f"may need {needed} of {profile.shared_bytes} shared bytes" if needed > profile.shared_bytes else None
    )
