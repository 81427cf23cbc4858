"""Slots are scheduled by expert once, multiplied in matrix tiles, and summed in a launch of their own."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from ....checks import DTYPES
from ....spec import Shape
from ...base import Tile
from ..defaults import starting_tiles
from ..problem import MATRIX_SIDE, Problem, power_of_two
from .base import Form

if TYPE_CHECKING:
    from ..kernels.operands import Rows
    from ..launch import Call, Kernel, Launch

LEAST_DEPTH = 32  # of a step, or of a wave's part of one
GROUP_M = 4  # row tiles that take each weight tile in turn, while it is still in cache


class _Compiled(Protocol):
    """This is the part of the audit's statistics that this form judges."""

    matrix_instruction: str


def most_splits(shape: Shape) -> int:
    """Return how many ways the second GEMM's depth may be split.

    Each part leaves a partial result, and they may take no more scratch memory than vLLM's kernel would.
    """
    vllm_scratch = max(shape.width, shape.hidden) + max(shape.up.outputs, shape.hidden)
    return max(1, (vllm_scratch - shape.width) // shape.hidden)


class Grouped(Form):
    """This form multiplies several slots of one expert at a time, by matrix instructions."""

    name = "grouped"
    scheduled = True
    uses_matrix_instructions = True

    def rank(self, problem: Problem) -> int:
        return 1

    def tiles(self, problem: Problem) -> list[Tile]:
        """Take the starting tiles of the card's family, and adapt them to the layer."""
        first, *others = starting_tiles(problem)
        if problem.gemm.format.is_fp8 and problem.profile.is_amd and not problem.profile.fp8:
            # Only with no pipeline does the FP8 loader widen a whole word at a time.
            first = replace(first, num_stages=1)
        tiles = [self.fitted(tile, problem) for tile in (first, *others)]
        if problem.profile.interpreted:
            return tiles
        if problem.gemm.format.slow:
            tiles = [self.fitted(_shrunk(tile), problem) for tile in tiles]
        if problem.is_decode:
            tiles = [_spread_over_card(tile, problem) for tile in tiles]
        return [_with_wide_loads(tile, problem) for tile in tiles]

    def fitted(self, tile: Tile, problem: Problem) -> Tile:
        """Fit a tile to the layer's depth, and to the card's compiler options and shared memory."""
        profile = problem.profile
        tile = replace(
            tile,
            BLOCK_K=_fitted_depth(tile, problem),
            kpack=tile.kpack if profile.takes_kpack else 1,
            pingpong=tile.pingpong and profile.arch == "gfx942",
            waves_per_eu=tile.waves_per_eu if profile.is_amd else 0,
        )
        while self.shared_bytes(tile, problem) > profile.shared_bytes:
            tile = _with_less_shared_memory(tile)
        if profile.family != "cdna" or tile.BLOCK_M < 32:
            tile = replace(tile, matrix_instr_nonkdim=MATRIX_SIDE)
        if _waves_share_depth(tile, problem):
            waves = min(tile.split_k, tile.BLOCK_K // LEAST_DEPTH)
            tile = replace(tile, split_k=waves, num_warps=waves)
        return tile

    def why_unsound(self, tile: Tile, problem: Problem) -> str | None:
        """Say why this tile may not be launched, or return None if it may."""
        gemm = problem.gemm
        least_depth = max(LEAST_DEPTH, gemm.format.piece)
        if tile.BLOCK_M < MATRIX_SIDE or least_depth > tile.BLOCK_K:
            return "is outside what the kernels can run"
        if 0 < gemm.format.scale_block < tile.BLOCK_K:
            return f"spans more than one scale block of {gemm.format.scale_block}"
        if _waves_share_depth(tile, problem):
            if tile.split_k != tile.num_warps or LEAST_DEPTH * tile.split_k > tile.BLOCK_K:
                return f"does not give each of its waves {LEAST_DEPTH} or more of a step"
        elif tile.split_k > 1:
            if tile.split_k > most_splits(problem.shape):
                return f"is split more than {most_splits(problem.shape)} ways"
            if gemm.depth % (tile.BLOCK_K * tile.split_k):
                return f"does not divide a depth of {gemm.depth}, as a split needs"
        needed = self.shared_bytes(tile, problem)
        if needed > problem.profile.shared_bytes:
            return f"may need {needed} of {problem.profile.shared_bytes} shared bytes"
        return None

    def shared_tile(self, tile: Tile, routed: Problem, shared: Problem) -> Tile | None:
        """Derive the shared expert's tile from the routed one, if a launch can hold both."""
        # A step reads no more bytes than the routed experts' does, so it needs about as many registers.
        growth = power_of_two(shared.gemm.format.value_bytes / routed.gemm.format.value_bytes, 1, 8)
        depth = max(LEAST_DEPTH, tile.BLOCK_K // growth)
        # Every row tile reads the one expert, so it should stay in cache.
        own = self.fitted(replace(tile, BLOCK_K=depth, split_k=1, non_temporal=False), shared)
        return own if own.num_stages == tile.num_stages else None

    def shared_bytes(self, tile: Tile, problem: Problem) -> int:
        """Return an upper bound of the shared memory that the compiler will allocate for this tile."""
        format = problem.gemm.format
        operand_bytes = problem.operand_bytes
        columns = max(tile.BLOCK_N, MATRIX_SIDE)
        buffers = tile.num_stages if problem.profile.direct_to_shared else max(1, tile.num_stages - 1)
        staged = (tile.BLOCK_M * operand_bytes + columns * format.value_bytes) * tile.BLOCK_K * buffers
        # Weights that are not stored as operands pass through shared memory again once they are converted.
        as_stored = format.plain_name == problem.shape.dtype or problem.fp8_activations
        converted = 0 if as_stored else columns * tile.BLOCK_K * operand_bytes
        in_loop = int(1.125 * (staged + converted))  # with an eighth for padding
        after_loop = min(tile.BLOCK_M * columns, 1 << 15)  # to rearrange the results
        return max(in_loop, after_loop)

    def row_bytes(self, tile: Tile, problem: Problem) -> int:
        if problem.first:
            return 0
        shape = problem.shape
        return shape.hidden * tile.split_k * DTYPES[shape.dtype].itemsize

    def depth_and_steps(self, tile: Tile, problem: Problem) -> tuple[int, int]:
        depth = problem.gemm.depth // (1 if problem.first else tile.split_k)
        return depth, math.ceil(depth / tile.BLOCK_K)

    def violations(self, statistics: _Compiled, problem: Problem) -> list[str]:
        """Require a matrix instruction in the machine code, and an FP8 one for FP8 activations."""
        instruction = statistics.matrix_instruction
        card_has_one = problem.shape.dtype != "fp32" or problem.profile.family == "cdna"
        if card_has_one and not instruction:
            return ["no matrix instruction"]
        is_fp8 = "fp8" in instruction or "f8f6f4" in instruction
        if problem.fp8_activations and not is_fp8:
            return [f"{instruction} in place of an FP8 matrix instruction"]
        return []

    def launches(self, call: "Call", source: "Rows", target: "Rows") -> Iterator["Launch"]:
        """Yield the GEMM's launch, and after the second GEMM, the sum over each token's slots."""
        from ..kernels.grouped import grouped_down, grouped_up
        from ..rows import plain_rows, sum_launch

        profile = call.gemm.problem.profile
        if call.gemm.problem.first:
            yield _gemm_launch(grouped_up, call, source, target, splits=1)
            return

        def scratch(rows: int) -> "Rows":
            return plain_rows(target.data.new_empty((rows, target.COLUMNS.value)))

        splits = call.gemm.tile.split_k
        partial = scratch(call.slot_count * splits)
        shared_result = None
        if call.shared is not None:
            shared_rows = scratch(call.tokens)
            shared_result = shared_rows.data
            call = call._replace(shared=call.shared._replace(target=shared_rows))
        yield _gemm_launch(grouped_down, call, source, partial, splits)
        yield sum_launch(partial, shared_result, target, call.slots, splits, profile.interpreted)


def _gemm_launch(kernel: "Kernel", call: "Call", source: "Rows", target: "Rows", splits: int) -> "Launch":
    """Launch a program for every tile that the schedule could list, in whole rounds of chiplets."""
    chiplets = call.gemm.problem.profile.chiplets
    tile_counts = [(len(call.row_tiles) - 1) * call.gemm.column_tiles * splits]
    if call.shared is not None:
        shared = call.shared.gemm
        tile_counts.append(math.ceil(call.tokens / shared.tile.BLOCK_M) * shared.column_tiles)
    programs = sum(math.ceil(count / chiplets) * chiplets for count in tile_counts)
    return call.launch(
        kernel,
        (programs,),
        source,
        target,
        order=call.order,
        row_tiles=call.row_tiles,
        **call.shared_arguments(),
        tokens=call.tokens,
        CHIPLETS=chiplets,
        GROUP_M=GROUP_M,
    )


def _fitted_depth(tile: Tile, problem: Problem) -> int:
    """Return a BLOCK_K, at most the tile's, that suits the row's length and its scale blocks."""
    row = problem.gemm.depth
    under_one_scale = min(row, problem.gemm.format.scale_block or row)
    depth = power_of_two(under_one_scale, LEAST_DEPTH, tile.BLOCK_K)
    if problem.profile.interpreted:
        return depth
    # A masked last step may not waste over an eighth of the row.
    while depth > 64 and -row % depth > row / 8:
        depth //= 2
    return depth


def _with_less_shared_memory(tile: Tile) -> Tile:
    """Give up a pipeline stage, or else half of the depth, or else half of each side."""
    if tile.num_stages > 2:
        return replace(tile, num_stages=tile.num_stages - 1)
    if tile.BLOCK_K > LEAST_DEPTH:
        return replace(tile, BLOCK_K=tile.BLOCK_K // 2)
    return replace(tile, BLOCK_M=max(MATRIX_SIDE, tile.BLOCK_M // 2), BLOCK_N=tile.BLOCK_N // 2)


def _shrunk(tile: Tile) -> Tile:
    """Shrink a tile for a format that is unpacked value by value, which would fill the registers."""
    rows = min(tile.BLOCK_M, 64)
    return replace(tile, BLOCK_M=rows, BLOCK_N=min(tile.BLOCK_N, 64), BLOCK_K=LEAST_DEPTH, num_stages=1)


def _spread_over_card(tile: Tile, problem: Problem) -> Tile:
    """Until each compute unit has two programs, split the second GEMM's depth, then narrow the tile."""
    gemm = problem.gemm
    experts = math.floor(problem.shape.experts_hit(problem.tokens))
    wanted_programs = 2 * problem.profile.compute_units
    allowed_splits = 1 if problem.first else most_splits(problem.shape)
    splits = 1
    while experts * math.ceil(gemm.outputs / tile.BLOCK_N) * splits < wanted_programs:
        if 2 * splits <= allowed_splits and gemm.depth % (2 * splits * tile.BLOCK_K) == 0:
            splits *= 2
            tile = replace(tile, split_k=splits)
        elif tile.BLOCK_N > MATRIX_SIDE:
            warps = tile.num_warps if _waves_share_depth(tile, problem) else max(1, tile.num_warps // 2)
            tile = replace(tile, BLOCK_N=tile.BLOCK_N // 2, num_warps=warps)
        else:
            break
    return tile


def _waves_share_depth(tile: Tile, problem: Problem) -> bool:
    return problem.first and tile.split_k > 1


def _with_wide_loads(tile: Tile, problem: Problem) -> Tile:
    """Use no more waves than leave each lane a whole piece of weights to load."""
    format = problem.gemm.format
    profile = problem.profile
    pieces = max(tile.BLOCK_N, MATRIX_SIDE) * tile.BLOCK_K // format.piece
    warps = max(1, min(tile.num_warps, pieces // profile.wave))
    tile = replace(tile, num_warps=warps)
    if _waves_share_depth(tile, problem):
        tile = replace(tile, split_k=warps)
    has_wide_operands = problem.fp8_activations and tile.BLOCK_K >= 128
    if profile.is_amd and profile.direct_to_shared and format.value_bytes == 1 and not has_wide_operands:
        # A pipeline would copy straight to shared memory, and 8-byte operands then move 4 bytes at a time.
        tile = replace(tile, num_stages=1)
    return tile
