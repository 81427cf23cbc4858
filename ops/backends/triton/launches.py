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
from .kernels import decode, prefill
from .kernels.operands import Rows, Slots, Stage
from .launch import Launch, cdiv, next_power_of_2
from .tiles import MATRIX_SIDE

# Longer batches run in pieces, which bounds the scratch memory.
MAX_TOKENS = 16384
const = tl.constexpr


class BoundExperts:
    """All of a call's arguments but the tokens and the scratch memory."""

    def __init__(self, experts: Experts, shape: Shape, profile: Profile, kernel: Kernel) -> None:
        assert kernel.tiles is not None
        self.experts, self.shape, self.profile, self.kernel, self.tiles = (
            experts,
            shape,
            profile,
            kernel,
            kernel.tiles,
        )
        expert_map = experts.expert_map
        self.slots: Any = (
            *(expert_map, 0 if expert_map is None else expert_map.stride(0)),
            *map(const, (shape.top_k, next_power_of_2(shape.top_k), experts.id_count, shape.experts)),
        )
        self.hidden, self.width = const(shape.hidden), const(shape.width)
        # RDNA4 multiplies in FP8, but Triton widens it there in software, at twice our loader's length.
        target = Target(
            DTYPES[shape.dtype], profile.fp8 if kernel.rounding or profile.family != "rdna" else None
        )
        options: list[Any] = [option if option is None else const(option) for option in experts.nonlinearity]

        def stage(first: bool, weight: Weight, bias: torch.Tensor | None, tile: Tile) -> Any:
            parts = 2 if first and experts.gated else 1
            sizes = tile.rows, max(MATRIX_SIDE, tile.columns), tile.columns // parts, tile.depth, parts
            constants = map(const, (first, first == experts.weight_on_input, *sizes))
            table = weight.matrix(target), bias, (0, 0) if bias is None else bias.stride()
            return table, (Activation(*options), *constants)

        self.first = stage(True, experts.matrices[0], experts.gate_up_bias, self.tiles.up)
        self.second = stage(False, experts.matrices[1], experts.down_bias, self.tiles.down)
        self.outputs = self.tiles.up.columns // (2 if experts.gated else 1)
        self.column_tiles = cdiv(shape.width, self.outputs), cdiv(shape.hidden, self.tiles.down.columns)
        self.options = [_options(tile, profile) for tile in self.tiles]

    def __call__(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(x.shape)
        if x.shape[0] <= MAX_TOKENS:
            launch.run(self.launches(x, weights, ids, out), x.device)
        else:
            for piece in zip(*(each.split(MAX_TOKENS) for each in (x, weights, ids, out)), strict=True):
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
        partial = Rows(x.new_empty((tokens * top_k, shape.hidden)), (shape.hidden, 1), self.hidden)
        first = Stage._make((source, *self.first[0], middle, *self.first[1]))
        second = Stage._make((middle, *self.second[0], partial, *self.second[1]))
        form = self._decode if self.kernel.form == "decode" else self._prefill
        yield from form(first, second, slots, Rows(out, out.stride(), self.hidden), tokens)

    def _decode(self, first: Stage, second: Stage, slots: Slots, out: Rows, tokens: int) -> Iterator[Launch]:
        profile, tile, slot_count = self.profile, self.tiles.down, tokens * self.shape.top_k
        owners, (up_tiles, down_tiles) = min(slot_count, self.shape.experts), self.column_tiles
        arrivals = out.data.new_empty((down_tiles,), dtype=torch.int32)
        block_tokens = max(MATRIX_SIDE, next_power_of_2(tokens))
        shared = dict(
            slots=slots,
            tokens=tokens,
            arrivals=arrivals,
            BY_SLOT=owners == slot_count,
            BLOCK_TOKENS=block_tokens,
        )
        arguments = dict(shared, stage=first, DOWN_TILES=down_tiles, **self.options[0])
        yield Launch("decode_up", decode.decode_up, (up_tiles, owners), arguments)

        values = (1 << 20) if profile.interpreted else 32 * profile.wave * tile.warps
        sum_tokens = max(1, min(block_tokens, values // (slots.BLOCK_K.value * tile.columns)))
        drain = profile.arch.startswith("gfx9")
        arguments = dict(shared, stage=second, out=out, SUM_TOKENS=sum_tokens, DRAIN=drain, **self.options[1])
        yield Launch("decode_down", decode.decode_down, (down_tiles, owners), arguments)

    def _prefill(self, first: Stage, second: Stage, slots: Slots, out: Rows, tokens: int) -> Iterator[Launch]:
        profile, slot_count, count = self.profile, tokens * self.shape.top_k, self.shape.experts
        order = torch.empty(slot_count, dtype=torch.int32, device=out.data.device)
        shared = dict(slots=slots, order=order, starts=order.new_empty(count + 1))
        yield Launch(
            "group_slots", prefill.group_slots, (count,), dict(shared, tokens=tokens, BLOCK=4096, num_warps=8)
        )
        order_of_tiles = dict(BLOCK_EXPERTS=next_power_of_2(count), CHIPLETS=profile.chiplets, GROUP=8)
        for name, stage, tile, column_tiles, options in zip(
            ("prefill_up", "prefill_down"),
            (first, second),
            self.tiles,
            self.column_tiles,
            self.options,
            strict=True,
        ):
            # Each expert that is hit wastes less than one row tile.
            row_tiles = (slot_count + min(count, slot_count) * (tile.rows - 1)) // tile.rows
            programs = cdiv(row_tiles * column_tiles, profile.chiplets) * profile.chiplets
            yield Launch(
                name,
                prefill.prefill_gemm,
                (programs,),
                dict(stage=stage, **shared, **order_of_tiles, **options),
            )

        block = min(next_power_of_2(out.COLUMNS.value), 1024)
        block_tokens = max(1, ((1 << 20) if profile.interpreted else 8192) // (block * slots.BLOCK_K.value))
        block_tokens = min(block_tokens, 128)
        grid = cdiv(tokens, block_tokens), cdiv(out.COLUMNS.value, block)
        sizes = dict(tokens=tokens, BLOCK_TOKENS=block_tokens, BLOCK=block, num_warps=4)
        yield Launch(
            "prefill_sum", prefill.prefill_sum, grid, dict(sizes, partial=second.target, out=out, slots=slots)
        )


def quantize_launch(x: torch.Tensor, target: Rows) -> Launch:
    block = target.SCALE_COLUMNS.value or min(next_power_of_2(x.shape[1]), 4096 if target.STATIC else 1 << 20)
    block_tokens = max(1, 4096 // block)
    grid = cdiv(len(x), block_tokens), cdiv(x.shape[1], block)
    sizes = dict(tokens=len(x), BLOCK_TOKENS=block_tokens, BLOCK=block, num_warps=4)
    return Launch("quantize", prefill.quantize, grid, dict(sizes, source=plain_rows(x), target=target))


def plain_rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, tensor.stride(), const(tensor.shape[1]))


def fp8_rows(rows: int, columns: int, consumer: Weight, group: int) -> Rows:
    data = consumer.data.new_empty(rows, columns)
    plain = plain_rows(data)._replace(FP8_MAX=const(torch.finfo(data.dtype).max))
    if consumer.static_scale is not None:
        return plain._replace(scale=consumer.static_scale, STATIC=const(True))
    scale = data.new_empty(rows, cdiv(columns, group or columns), dtype=torch.float32)
    return plain._replace(scale=scale, scale_stride=scale.stride(0), SCALE_COLUMNS=const(group))


def _options(tile: Tile, profile: Profile) -> dict[str, int]:
    options = dict(num_warps=tile.warps, num_stages=tile.stages)
    if profile.family == "cdna":
        options["matrix_instr_nonkdim"] = profile.matrix[0]
    return options
