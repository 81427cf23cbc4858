"""Activations as the kernels take them, and the launches that only quantise or add them."""

import torch
import triton.language as tl

from ...formats import Weight
from ...formats.device import constexpr
from .kernels.operands import Rows, Slots
from .kernels.rows import quantize, sum_slots
from .launch import Launch, cdiv, next_power_of_2

QUANTIZED_VALUES = 4096  # that a program takes, unless more share one scale


def plain_rows(tensor: torch.Tensor) -> Rows:
    """Describe a `[rows, columns]` tensor to the kernels."""
    return Rows(data=tensor, strides=tensor.stride(), COLUMNS=constexpr(tensor.shape[1]))


def fp8_rows(count: int, consumer: Weight) -> Rows:
    """Allocate `count` FP8 rows for the GEMM whose weights are `consumer`.

    They take its static scale if it has one. Otherwise they are scaled as it is: by block, or else by row.
    """
    columns = consumer.shape[2]
    block = consumer.format.scale_block
    data = consumer.data.new_empty(count, columns)
    plain = plain_rows(data)._replace(FP8_MAX=constexpr(torch.finfo(data.dtype).max))
    if consumer.static_scale is not None:
        return plain._replace(scale=consumer.static_scale, STATIC=constexpr(True))
    scale = data.new_empty(count, cdiv(columns, block or columns), dtype=torch.float32)
    return plain._replace(scale=scale, scale_stride=scale.stride(0), SCALE_COLUMNS=constexpr(block))


def quantize_launch(source: Rows, target: Rows, slots: Slots | None = None) -> Launch:
    """Return the launch that rounds rows to FP8. With `slots`, each has a row, and idle ones are skipped."""
    count, columns = source.data.shape
    if target.SCALE_COLUMNS.value:
        block = target.SCALE_COLUMNS.value
    elif target.STATIC:
        block = min(next_power_of_2(columns), QUANTIZED_VALUES)
    else:  # the scale is of the whole row, so one program must see all of it
        block = min(next_power_of_2(columns), tl.TRITON_MAX_TENSOR_NUMEL)
    block_rows = max(1, QUANTIZED_VALUES // block)
    arguments = dict(source=source, target=target, slots=slots, count=count, BY_SLOT=slots is not None)
    arguments.update(BLOCK_ROWS=block_rows, BLOCK=block, num_warps=4)
    return Launch(quantize, (cdiv(count, block_rows), cdiv(columns, block)), arguments)


def sum_launch(
    partial: Rows, shared: torch.Tensor | None, out: Rows, slots: Slots, splits: int, interpreted: bool
) -> Launch:
    """Return the launch that adds up each token's slots, and the shared expert's result if there is one."""
    tokens, hidden = out.data.shape
    block = min(next_power_of_2(hidden), 1024)
    # The interpreter pays for each program, so it takes the largest tensors allowed.
    values_per_program = tl.TRITON_MAX_TENSOR_NUMEL if interpreted else 8192
    values_per_token = block * slots.CHOICES.value * splits
    block_tokens = min(128, max(1, values_per_program // values_per_token))
    arguments = dict(partial=partial, out=out, shared=shared, slots=slots, tokens=tokens)
    arguments.update(SPLIT_K=splits, BLOCK_TOKENS=block_tokens, BLOCK=block, num_warps=4)
    return Launch(sum_slots, (cdiv(tokens, block_tokens), cdiv(hidden, block)), arguments)
