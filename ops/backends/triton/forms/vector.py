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

MOST_TOKENS = 32  # beyond this, experts are often shared in any model
# The form reads an expert once for each slot that names it. These are the most such reads of an expert, under
# even routing, at which it is the default, and at which it is raced. Skewed routes share more.
DEFAULT_REREADS = 1.05
CANDIDATE_REREADS = 1.6
MOST_LANES = 256
PACKED_ROWS = 8  # with fewer to a lane, packing the activations costs all that the dot instructions save


def _rereads(shape: Shape, tokens: int) -> float:
    chance = min(1.0, shape.top_k / shape.id_count)
    return tokens * chance / (1 - (1 - chance) ** tokens)


def _rows_for_a_lane(problem: Problem) -> int:
    """Return how many weight rows share a lane's work of preparing the activations."""
    format = problem.gemm.format
    if format.slow:
        return 2
    rows = problem.gemm.outputs * _busy_slots(problem)
    groups = _least_groups(problem)
    fills_the_card = rows // (PACKED_ROWS * groups) >= problem.profile.compute_units
    return PACKED_ROWS if _has_packed_dots(problem) and fills_the_card else 4


def _has_packed_dots(problem: Problem) -> bool:
    amd = problem.profile.is_amd or problem.profile.interpreted
    return amd and problem.gemm.format.pair_gap > 0 and problem.shape.dtype != "fp32"


def _busy_slots(problem: Problem) -> int:
    """Return how many programs work on each column tile of one token."""
    shape = problem.shape
    return max(1, shape.top_k // shape.ranks) if problem.first else 1


def _least_groups(problem: Problem) -> int:
    """Return how many groups of lanes it takes to use whole cache lines, where a line holds several rows."""
    format = problem.gemm.format
    if format.depth_major:
        return 8 * problem.parts  # with four rows each, a word from each row fills 128 bytes
    return 2 * problem.parts if format.shuffled else 1


class Vector(Form):
    """The form in which a program multiplies one token by a few weight rows, with vector instructions."""

    name = "vector"

    def rank(self, problem: Problem) -> int:
        shares_little = _rereads(problem.shape, problem.tokens) <= DEFAULT_REREADS
        return 0 if problem.tokens <= 2 and shares_little else 2

    def tiles(self, problem: Problem) -> list[Tile]:
        """Offer the default tile and two variants, while few tokens share an expert."""
        shares_much = _rereads(problem.shape, problem.tokens) > CANDIDATE_REREADS
        if problem.tokens > MOST_TOKENS or shares_much or problem.fp8_activations:
            return []
        tile = self._tile(problem)
        # The race also gets the other side of the choice between many programs and packed dots.
        could_pack = _has_packed_dots(problem) and not self.uses_packed_dots(tile, problem)
        resized = replace(tile, BLOCK_N=2 * tile.BLOCK_N if could_pack else max(2, tile.BLOCK_N // 2))
        others = resized, replace(tile, non_temporal=not tile.non_temporal)
        return [tile, *(each for each in others if self.why_unsound(each, problem) is None)]

    def _tile(self, problem: Problem) -> Tile:
        shape = problem.shape
        gemm = problem.gemm
        profile = problem.profile
        experts = shape.top_k if not problem.first and shape.ranks == 1 else 1  # that a program runs through
        piece = gemm.format.piece
        pieces = experts * math.ceil(gemm.depth / piece)
        if profile.interpreted:
            columns = power_of_two(gemm.outputs, 32, 1024)
            across = power_of_two(pieces, 1, (1 << 20) // (columns * piece))
            return Tile(self.name, 1, columns, across * piece, columns * across // profile.wave, 1)

        each = _rows_for_a_lane(problem)
        groups = _least_groups(problem)
        # How many lanes may share a row, with at most a tenth of them idle.
        widths = [1 << n for n in range(9) if pieces >= 0.9 * math.ceil(pieces / (1 << n)) * (1 << n)]
        widths = [width for width in widths if width * groups <= MOST_LANES]
        across = max(width for width in widths if width <= profile.wave)
        for wider in widths[widths.index(across) + 1 :]:
            # Split the depth between waves, while there are too few to hide the memory's latency.
            waves = _busy_slots(problem) * gemm.outputs / each * across / profile.wave
            if waves < 8 * profile.compute_units:
                across = wider
        groups = max(groups, profile.wave // across)
        warps = groups * across // profile.wave
        return Tile(self.name, 1, each * groups, across * piece, warps, 1, non_temporal=profile.is_amd)

    def uses_packed_dots(self, tile: Tile, problem: Problem) -> bool:
        across = tile.BLOCK_K // problem.gemm.format.piece
        rows = tile.BLOCK_N * across // (tile.num_warps * problem.profile.wave)
        return _has_packed_dots(problem) and (rows >= PACKED_ROWS or problem.profile.interpreted)

    def shared_tile(self, tile: Tile, routed: Problem, shared: Problem) -> Tile | None:
        """Keep the lanes and the rows, with pieces of its own size. All tokens read it, so it is cached."""
        across = tile.BLOCK_K // routed.gemm.format.piece
        return replace(tile, BLOCK_K=across * shared.gemm.format.piece, non_temporal=False)

    def why_unsound(self, tile: Tile, problem: Problem) -> str | None:
        """Say why the kernel cannot run this tile, if it cannot."""
        lanes = tile.num_warps * problem.profile.wave
        across = tile.BLOCK_K // problem.gemm.format.piece
        plain = (tile.BLOCK_M, tile.num_stages, tile.split_k, tile.kpack) == (1, 1, 1, 1)
        if problem.tokens > MOST_TOKENS or problem.fp8_activations or not plain:
            return f"is no vector tile for {problem.tokens} tokens"
        if not (1 <= across <= lanes <= tile.BLOCK_N * across <= 16 * lanes):
            return f"does not give each of {lanes} lanes one piece of 1 to 16 rows"
        return None

    def shared_bytes(self, tile: Tile, problem: Problem) -> int:
        return 4 * max(tile.BLOCK_N, MATRIX_SIDE) * tile.num_warps * 4  # for the sum across its waves

    def depth_and_steps(self, tile: Tile, problem: Problem) -> tuple[int, int]:
        """Return a program's depth and its steps.

        The second GEMM's loop runs through all of a token's experts.
        """
        gemm = problem.gemm
        experts = 1 if problem.first else problem.shape.top_k
        padded = math.ceil(gemm.depth / gemm.format.piece) * gemm.format.piece
        return experts * gemm.depth, math.ceil(experts * padded / tile.BLOCK_K)

    def launches(self, call: "Call", source: "Rows", target: "Rows") -> Iterator["Launch"]:
        """Yield the GEMM's one launch, which takes in the shared expert if there is one."""
        from ..kernels.vector import vector_down, vector_up

        gemm = call.gemm
        arguments = dict(call.shared_arguments(), steps=gemm.steps, shared_steps=0)
        turns = gemm.problem.shape.top_k
        if call.shared is not None:
            arguments["shared_steps"] = call.shared.gemm.steps
            turns += math.ceil(call.shared.gemm.column_tiles / gemm.column_tiles)
        if gemm.problem.first:
            yield call.launch(
                vector_up, (gemm.column_tiles, call.tokens * turns), source, target, **arguments
            )
        else:
            yield call.launch(vector_down, (gemm.column_tiles, call.tokens), source, target, **arguments)
