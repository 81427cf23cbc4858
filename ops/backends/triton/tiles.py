"""A layer's pairs of tiles: those that the forms offer, and whether a pair may be launched."""

import functools

from ...block import BlockShape
from ...spec import Shape
from ..base import DECODE_TOKENS, Tile, Tiles
from .cards import Profile
from .forms import FORMS
from .problem import Problem, can_multiply_in_fp8, problems

LEADING_TILES = 3  # that the default form may offer; every other form offers one


def default_tiles(shape: Shape, tokens: int, profile: Profile) -> Tiles:
    """Return the tiles that serve when nothing has been tuned or raced."""
    return offered_tiles(shape, tokens, profile)[0]


def offered_tiles(shape: Shape, tokens: int, profile: Profile) -> list[Tiles]:
    """List the tiles that are worth racing, with the default first.

    The default rounds activations to FP8 only at prefill, since decode waits on memory.
    """
    return list(_offered(shape, tokens, profile, tuple(FORMS)))


@functools.lru_cache(maxsize=4096)
def _offered(shape: Shape, tokens: int, profile: Profile, forms: tuple[str, ...]) -> list[Tiles]:
    """Work out `offered_tiles`. `forms` only keys the cache, so that a newly imported form is seen."""
    in_fp8 = can_multiply_in_fp8(shape, profile)
    is_decode = tokens <= DECODE_TOKENS
    offered = _pairs(shape, tokens, profile, fp8_activations=in_fp8 and not is_decode)
    if profile.interpreted:  # nothing is timed there
        return offered[:1]
    if in_fp8 and is_decode and FORMS[offered[0].up.form].uses_matrix_instructions:
        offered += _pairs(shape, tokens, profile, fp8_activations=True)[:1]
    return list(dict.fromkeys(offered))


def _pairs(shape: Shape, tokens: int, profile: Profile, fp8_activations: bool) -> list[Tiles]:
    """Pair each form's tiles for the first GEMM with its tiles for the second, best form first."""
    up, down = problems(shape, tokens, profile, fp8_activations)
    pairs: list[Tiles] = []
    for form in sorted(FORMS.values(), key=lambda form: form.rank(up)):
        ups = form.tiles(up)
        downs = form.tiles(down)
        allowed = 1 if pairs else LEADING_TILES
        available = max(len(ups), len(downs))
        for index in range(min(allowed, available)):
            # A form with fewer tiles for one GEMM, or none, borrows the default's.
            first = ups[index] if index < len(ups) else pairs[0].up
            second = downs[index] if index < len(downs) else pairs[0].down
            pairs.append(Tiles(first, second, fp8_activations))
    return pairs


def fitted_tiles(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> Tiles:
    """Return the nearest tiles that this layer and this card allow."""
    in_fp8 = tiles.fp8_activations and can_multiply_in_fp8(shape, profile)
    up_problem, down_problem = problems(shape, tokens, profile, in_fp8)
    up = FORMS[tiles.up.form].fitted(tiles.up, up_problem)
    down = FORMS[tiles.down.form].fitted(tiles.down, down_problem)
    return Tiles(up, down, in_fp8)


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
    """Tell whether the whole block can run in these tiles' launches.

    It never does past decode, where a launch costs little.
    """
    if tokens > DECODE_TOKENS or tiles.fp8_activations:
        return False
    return block.shared is None or shared_tiles(tiles, shape, block.shared.shape, profile) is not None


def why_unsound(tiles: Tiles, shape: Shape, tokens: int, profile: Profile) -> str | None:
    """Say why these tiles may not be launched for this layer, or return None if they may."""
    if tiles.fp8_activations and not can_multiply_in_fp8(shape, profile):
        return f"{profile.name} cannot multiply {shape.formats} weights by FP8 activations"
    both = problems(shape, tokens, profile, tiles.fp8_activations)
    for tile, problem in zip((tiles.up, tiles.down), both, strict=True):
        why = _why_no_form_runs(tile, problem) or FORMS[tile.form].why_unsound(tile, problem)
        if why:
            return f"{problem.name} tile {tile} {why}"
    return None


def _why_no_form_runs(tile: Tile, problem: Problem) -> str | None:
    """Check the limits that hold for every form."""
    profile = problem.profile
    if tile.form not in FORMS:
        return f"names the form {tile.form!r}, which is not one of {', '.join(FORMS)}"
    sizes = tile.BLOCK_M, tile.BLOCK_N, tile.BLOCK_K, tile.num_warps, tile.split_k
    if not all(_is_power_of_two(size) for size in sizes):
        return "has a size that is not a power of two"
    too_many_lanes = tile.num_warps * profile.wave > 1024 and not profile.interpreted
    if tile.BLOCK_N < 2 or tile.num_stages < 1 or too_many_lanes:
        return "is outside what the kernels can run"
    if not _takes_options(tile, profile):
        return f"has a compiler option that {profile.name} does not take"
    return None


def _is_power_of_two(size: int) -> bool:
    return size >= 1 and (size & (size - 1)) == 0


def _takes_options(tile: Tile, profile: Profile) -> bool:
    """Tell whether the card's compiler takes the tile's AMD options. Any card takes their defaults."""
    if tile.pingpong and profile.arch != "gfx942":
        return False
    kpacks = (1, 2) if profile.takes_kpack else (1,)
    waves = range(9) if profile.is_amd else range(1)
    sides = (0, 16, 32) if profile.family == "cdna" and tile.BLOCK_M >= 32 else (16,)
    return tile.kpack in kpacks and tile.waves_per_eu in waves and tile.matrix_instr_nonkdim in sides
