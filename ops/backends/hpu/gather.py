"""Multiply by gathered FP8 experts as they are stored. Widening would write their bytes ten times over."""

import torch
import torch.nn.functional as F

from ...formats import Weight
from ...formats.base import ExpertIndex
from ..torch.static import project
from .chip import Chip

# Rounding to FP8 loses at most a sixteenth of a value, so this many times the loss fits FP8 again.
REMAINDER_GAIN = 16.0


def project_gathered(chip: Chip, rows: torch.Tensor, weight: Weight, index: ExpertIndex) -> torch.Tensor:
    """Multiply `rows`, [slots, 1, K], by each slot's expert, to give [slots, 1, N]."""
    scales = weight.fp8_scales
    if scales is None or weight.format.shuffled:
        return project(rows, weight, index)
    _, outputs, depth = weight.shape
    block_rows, block_columns = scales.block or (1, depth)
    blocks = scales.grid.shape[2]

    parts, row_scale = _value_and_remainder(rows, chip)
    # A pair of rows for each block of columns, zero elsewhere, gives each block's sum apart from the others.
    block_of_column = torch.arange(depth, device=rows.device) // block_columns
    in_block = block_of_column == torch.arange(blocks, device=rows.device)[:, None, None]
    by_block = _to_fp8((parts[:, None] * in_block).flatten(1, 2), chip)
    sums = torch.ops.hpu.fp8_gemm_v2(by_block, False, weight.data[index], True, None, torch.float32)
    sums = sums.unflatten(1, (blocks, 2))
    sums = torch.add(sums[:, :, 0], sums[:, :, 1], alpha=1 / REMAINDER_GAIN)

    # Scale each block's sums, and add the blocks up.
    if outputs % block_rows:
        sums = F.pad(sums, (0, -outputs % block_rows))
    scaled = sums.unflatten(2, (-1, block_rows)) * scales.grid[index].mT[..., None]
    return scaled.sum(1, keepdim=True).flatten(2)[..., :outputs] * row_scale


def _value_and_remainder(rows: torch.Tensor, chip: Chip) -> tuple[torch.Tensor, torch.Tensor]:
    """Split each row into two that fit FP8, [slots, 2, K], and return them with the row's scale.

    Together they are as exact as one row in bf16.
    """
    scale = rows.abs().amax(2, keepdim=True).float().clamp(min=1e-20) / chip.fp8_max
    scaled = rows / scale
    rounded = _to_fp8(scaled, chip).float()
    remainder = (scaled - rounded) * REMAINDER_GAIN
    return torch.cat([rounded, remainder], 1).to(torch.bfloat16), scale


def _to_fp8(values: torch.Tensor, chip: Chip) -> torch.Tensor:
    return torch.ops.hpu.cast_to_fp8_v2(values, None, False, False, chip.fp8)[0]
