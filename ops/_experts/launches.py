"""The `triton` backend: scratch memory and the list of launches for one call."""

from collections.abc import Iterator
from typing import Any

import torch
import triton.language as tl
from triton import cdiv, next_power_of_2

from .. import _launch
from .._formats.base import Weight
from .._formats.fp8 import Fp8Weight
from .._formats.loaders import as_matrix
from .._launch import Launch
from .._tiles.devices import Profile, profile_of
from .._tiles.shape import MATRIX_SIDE, Shape, Tile, Tiles, is_decode
from .._tiles.store import tiles_for
from .activation import Activation
from .kernels import decode, prefill
from .kernels.operands import Rows, Slots, Stage
from .spec import Experts

# Longer batches run in pieces, which bounds the scratch memory.
MAX_TOKENS = 16384
const = tl.constexpr


def run_triton(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    profile: Profile | None = None,
    tiles: Tiles | None = None,
) -> torch.Tensor:
    profile = profile or profile_of(x.device)
    shape = Shape.of(experts, ids.shape[1], x.dtype)
    out = x.new_empty(x.shape)
    for first in range(0, len(x), MAX_TOKENS):
        part = slice(first, first + MAX_TOKENS)
        chosen = tiles or tiles_for(shape, len(x[part]), profile)[0]
        _launch.run(
            expert_launches(x[part], experts, weights[part], ids[part], out[part], chosen, profile), x.device
        )
    return out


def expert_launches(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    out: torch.Tensor,
    tiles: Tiles,
    profile: Profile,
) -> Iterator[Launch]:
    tokens, top_k = ids.shape
    count, hidden, width = experts._down._shape
    expert_map = experts.expert_map
    slots = Slots(
        *(ids, ids.stride(), weights, weights.stride()),
        *(expert_map, 0 if expert_map is None else expert_map.stride(0)),
        *map(const, (top_k, next_power_of_2(top_k), experts._id_count, count)),
    )
    source = plain_rows(x)
    up, down = experts._up, experts._down
    parts = 2 if experts.gated else 1
    fp8 = not is_decode(tokens) and Shape.of(experts, top_k, x.dtype).multiplies_in_fp8(profile)
    if fp8 and isinstance(up, Fp8Weight) and isinstance(down, Fp8Weight):
        source = fp8_rows(tokens, hidden, up, up.block[1] if up.block else 0)
        middle = fp8_rows(tokens * top_k, width, down, tiles.up.columns // parts)
        yield quantize_launch(x, source)
    else:
        middle = plain_rows(x.new_empty(tokens * top_k, width))
    partial = plain_rows(x.new_empty(tokens * top_k, hidden))

    # RDNA4 multiplies in FP8, but Triton widens it there in software, at twice our loader's length.
    native_fp8 = profile.fp8 if fp8 or profile.family != "rdna" else None
    options: list[Any] = [option if option is None else const(option) for option in experts._activation]

    def stage(source: Rows, weight: Weight, bias: torch.Tensor | None, target: Rows, tile: Tile) -> Stage:
        first = target is middle
        return Stage(
            source,
            as_matrix(weight, native_fp8, x.dtype),
            bias,
            (0, 0) if bias is None else bias.stride(),
            target,
            Activation(*options),
            FIRST=const(first),
            WEIGHTED=const(first == experts.weight_on_input),
            ROWS=const(tile.rows),
            BLOCK_N=const(max(MATRIX_SIDE, tile.columns)),
            OUTPUTS=const(tile.columns // parts if first else tile.columns),
            DEPTH=const(tile.depth),
            PARTS=const(parts if first else 1),
        )

    first = stage(source, up, experts.gate_up_bias, middle, tiles.up)
    second = stage(middle, down, experts.down_bias, partial, tiles.down)
    form = _decode_launches if is_decode(tokens) else _prefill_launches
    yield from form(first, second, slots, plain_rows(out), tiles, profile)


def _decode_launches(
    first: Stage, second: Stage, slots: Slots, out: Rows, tiles: Tiles, profile: Profile
) -> Iterator[Launch]:
    tokens, slot_count = len(slots.ids), slots.ids.numel()
    owners = min(slot_count, slots.EXPERTS.value)
    arrivals = torch.empty(_column_tiles(second), dtype=torch.int32, device=out.data.device)
    block_tokens = max(MATRIX_SIDE, next_power_of_2(tokens))
    shared = dict(
        slots=slots, tokens=tokens, arrivals=arrivals, BY_SLOT=owners == slot_count, BLOCK_TOKENS=block_tokens
    )
    arguments = dict(stage=first, DOWN_TILES=len(arrivals), **shared, **_options(tiles.up, profile))
    yield Launch("decode_up", decode.decode_up, (_column_tiles(first), owners), arguments)

    values = (1 << 20) if profile.interpreted else 32 * profile.wave * tiles.down.warps
    sum_tokens = max(1, min(block_tokens, values // (slots.BLOCK_K.value * tiles.down.columns)))
    drain = profile.arch.startswith("gfx9")
    arguments = dict(stage=second, out=out, SUM_TOKENS=sum_tokens, DRAIN=drain, **shared)
    arguments |= _options(tiles.down, profile)
    yield Launch("decode_down", decode.decode_down, (_column_tiles(second), owners), arguments)


def _prefill_launches(
    first: Stage, second: Stage, slots: Slots, out: Rows, tiles: Tiles, profile: Profile
) -> Iterator[Launch]:
    tokens, slot_count, count = len(slots.ids), slots.ids.numel(), slots.EXPERTS.value
    order = torch.empty(slot_count, dtype=torch.int32, device=out.data.device)
    starts = order.new_empty(count + 1)
    shared = dict(slots=slots, order=order, starts=starts)
    yield Launch(
        "group_slots", prefill.group_slots, (count,), dict(shared, tokens=tokens, BLOCK=4096, num_warps=8)
    )

    for name, stage, tile in (("prefill_up", first, tiles.up), ("prefill_down", second, tiles.down)):
        # Each expert that is hit wastes less than one row tile.
        row_tiles = (slot_count + min(count, slot_count) * (tile.rows - 1)) // tile.rows
        programs = cdiv(row_tiles * _column_tiles(stage), profile.chiplets) * profile.chiplets
        order_of_tiles = dict(BLOCK_EXPERTS=next_power_of_2(count), CHIPLETS=profile.chiplets, GROUP=8)
        arguments = dict(stage=stage, **shared, **order_of_tiles, **_options(tile, profile))
        yield Launch(name, prefill.prefill_gemm, (programs,), arguments)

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


def fp8_rows(rows: int, columns: int, consumer: Fp8Weight, group: int) -> Rows:
    data = consumer.data.new_empty(rows, columns)
    plain = plain_rows(data)._replace(FP8_MAX=const(torch.finfo(data.dtype).max))
    if consumer.input_scale is not None:
        return plain._replace(scale=consumer.input_scale, STATIC=const(True))
    scale = data.new_empty(rows, cdiv(columns, group or columns), dtype=torch.float32)
    return plain._replace(scale=scale, scale_stride=scale.stride(0), SCALE_COLUMNS=const(group))


def _column_tiles(stage: Stage) -> int:
    return cdiv(stage.target.COLUMNS.value, stage.OUTPUTS.value)


def _options(tile: Tile, profile: Profile) -> dict[str, int]:
    options = dict(num_warps=tile.warps, num_stages=tile.stages)
    if profile.family == "cdna":
        options["matrix_instr_nonkdim"] = profile.matrix[0]
    return options
