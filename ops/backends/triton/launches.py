"""The `triton` backend: scratch memory and the list of launches for one call."""

from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl

from ...checks import DTYPES
from ...formats import Weight
from ...formats.device import Target
from ...spec import Activation, Experts, Shape
from ..base import Kernel, Tile
from . import launch
from .cards import Profile
from .kernels import grouped, vector
from .kernels.operands import Rows, Slots, Stage
from .launch import Launch, cdiv, next_power_of_2
from .tiles import MATRIX_SIDE, VECTOR, vector_steps

# Longer batches run in pieces, which bounds the scratch memory.
MAX_TOKENS = 16384
# On AMD, Triton compiles a kernel again for a tensor that is any larger.
MAX_SCRATCH_BYTES = (1 << 31) - 1
const = tl.constexpr


class BoundExperts:
    """All of a call's arguments but the tokens and the scratch memory."""

    def __init__(
        self,
        experts: Experts,
        shape: Shape,
        profile: Profile,
        kernel: Kernel,
        places: torch.Tensor | None = None,
    ) -> None:
        assert kernel.tiles is not None
        self.experts, self.shape, self.profile = experts, shape, profile
        self.kernel, self.tiles = kernel, kernel.tiles
        expert_map = experts.expert_map
        id_count = shape.experts if expert_map is None else len(expert_map)
        self.slots: Any = (
            *(expert_map, 0 if expert_map is None else expert_map.stride(0)),
            *map(const, (shape.top_k, next_power_of_2(shape.top_k), id_count, shape.experts)),
            places,
        )
        self.hidden, self.width = const(shape.hidden), const(shape.width)
        # RDNA4 multiplies in FP8, but Triton widens it there in software, at twice our loader's length.
        native_fp8 = profile.fp8 if kernel.rounding or profile.family != "rdna" else None
        target = Target(
            DTYPES[shape.dtype], native_fp8, profile.is_amd or profile.interpreted, profile.arch == "gfx950"
        )
        options: list[Any] = [option if option is None else const(option) for option in experts.nonlinearity]

        def stage(first: bool, weight: Weight, bias: torch.Tensor | None, tile: Tile) -> Any:
            parts = 2 if first and experts.gated else 1
            side = tile.columns if kernel.form == VECTOR else max(MATRIX_SIDE, tile.columns)
            sizes = (
                tile.rows,
                side,
                tile.columns // parts,
                tile.depth,
                parts,
                tile.splits,
                tile.warps * profile.wave,
            )
            constants = map(const, (first, first == experts.weight_on_input, *sizes))
            table = weight.matrix(target), bias, (0, 0) if bias is None else bias.stride()
            return table, (Activation(*options), *constants)

        self.first = stage(True, experts.matrices[0], experts.gate_up_bias, self.tiles.up)
        self.second = stage(False, experts.matrices[1], experts.down_bias, self.tiles.down)
        self.outputs = self.tiles.up.columns // (2 if experts.gated else 1)
        self.column_tiles = cdiv(shape.width, self.outputs), cdiv(shape.hidden, self.tiles.down.columns)
        self.options = [_options(tile, profile) for tile in self.tiles]
        if kernel.form == VECTOR:
            for given, steps in zip(self.options, vector_steps(self.tiles, shape), strict=True):
                given["steps"] = steps
        row_bytes = max(shape.width, shape.hidden * self.tiles.down.splits) * DTYPES[shape.dtype].itemsize
        # The vector form's grid has a row for each slot.
        most_slots = 65535 if kernel.form == VECTOR else MAX_SCRATCH_BYTES // row_bytes
        self.most_tokens = min(MAX_TOKENS, max(16, most_slots // shape.top_k // 16 * 16))

    def __call__(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(x.shape)
        if x.shape[0] <= self.most_tokens:
            launch.run(self.launches(x, weights, ids, out), x.device)
        else:
            for piece in zip(*(each.split(self.most_tokens) for each in (x, weights, ids, out)), strict=True):
                launch.run(self.launches(*piece), x.device)
        return out

    def launches(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor
    ) -> Iterator[Launch]:
        shape, (tokens, top_k) = self.shape, ids.shape
        slots = Slots(ids, ids.stride(), weights, weights.stride(), *self.slots)
        if self.kernel.rounding:
            up, down = self.experts.matrices
            source = fp8_rows(tokens, shape.hidden, up, up.format.scale_block)
            middle = fp8_rows(tokens * top_k, shape.width, down, self.outputs)
            yield quantize_launch(x, source)
        else:
            source = Rows(x, x.stride(), self.hidden)
            middle = Rows(x.new_empty((tokens * top_k, shape.width)), (shape.width, 1), self.width)
        first = Stage._make((source, *self.first[0], middle, *self.first[1]))
        result = Rows(out, out.stride(), self.hidden)
        if self.kernel.form == VECTOR:
            second = Stage._make((middle, *self.second[0], result, *self.second[1]))
            (up_tiles, down_tiles), (up_options, down_options) = self.column_tiles, self.options
            arguments = dict(up_options, stage=first, slots=slots)
            yield Launch("vector_up", vector.vector_up, (up_tiles, tokens * top_k), arguments)
            arguments = dict(down_options, stage=second, slots=slots)
            yield Launch("vector_down", vector.vector_down, (down_tiles, tokens), arguments)
        else:
            rows = x.new_empty((tokens * top_k * self.tiles.down.splits, shape.hidden))
            partial = Rows(rows, (shape.hidden, 1), self.hidden)
            second = Stage._make((middle, *self.second[0], partial, *self.second[1]))
            yield from self._grouped((first, second), slots, tokens)
            yield self._sum(partial, result, slots, tokens)

    def _grouped(self, stages: tuple[Stage, Stage], slots: Slots, tokens: int) -> Iterator[Launch]:
        profile, slot_count, count = self.profile, tokens * self.shape.top_k, self.shape.experts
        order = slots.ids.new_empty((slot_count,), dtype=torch.int32)
        # Each expert that is hit wastes less than one row tile.
        most = {
            tile.rows: (slot_count + min(count, slot_count) * (tile.rows - 1)) // tile.rows
            for tile in self.tiles
        }
        lists = {rows: order.new_empty((1 + tiles, 3)) for rows, tiles in most.items()}
        block, warps = (512, 4) if max(most) <= 32 and not profile.interpreted else (4096, 8)
        sizes = dict(ROWS=tuple(map(const, lists)), BINS=next_power_of_2(max(count + 1, 64)), BLOCK=block)
        arguments = dict(
            sizes, slots=slots, tokens=tokens, order=order, lists=(*lists.values(),), num_warps=warps
        )
        yield Launch("schedule", grouped.schedule, (count,), arguments)
        for place, name in enumerate(("grouped_up", "grouped_down")):
            tile, chiplets = self.tiles[place], profile.chiplets
            programs = cdiv(most[tile.rows] * self.column_tiles[place] * tile.splits, chiplets) * chiplets
            arguments = dict(self.options[place], stage=stages[place], slots=slots, order=order)
            arguments.update(row_tiles=lists[tile.rows], CHIPLETS=chiplets, GROUP=8)
            yield Launch(name, grouped.grouped_gemm, (programs,), arguments)

    def _sum(self, partial: Rows, out: Rows, slots: Slots, tokens: int) -> Launch:
        splits, interpreted = self.tiles.down.splits, self.profile.interpreted
        block = min(next_power_of_2(self.shape.hidden), 1024)
        block_tokens = min(
            128, max(1, ((1 << 20) if interpreted else 8192) // (block * slots.BLOCK_K.value * splits))
        )
        grid = cdiv(tokens, block_tokens), cdiv(self.shape.hidden, block)
        sizes = dict(tokens=tokens, SPLITS=splits, BLOCK_TOKENS=block_tokens, BLOCK=block, num_warps=4)
        return Launch("sum", grouped.sum_slots, grid, dict(sizes, partial=partial, out=out, slots=slots))


def quantize_launch(x: torch.Tensor, target: Rows) -> Launch:
    block = target.SCALE_COLUMNS.value or min(next_power_of_2(x.shape[1]), 4096 if target.STATIC else 1 << 20)
    block_tokens = max(1, 4096 // block)
    grid = cdiv(len(x), block_tokens), cdiv(x.shape[1], block)
    sizes = dict(tokens=len(x), BLOCK_TOKENS=block_tokens, BLOCK=block, num_warps=4)
    return Launch("quantize", grouped.quantize, grid, dict(sizes, source=plain_rows(x), target=target))


def plain_rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, tensor.stride(), const(tensor.shape[1]))


def fp8_rows(rows: int, columns: int, consumer: Weight, group: int) -> Rows:
    data = consumer.data.new_empty(rows, columns)
    plain = plain_rows(data)._replace(FP8_MAX=const(torch.finfo(data.dtype).max))
    if consumer.static_scale is not None:
        return plain._replace(scale=consumer.static_scale, STATIC=const(True))
    scale = data.new_empty(rows, cdiv(columns, group or columns), dtype=torch.float32)
    return plain._replace(scale=scale, scale_stride=scale.stride(0), SCALE_COLUMNS=const(group))


def _options(tile: Tile, profile: Profile) -> dict[str, Any]:
    options = dict(num_warps=tile.warps, num_stages=tile.stages)
    if profile.family == "cdna":
        options["matrix_instr_nonkdim"] = profile.matrix[0]
    return options
