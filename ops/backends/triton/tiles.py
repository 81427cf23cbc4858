"""Whether a tile may be launched."""

from ...checks import DTYPES
from ...spec import Gemm, Shape
from ..base import DECODE_TOKENS, Tile, Tiles
from .cards import Profile

MATRIX_SIDE = 16


def is_decode(tokens: int) -> bool:
    return tokens <= DECODE_TOKENS


def multiplies_in_fp8(shape: Shape, tokens: int, profile: Profile) -> bool:
    """Whether the activations are quantised. Decode waits on memory, so it never does that."""
    return not is_decode(tokens) and shape.fp8_encoding == str(profile.fp8) and shape.dtype != "fp32"


def shared_bytes(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> int:
    """An upper bound, which `vllm-moe audit` holds to what the compiler really allocates."""
    size = DTYPES[shape.dtype].itemsize
    if multiplies_in_fp8(shape, tokens, profile):
        size = 1
    columns = max(tile.columns, MATRIX_SIDE)
    operands = (tile.rows + columns) * tile.depth * max(size, gemm.format.value_bytes)
    # Cards that copy straight into shared memory hold every stage there; the others keep one in registers.
    direct = profile.family not in ("cdna", "rdna") or profile.arch == "gfx950"
    buffers = tile.stages if direct else max(1, tile.stages - 1)
    converted = 0 if gemm.format.name == shape.dtype or size == 1 else columns * tile.depth * size
    return int(1.125 * (operands * buffers + converted))


def why_unsound(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> str | None:
    for name, tile, gemm in (("up", tiles.up, shape.up), ("down", tiles.down, shape.down)):
        powers = tile[:4]
        if any(type(size) is not int or size < 1 for size in tile) or any(n & (n - 1) for n in powers):
            return f"{name} tile {list(tile)} has a size that is not a power of two"
        if tile.rows < MATRIX_SIDE or tile.columns < 2 or tile.depth < 32 or tile.warps * profile.wave > 1024:
            return f"{name} tile {list(tile)} is outside what the kernels can run"
        if gemm.format.is_packed and gemm.depth % tile.depth:
            return f"{name} tile depth {tile.depth} does not divide {gemm.depth}, as {gemm.format.name} needs"
        if 0 < gemm.format.scale_block < tile.depth:
            return (
                f"{name} tile depth {tile.depth} spans more than one scale block of {gemm.format.scale_block}"
            )
        needed = shared_bytes(tile, gemm, shape, tokens, profile)
        if needed > profile.shared_bytes:
            return f"{name} tile {list(tile)} may need {needed} of {profile.shared_bytes} shared bytes"
    group = tiles.up.columns // (2 if shape.gated else 1)
    if multiplies_in_fp8(shape, tokens, profile) and tiles.down.depth > group:
        return f"down tile depth {tiles.down.depth} spans more than the {group} values that share a scale"
    return None
