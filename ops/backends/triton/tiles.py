"""A layer's pairs of tiles: those that the forms offer, and whether a pair may be launched."""

import functools

from ...block import BlockShape
from ...spec import Shape
from ..base import DECODE_TOKENS, Tile, Tiles
from .cards import Profile
from .forms import FORMS
from .problem import Problem, can_multiply_in_fp8, problems

LEADING_TILES = 3


def default_tiles(shape: Shape, tokens: int, profile: Profile) -> Tiles:
    return offered_tiles(shape, tokens, profile)[0]


def offered_tiles(shape: Shape, tokens: int, profile: Profile) -> list[Tiles]:
    """The default first. It quantises activations only at prefill, since decode waits on memory."""
    return list(_offered(shape, tokens, profile, tuple(FORMS)))


@functools.lru_cache(maxsize=4096)
def _offered(shape: Shape, tokens: int, profile: Profile, forms: tuple[str, ...]) -> list[Tiles]:
    in_fp8, decode = can_multiply_in_fp8(shape, profile), tokens <= DECODE_TOKENS
    offered = _pairs(shape, tokens, profile, in_fp8 and not decode)
    if profile.interpreted:  # nothing is timed there
        return offered[:1]
    if in_fp8 and decode and offered[0].up.BLOCK_M > 1:
        offered += _pairs(shape, tokens, profile, True)[:1]
    return list(dict.fromkeys(offered))


def _pairs(shape: Shape, tokens: int, profile: Profile, fp8_activations: bool) -> list[Tiles]:
    up, down = problems(shape, tokens, profile, fp8_activations)
    pairs: list[Tiles] = []
    for form in sorted(FORMS.values(), key=lambda form: form.rank(up)):
        ups, downs = form.tiles(up), form.tiles(down)
        for index in range(min(1 if pairs else LEADING_TILES, max(len(ups), len(downs)))):
            # A form with fewer tiles for one GEMM, or none, borrows the default's.
            first = ups[index] if index < len(ups) else pairs[0].up
            second = downs[index] if index < len(downs) else pairs[0].down
            pairs.append(Tiles(first, second, fp8_activations))
    return pairs


def fitted_tiles(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> Tiles:
    in_fp8 = tiles.fp8_activations and can_multiply_in_fp8(shape, profile)
    up, down = problems(shape, tokens, profile, in_fp8)
    return Tiles(
        FORMS[tiles.up.form].fitted(tiles.up, up), FORMS[tiles.down.form].fitted(tiles.down, down), in_fp8
    )


def shared_tiles(tiles: Tiles, routed: Shape, shared: Shape, profile: Profile) -> Tiles | None:
    """Return the tiles with which a shared expert can run inside these tiles' launches, if there are any."""
    routed_up, routed_down = problems(routed, 1, profile, fp8_activations=False)
    shared_up, shared_down = problems(shared, 1, profile, fp8_activations=False)
    up = FORMS[tiles.up.form].shared_tile(tiles.up, routed_up, shared_up)
    down = FORMS[tiles.down.form].shared_tile(tiles.down, routed_down, shared_down)
    if up is None or down is None or why_unsound(Tiles(up, down), shared, 1, profile):
        return None
    return Tiles(up, down)


def can_fuse(tiles: Tiles, shape: Shape, block: BlockShape, tokens: int, profile: Profile) -> bool:
    """Whether the whole block can run in these tiles' launches. Past decode, a launch costs little."""
    if tokens > DECODE_TOKENS or tiles.fp8_activations:
        return False
    return block.shared is None or shared_tiles(tiles, shape, block.shared.shape, profile) is not None


def why_unsound(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> str | None:
    if tiles.fp8_activations and not can_multiply_in_fp8(shape, profile):
        return f"{profile.name} cannot multiply {shape.formats} weights by FP8 activations"
    both = problems(shape, tokens, profile, tiles.fp8_activations)
    for tile, problem in zip((tiles.up, tiles.down), both, strict=True):
        if why := _why_no_form_runs(tile, problem) or FORMS[tile.form].why_unsound(tile, problem):
            return f"{problem.name} tile {tile} {why}"
    return None


def _why_no_form_runs(tile: Tile, problem: Problem) -> str | None:
    profile = problem.profile
    if tile.form not in FORMS:
        return f"names the form {tile.form!r}, which is not one of {', '.join(FORMS)}"
    sizes = tile.BLOCK_M, tile.BLOCK_N, tile.BLOCK_K, tile.num_warps, tile.split_k
    if any(size < 1 or size & (size - 1) for size in sizes):
        return "has a size that is not a power of two"
    too_many_lanes = tile.num_warps * profile.wave > 1024 and not profile.interpreted
    if tile.BLOCK_N < 2 or tile.num_stages < 1 or too_many_lanes:
        return "is outside what the kernels can run"
    kpacks, waves = (1, 2) if profile.takes_kpack else (1,), range(9 if profile.is_amd else 1)
    sides = (0, 16, 32) if profile.family == "cdna" and tile.BLOCK_M >= 32 else (16,)
    taken = tile.kpack in kpacks and tile.waves_per_eu in waves and tile.matrix_instr_nonkdim in sides
    if not taken or (tile.pingpong and profile.arch != "gfx942"):
        return f"has a compiler option that {profile.name} does not take"
    return None
