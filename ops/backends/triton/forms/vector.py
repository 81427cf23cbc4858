"""While tokens rarely share an expert: no matrix instruction, no schedule, and no launch for the sum."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from ....spec import Shape
from ...base import Tile
from ..problem import MATRIX_SIDE, Problem, power_of_two
from .base import Form

if TYPE_CHECKING:
    from ..kernels.operands import Rows
    from ..launch import Call, Launch

MOST_TOKENS = 8  # beyond this, some expert is shared in any model
# It reads an expert once for each slot that names it, and skewed routes share more than these even ones.
DEFAULT_REREADS, CANDIDATE_REREADS = 1.05, 1.5


def _rereads(shape: Shape, tokens: int) -> float:
    chance = min(1.0, shape.top_k / shape.id_count)
    return tokens * chance / (1 - (1 - chance) ** tokens)


class Vector(Form):
    name = "vector"

    def rank(self, problem: Problem) -> int:
        shares_little = _rereads(problem.shape, problem.tokens) <= DEFAULT_REREADS
        return 0 if problem.tokens <= 2 and shares_little else 2

    def tiles(self, problem: Problem) -> list[Tile]:
        shares_much = _rereads(problem.shape, problem.tokens) > CANDIDATE_REREADS
        if problem.tokens > MOST_TOKENS or shares_much or problem.fp8_activations:
            return []
        tile = self._tile(problem)
        narrower = replace(tile, BLOCK_N=max(2, tile.BLOCK_N // 2))
        others = replace(tile, non_temporal=not tile.non_temporal), narrower
        return [tile, *(each for each in others if self.why_unsound(each, problem) is None)]

    def _tile(self, problem: Problem) -> Tile:
        shape, gemm, profile = problem.shape, problem.gemm, problem.profile
        # A column tile has `slots` programs for a token, and each runs through `experts` experts.
        slots = max(1, shape.top_k // shape.ranks) if problem.first else 1
        experts = shape.top_k if not problem.first and shape.ranks == 1 else 1
        piece = gemm.format.piece
        pieces = experts * math.ceil(gemm.depth / piece)
        if profile.interpreted:
            columns = power_of_two(gemm.outputs, 32, 1024)
            across = power_of_two(pieces, 1, (1 << 20) // (columns * piece))
            return Tile(self.name, 1, columns, across * piece, columns * across // profile.wave, 1)
        # Four rows share the work of widening the activations. A cache line of AITER's holds eight rows.
        each, groups = 2 if gemm.format.slow else 4, 2 * problem.parts if gemm.format.shuffled else 1
        widths = [1 << n for n in range(9) if pieces >= 0.9 * math.ceil(pieces / (1 << n)) * (1 << n)]
        across = max(width for width in widths if width <= profile.wave)
        for wider in widths[widths.index(across) + 1 :]:
            # Split the depth between waves, while there are too few to hide the memory's latency.
            waves = slots * gemm.outputs / each * across / profile.wave
            if waves < 8 * profile.compute_units and wider * groups <= 256:
                across = wider
        groups = max(groups, profile.wave // across)
        warps = groups * across // profile.wave
        return Tile(self.name, 1, each * groups, across * piece, warps, 1, non_temporal=profile.is_amd)

    def why_unsound(self, tile: Tile, problem: Problem) -> str | None:
        lanes, across = tile.num_warps * problem.profile.wave, tile.BLOCK_K // problem.gemm.format.piece
        plain = (tile.BLOCK_M, tile.num_stages, tile.split_k, tile.kpack) == (1, 1, 1, 1)
        if problem.tokens > MOST_TOKENS or problem.fp8_activations or not plain:
            return f"is no vector tile for {problem.tokens} tokens"
        if not (1 <= across <= lanes <= tile.BLOCK_N * across <= 16 * lanes):
            return f"does not give each of {lanes} lanes one piece of 1 to 16 rows"
        return None

    def shared_bytes(self, tile: Tile, problem: Problem) -> int:
        return 4 * max(tile.BLOCK_N, MATRIX_SIDE) * tile.num_warps * 4  # for the sum across its waves

    def depth_and_steps(self, tile: Tile, problem: Problem) -> tuple[int, int]:
        """The second GEMM's loop runs through all of a token's experts."""
        gemm, experts = problem.gemm, 1 if problem.first else problem.shape.top_k
        padded = math.ceil(gemm.depth / gemm.format.piece) * gemm.format.piece
        return experts * gemm.depth, math.ceil(experts * padded / tile.BLOCK_K)

    def launches(self, call: "Call", source: "Rows", target: "Rows") -> Iterator["Launch"]:
        from ..kernels.vector import vector_down, vector_up

        gemm = call.gemm
        kernel, rows = (vector_up, call.slot_count) if gemm.problem.first else (vector_down, call.tokens)
        yield call.launch(kernel, (gemm.column_tiles, rows), source, target, steps=gemm.steps)
