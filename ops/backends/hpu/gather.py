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
    """[slots, 1, K] times each slot's expert."""
    scales = weight.fp8_scales
    if scales is None or weight.format.shuffled:
        return project(rows, weight, index)
    (_, outputs, depth), (block_rows, block_columns) = weight.shape, scales.block or (1, weight.shape[2])

    # Two FP8 rows, a value and its remainder, are as exact as one in bf16.
    size = rows.abs().amax(2, keepdim=True).float().clamp(min=1e-20) / chip.fp8_max
    scaled = rows / size
    rounded = _to_fp8(scaled, chip).float()
    parts = torch.cat([rounded, (scaled - rounded) * REMAINDER_GAIN], 1).to(torch.bfloat16)
    # A pair of rows for each block of columns, zero elsewhere, gives each block's sum apart from the others.
    blocks = scales.grid.shape[2]
    inside = torch.arange(depth, device=rows.device) // block_columns
    spread = parts[:, None] * (inside == torch.arange(blocks, device=rows.device)[:, None, None])
    sums = torch.ops.hpu.fp8_gemm_v2(
        _to_fp8(spread.flatten(1, 2), chip), False, weight.data[index], True, None, torch.float32
    ).unflatten(1, (blocks, 2))

    sums = torch.add(sums[:, :, 0], sums[:, :, 1], alpha=1 / REMAINDER_GAIN)
    if outputs % block_rows:
        sums = F.pad(sums, (0, -outputs % block_rows))
    weighed = sums.unflatten(2, (-1, block_rows)) * scales.grid[index].mT[..., None]
    return weighed.sum(1, keepdim=True).flatten(2)[..., :outputs] * size


def _to_fp8(values: torch.Tensor, chip: Chip) -> torch.Tensor:
    return torch.ops.hpu.cast_to_fp8_v2(values, None, False, False, chip.fp8)[0]
