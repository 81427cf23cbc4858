"""A whole form in one file: the first GEMM, by a program for each slot's outputs. Only for plain tables."""

import triton
import triton.language as tl

from vllm_moe_plugin.ops.backends.base import Tile
from vllm_moe_plugin.ops.backends.triton.forms import Form
from vllm_moe_plugin.ops.backends.triton.kernels.gemm import finish_first, store_rows, weight_rows
from vllm_moe_plugin.ops.backends.triton.kernels.operands import table_row
from vllm_moe_plugin.ops.formats.loads import stored_tile


class Toy(Form):
    name = "toy"

    def tiles(self, problem):
        tile = Tile("toy", 1, 16, 64, 1, 1)
        return [] if self.why_unsound(tile, problem) else [tile]

    def why_unsound(self, tile, problem):
        fits = problem.first and problem.gemm.format.is_dense and problem.tokens <= 4 and tile.BLOCK_M == 1
        return None if fits else "is only for the first GEMM of a few tokens"

    def violations(self, statistics, problem):
        return ["a toy"]

    def launches(self, call, source, target):
        yield call.launch(toy_up, (call.gemm.column_tiles, call.slot_count), source, target)


@triton.jit
def toy_up(stage, slots):
    slot = tl.program_id(1).to(tl.int64)
    expert = table_row(slots, slot // slots.TOP_K, slot % slots.TOP_K).to(tl.int64)
    if expert >= 0:
        rows, total = (
            weight_rows(stage, tl.program_id(0), tl.arange(0, stage.BLOCK_N)),
            tl.zeros((1, stage.BLOCK_N), tl.float32),
        )
        for start in range(0, stage.matrix.COLUMNS, stage.BLOCK_K):
            column = (start + tl.arange(0, stage.BLOCK_K))[:, None]
            at = stage.source.data + slot // slots.TOP_K * stage.source.strides[0] + column
            x = tl.load(at, column < stage.matrix.COLUMNS, 0.0).to(tl.float32)
            weights = stored_tile(stage.matrix, expert, rows, start, stage.BLOCK_K, True).to(tl.float32)
            total += tl.sum(x * weights, 0, keep_dims=True)
        own = slot + tl.zeros((1,), tl.int64)
        store_rows(
            finish_first(stage, slots, total, expert, own, rows), stage, own, own >= 0, tl.program_id(0)
        )
