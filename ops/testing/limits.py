"""The limits that `audit` holds a kernel's statistics to. docs/commands.md lists them."""

from ..backends.base import Tile
from ..backends.triton.cards import Profile
from ..backends.triton.tiles import is_decode, multiplies_in_fp8, shared_bytes
from ..formats import Format, format_named
from ..spec import Gemm, Shape
from .assembly import Statistics

# Half of what vLLM's decode kernel reaches at best, in bf16 or FP8.
LEAST_OCCUPANCY = {"gfx90a": 3, "gfx942": 3, "gfx950": 4, "gfx1100": 5, "gfx1151": 5, "gfx1201": 6}
MOST_READS = {"even": 1.15, "skewed": 1.5}
# The issue share of widening and scaling each value by itself, where that is over 2. The limit is half of it.
COSTLY = {
    "Q5_0": {"gfx90a": 2.14, "gfx942": 2.07, "gfx950": 3.46},
    "Q2_K": {"gfx90a": 2.98, "gfx942": 2.87, "gfx950": 5.33},
    "Q3_K": {"gfx90a": 6.0, "gfx942": 3.85, "gfx950": 6.75, "gfx1100": 2.59, "gfx1201": 2.31},
    "Q5_K": {"gfx90a": 2.75, "gfx942": 2.68, "gfx950": 3.94},
    "Q6_K": {"gfx90a": 3.38, "gfx942": 3.44, "gfx950": 3.7},
    "IQ4_NL": {"gfx90a": 3.41, "gfx942": 3.31, "gfx950": 5.47},
    "IQ4_XS": {"gfx90a": 3.81, "gfx942": 3.69, "gfx950": 5.76, "gfx1100": 2.17},
    "Q4_0": {"gfx950": 3.05},
    "Q4_1": {"gfx950": 2.27},
    "Q5_1": {"gfx950": 2.32},
    "Q8_0": {"gfx950": 2.67},
    "Q4_K": {"gfx950": 3.12},
}


def issue_share_limit(format: Format, profile: Profile) -> float:
    if format.codebook:
        # Under 4 bits no loop keeps up with an Instinct card, so hold the cost of a value, beside Q4_K's.
        q4_k = format_named("Q4_K")
        return round(1.5 * issue_share_limit(q4_k, profile) * q4_k.value_bytes / format.value_bytes, 2)
    if format.bits == 4:
        return 0.5 if profile.family == "rdna" else 1.3 if profile.arch == "gfx950" else 1.0
    if (format.is_fp8 or format.name in ("Q4_K", "Q8_0")) and profile.arch != "gfx950":
        return 0.6 if profile.family == "rdna" else 1.0
    return COSTLY.get(format.name, {}).get(profile.arch, 2.0) / 2


def resource_breaches(found: Statistics, profile: Profile) -> list[str]:
    breaches = []
    if found.shared_bytes > profile.shared_bytes:
        breaches.append(f"{found.shared_bytes} bytes of shared memory, of {profile.shared_bytes}")
    if found.spills:
        breaches.append(f"{found.spills} spilled registers")
    return breaches


def gemm_breaches(
    found: Statistics, tile: Tile, gemm: Gemm, shape: Shape, tokens: int, profile: Profile
) -> list[str]:
    breaches = resource_breaches(found, profile)
    bound = shared_bytes(tile, gemm, shape, tokens, profile)
    if found.shared_bytes > bound:
        breaches.append(f"{found.shared_bytes} bytes of shared memory, where the planner allows for {bound}")
    if is_decode(tokens):
        for routing, ratio in zip(MOST_READS, (found.read_ratio_even, found.read_ratio_skewed), strict=True):
            if ratio and ratio > MOST_READS[routing]:
                breaches.append(
                    f"reads weights {ratio} times under {routing} routing, of {MOST_READS[routing]}"
                )
    if not profile.is_amd:
        return breaches

    # RDNA has no fp32 matrix instruction, and the vector form needs none.
    if tile.rows > 1 and not found.matrix_instruction and (shape.dtype != "fp32" or profile.family == "cdna"):
        breaches.append("no matrix instruction")
    in_fp8 = any(mark in found.matrix_instruction for mark in ("fp8", "f8f6f4"))
    if multiplies_in_fp8(shape, tokens, profile) and not in_fp8:
        breaches.append(f"{found.matrix_instruction} in place of an FP8 matrix instruction")
    # A load is no wider than the alignment of the format's blocks or rows.
    unit = gemm.format.block_bytes or int(gemm.depth * gemm.format.value_bytes)
    widest = min(128, 8 * (unit & -unit))
    if (found.weight_load_bits or 0) < widest:
        breaches.append(f"{found.weight_load_bits}-bit weight loads, where {widest} are possible")
    if found.fences:
        breaches.append(f"{found.fences} device-wide fences")
    if tokens == 1 and (found.issue_share or 0) > (limit := issue_share_limit(gemm.format, profile)):
        breaches.append(f"an issue share of {found.issue_share}, of {limit}")
    if is_decode(tokens) and (found.occupancy or 0) < (least := LEAST_OCCUPANCY.get(profile.arch, 2)):
        breaches.append(f"an occupancy of {found.occupancy}, where {least} is the least")
    return breaches
