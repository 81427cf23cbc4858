"""Triton's interpreter pays for each program and each step, so it takes the largest tensors allowed."""

from ...base import Tile
from ..problem import MATRIX_SIDE, Problem, power_of_two


def tiles(problem: Problem) -> list[Tile]:
    tokens = problem.tokens
    rows = power_of_two(min(tokens, 3 * problem.shape.slots_per_expert(tokens)), MATRIX_SIDE, 512)
    columns = power_of_two(problem.gemm.outputs, MATRIX_SIDE, 1024)
    return [Tile("grouped", rows, columns, BLOCK_K=1024, num_warps=4, num_stages=1)]
