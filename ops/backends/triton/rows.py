"""Activations as the kernels take them, and the launches that only quantise or add them."""

import torch
import triton.language as tl

from ...formats import Weight
from .kernels.operands import Rows, Slots
from .kernels.rows import quantize, sum_slots
from .launch import Launch, cdiv, next_power_of_2

const = tl.constexpr


def plain_rows(tensor: torch.Tensor) -> Rows:
    return Rows(data=tensor, strides=tensor.stride(), COLUMNS=const(tensor.shape[1]))


def fp8_rows(count: int, consumer: Weight) -> Rows:
    """Room for a GEMM's input, scaled as its weights are: by block, or else by row."""
    columns, block = consumer.shape[2], consumer.format.scale_block
    data = consumer.data.new_empty(count, columns)
    plain = plain_rows(data)._replace(FP8_MAX=const(torch.finfo(data.dtype).max))
    if consumer.static_scale is not None:
        return plain._replace(scale=consumer.static_scale, STATIC=const(True))
    scale = data.new_empty(count, cdiv(columns, block or columns), dtype=torch.float32)
    return plain._replace(scale=scale, scale_stride=scale.stride(0), SCALE_COLUMNS=const(block))


def quantize_launch(source: Rows, target: Rows, slots: Slots | None = None) -> Launch:
    """With `slots`, there is a row for each, and idle ones are passed over."""
    count, columns = source.data.shape
    block = target.SCALE_COLUMNS.value or min(next_power_of_2(columns), 4096 if target.STATIC else 1 << 20)
    block_rows = max(1, 4096 // block)
    arguments = dict(source=source, target=target, slots=slots, count=count, BY_SLOT=slots is not None)
    arguments.update(BLOCK_ROWS=block_rows, BLOCK=block, num_warps=4)
    return Launch(quantize, (cdiv(count, block_rows), cdiv(columns, block)), arguments)


def sum_launch(
    partial: Rows, shared: torch.Tensor | None, out: Rows, slots: Slots, splits: int, interpreted: bool
) -> Launch:
    tokens, hidden = out.data.shape
    block, values = min(next_power_of_2(hidden), 1024), 1 << 20 if interpreted else 8192
    block_tokens = min(128, max(1, values // (block * slots.CHOICES.value * splits)))
    arguments = dict(partial=partial, out=out, shared=shared, slots=slots, tokens=tokens)
    arguments.update(SPLIT_K=splits, BLOCK_TOKENS=block_tokens, BLOCK=block, num_warps=4)
    return Launch(sum_slots, (cdiv(tokens, block_tokens), cdiv(hidden, block)), arguments)
