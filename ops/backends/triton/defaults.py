"""Default tiles: a pure function of the shape, the token count and the device's profile."""

import math

from ...spec import Gemm, Shape
from ..base import Tile, Tiles
from .cards import Profile
from .tiles import (
    MATRIX_SIDE,
    VECTOR_TOKENS,
    is_decode,
    most_splits,
    multiplies_in_fp8,
    shared_bytes,
    why_unsound,
)

# The vector form reads an expert once for each slot that names it. Skewed routes share more, so past
# two tokens it is only a candidate.
VECTOR_REREADS = 1.05


def default_tiles(shape: Shape, tokens: int, profile: Profile) -> Tiles:
    vector = tokens == 1 or (tokens == 2 and _rereads(shape, tokens) <= VECTOR_REREADS)
    return (vector_tiles if vector else grouped_tiles)(shape, tokens, profile)


def other_tiles(shape: Shape, tokens: int, profile: Profile) -> list[Tiles]:
    """What might beat the default on a real card: the other form, and narrower or wider tiles."""
    if profile.interpreted:
        return []
    default, grouped = default_tiles(shape, tokens, profile), grouped_tiles(shape, tokens, profile)
    others = [grouped]
    if tokens <= VECTOR_TOKENS and _rereads(shape, tokens) <= 1.5:
        others.append(vector_tiles(shape, tokens, profile))
    if multiplies_in_fp8(shape, tokens, profile) and shape.down.format.scale_block > default.down.depth:
        # A block of outputs under one scale lets the second GEMM rescale once a block.
        up = default.up._replace(rows=min(default.up.rows, 64), columns=2 * default.up.columns)
        others.append(Tiles(up, default.down._replace(depth=2 * default.down.depth)))
    elif is_decode(tokens):
        others.append(Tiles(*(tile._replace(columns=tile.columns // 2) for tile in default)))
    else:
        others.append(Tiles(*(tile._replace(rows=tile.rows // 2) for tile in default)))
    return [each for each in others if each != default and why_unsound(each, shape, tokens, profile) is None]


def _rereads(shape: Shape, tokens: int) -> float:
    chance = min(1.0, shape.top_k / shape.id_count)
    return tokens * chance / (1 - (1 - chance) ** tokens)


def vector_tiles(shape: Shape, tokens: int, profile: Profile) -> Tiles:
    up = _vector_tile(shape.up, 1, max(1, shape.top_k // shape.ranks), 2 if shape.gated else 1, profile)
    return Tiles(up, _vector_tile(shape.down, shape.top_k if shape.ranks == 1 else 1, 1, 1, profile))


def _vector_tile(gemm: Gemm, experts: int, slots: int, parts: int, profile: Profile) -> Tile:
    """A column tile has `slots` programs for a token, and each runs through `experts` experts."""
    piece = gemm.format.piece
    pieces = experts * math.ceil(gemm.depth / piece)
    if profile.interpreted:
        columns = _power_of_two(gemm.outputs, 32, 1024)
        across = _power_of_two(pieces, 1, (1 << 20) // (columns * piece))
        return Tile(1, columns, across * piece, columns * across // profile.wave, 1)
    # Four rows share the work of widening the activations. A cache line of AITER's holds eight rows.
    each, groups = 4, 2 * parts if gemm.format.shuffled else 1
    if profile.arch == "gfx950" and gemm.format.name in ("Q3_K", *("Q4_K", "Q5_K") * (experts == 1)):
        each = 2  # four rows' scales take a few registers too many for four waves
    if gemm.format.family == "ggml pair":
        each = 2  # each row is decoded in both types
    widths = [1 << n for n in range(9) if pieces >= 0.9 * math.ceil(pieces / (1 << n)) * (1 << n)]
    across = max(width for width in widths if width <= profile.wave)
    for wider in widths[widths.index(across) + 1 :]:
        # Split the depth between waves, while there are too few to hide the memory's latency.
        if (
            slots * gemm.outputs / each * across / profile.wave < 8 * profile.compute_units
            and wider * groups <= 256
        ):
            across = wider
    groups = max(groups, profile.wave // across)
    return Tile(1, each * groups, across * piece, groups * across // profile.wave, 1)


def grouped_tiles(shape: Shape, tokens: int, profile: Profile) -> Tiles:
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
    if is_decode(tokens) and not profile.interpreted:
        up, down = (
            _spread(up, shape.up, 1, shape, tokens, profile),
            _spread(down, shape.down, most_splits(shape), shape, tokens, profile),
        )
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
    """Decode waits on memory: read long runs, with few enough registers that other waves hide the wait."""
    # Room for three times an even share, so that a popular expert is still read once.
    rows = _power_of_two(min(tokens, 3 * shape.slots_per_expert(tokens)), MATRIX_SIDE, 64)
    # Without a matrix instruction, a wide tile spills.
    columns = 32 if shape.dtype == "fp32" and profile.family != "cdna" else 64
    # Matrix operands fill the smaller register files.
    depth = 128 if profile.family in ("cdna", "nvidia") or gemm.format.is_dense else 64
    if shape.dtype == "fp32" or (rows > MATRIX_SIDE and not gemm.format.is_packed):
        depth = max(32, depth // 2)
    return Tile(rows, columns, depth, 4, _stages(gemm, profile))


def _spread(tile: Tile, gemm: Gemm, most: int, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """Until each compute unit has two programs, split the depth, then narrow the tile."""
    hit = math.floor(shape.experts_hit(tokens))
    while hit * math.ceil(gemm.outputs / tile.columns) * tile.splits < 2 * profile.compute_units:
        if 2 * tile.splits <= most and gemm.depth % (2 * tile.splits * tile.depth) == 0:
            tile = tile._replace(splits=2 * tile.splits)
        elif tile.columns > MATRIX_SIDE:
            tile = tile._replace(columns=tile.columns // 2, warps=max(1, tile.warps // 2))
        else:
            break
    return tile


def _prefill_tile(gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """Prefill waits on arithmetic once experts have many rows: grow the tile until registers run out."""
    fp8 = multiplies_in_fp8(shape, tokens, profile)
    roomy = (profile.family == "cdna" or profile.arch == "sm_90") and shape.dtype != "fp32"
    most_rows = (
        128 if roomy or (profile.family == "rdna" and gemm.format.plain_name == shape.dtype != "fp32") else 64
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
    if (
        roomy
        and rows == 128
        and gemm.format.plain_name == shape.dtype
        and programs >= 2 * profile.compute_units
    ):
        columns = 256
    depth = 128 if fp8 and roomy else 64 if roomy or fp8 or rows <= 32 or gemm.format.is_packed else 32
    large = 128 * 128 if roomy else 64 * 64 if shape.dtype == "fp32" else 64 * 128
    warps = 8 if rows * columns >= large else 4
    return Tile(rows, columns, depth, warps, _stages(gemm, profile))


def _stages(gemm: Gemm, profile: Profile) -> int:
    return 4 if profile.arch == "sm_90" and not gemm.format.is_packed else 2


def _with_wide_loads(tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile) -> Tile:
    """Give each lane a whole piece of weights to load."""
    if profile.interpreted:
        return tile
    pieces = max(tile.columns, MATRIX_SIDE) * tile.depth // gemm.format.piece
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
