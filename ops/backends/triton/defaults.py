"""Default tiles: a pure function of the shape, the token count and the device's profile."""

import math

from ...spec import Gemm, Shape
from ..base import Tile, Tiles
from .cards import Profile
from .tiles import MATRIX_SIDE, is_decode, multiplies_in_fp8, shared_bytes


def default_tiles(shape: Shape, tokens: int, profile: Profile) -> Tiles:
    choose = (
        _interpreter_tile if profile.interpreted else _decode_tile if is_decode(tokens) else _prefill_tile
    )
    up, down = (
        _fit(choose(gemm, shape, tokens, profile), gemm, shape, tokens, profile)
        for gemm in (shape.up, shape.down)
    )
    if multiplies_in_fp8(shape, tokens, profile):
        # The first GEMM scales each of its tiles, and one step of the second takes one scale.
        down = down._replace(depth=min(down.depth, up.columns // (2 if shape.gated else 1)))
    return Tiles(
        *(_with_wide_loads(*each, shape, tokens, profile) for each in ((up, shape.up), (down, shape.down)))
    )


def _power_of_two(value: float, least: int, most: int) -> int:
    return min(most, max(least, 1 << (math.ceil(value) - 1).bit_length()))


def _interpreter_tile(gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """The interpreter pays for each program and each step, so take the largest tensors it allows."""
    rows = _power_of_two(min(tokens, 3 * shape.slots_per_expert(tokens)), MATRIX_SIDE, 512)
    return Tile(rows, _power_of_two(gemm.outputs, MATRIX_SIDE, 1024), 1024, 4, 1)


def _decode_tile(gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """Decode waits on memory: spread the weight rows over the card, then read them in long runs."""
    # Room for three times an even share, so that a popular expert is still read once.
    rows = _power_of_two(min(tokens, 3 * shape.slots_per_expert(tokens)), MATRIX_SIDE, 64)
    # A ggml block is read best in one step. Without a matrix instruction, a wide tile spills.
    columns = 32 if gemm.format.is_packed or (shape.dtype == "fp32" and profile.family != "cdna") else 64
    while columns > 2:
        # Two programs to a unit hide latency, but not at the price of a half-empty matrix instruction.
        wanted = profile.compute_units * (2 if columns > MATRIX_SIDE else 1)
        if math.floor(shape.experts_hit(tokens)) * math.ceil(gemm.outputs / columns) >= wanted:
            break
        columns //= 2
    side = max(columns, MATRIX_SIDE)
    warps = 2 if profile.wave == 64 and rows * side <= 512 and not gemm.format.is_packed else 4
    values = 8192 if profile.family in ("cdna", "nvidia") else 4096
    if shape.dtype == "fp32":
        values //= 2
    depth = values // max(side, rows)
    if profile.family != "cdna":
        # Matrix operands fill these smaller register files.
        depth = min(
            depth, 256 if profile.family == "nvidia" else 128 if gemm.format.name == shape.dtype else 64
        )
    return Tile(rows, columns, depth, warps, _stages(gemm, profile))


def _prefill_tile(gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """Prefill waits on arithmetic once experts have many rows: grow the tile until registers run out."""
    fp8 = multiplies_in_fp8(shape, tokens, profile)
    roomy = (profile.family == "cdna" or profile.arch == "sm_90") and shape.dtype != "fp32"
    most_rows = (
        128 if roomy or (profile.family == "rdna" and gemm.format.name == shape.dtype != "fp32") else 64
    )
    rows = _power_of_two(1.25 * shape.slots_per_expert(tokens), MATRIX_SIDE, most_rows)
    columns = 128 if roomy or fp8 or rows > 32 else 64
    if shape.dtype == "fp32" and profile.family != "cdna":
        columns = 64
    if fp8 and profile.arch == "gfx950" and gemm.format.scale_block in (0, 128):
        columns = 256  # 128 outputs under one scale let the second GEMM use the 128-deep instruction
    programs = (
        shape.experts * math.ceil(shape.slots_per_expert(tokens) / rows) * math.ceil(gemm.outputs / 256)
    )
    if roomy and rows == 128 and gemm.format.name == shape.dtype and programs >= 2 * profile.compute_units:
        columns = 256
    depth = 128 if fp8 and roomy else 64 if roomy or fp8 or rows <= 32 else 32
    large = 128 * 128 if roomy else 64 * 64 if shape.dtype == "fp32" else 64 * 128
    warps = 8 if rows * columns >= large else 4
    return Tile(rows, columns, depth, warps, _stages(gemm, profile))


def _stages(gemm: Gemm, profile: Profile) -> int:
    return 4 if profile.arch == "sm_90" and not gemm.format.is_packed else 2


def _with_wide_loads(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """Give each lane 16 bytes of weights to load in one piece."""
    if gemm.format.is_packed or profile.interpreted:
        return tile
    pieces = int(max(tile.columns, MATRIX_SIDE) * tile.depth * gemm.format.value_bytes) // 16
    tile = tile._replace(warps=max(1, min(tile.warps, pieces // profile.wave)))
    deep = multiplies_in_fp8(shape, tokens, profile) and tile.depth >= 128
    if profile.arch == "gfx950" and gemm.format.value_bytes == 1 and not deep:
        # Pipelined, it copies straight to shared memory, and 8-byte operands then move 4 bytes at a time.
        tile = tile._replace(stages=1)
    return tile


def _fit(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    depth = min(tile.depth, gemm.format.scale_block or tile.depth, _power_of_two(gemm.depth, 32, tile.depth))
    # ggml rows must end on a step. Others may be masked, but an even split is worth a shorter step.
    even = gemm.depth & -gemm.depth
    if gemm.format.is_packed or (even >= 64 and not profile.interpreted):
        depth = min(depth, even)
    tile = tile._replace(depth=depth)
    while shared_bytes(tile, gemm, shape, tokens, profile) > profile.shared_bytes:
        if tile.stages > 2:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.depth > 32:
            tile = tile._replace(depth=tile.depth // 2)
        else:
            tile = tile._replace(rows=max(MATRIX_SIDE, tile.rows // 2), columns=tile.columns // 2)
    return tile
