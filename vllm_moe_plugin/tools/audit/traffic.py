"""Estimate how often a form reads each chosen expert, on sampled routes. No cache is assumed."""

import functools

import torch

from ...ops.measure.samples import Sampler
from ...ops.spec import Shape

SAMPLED_TOKENS = 8192


def read_ratio(ids: torch.Tensor, experts: int, rows: int) -> float:
    """Return the weight bytes that are read, over the bytes that are needed.

    `ids` is [batches, slots], and a tile has `rows` slots.
    """
    counts = torch.zeros(len(ids), experts, dtype=torch.int64).scatter_add(1, ids, torch.ones_like(ids))
    reads = ((counts + rows - 1) // rows).sum()  # each tile of slots reads its expert once
    chosen_experts = (counts > 0).sum()
    return float(reads / chosen_experts)


@functools.cache
def read_ratios(shape: Shape, tokens: int, rows: int) -> tuple[float, ...]:
    """Return the read ratio under even routing, and under skewed routing."""
    batches = max(1, SAMPLED_TOKENS // tokens)
    ratios = []
    for skewed in (False, True):
        logits = Sampler("cpu").logits(batches * tokens, shape.id_count, skewed)
        ids = logits.topk(shape.top_k).indices
        ratios.append(round(read_ratio(ids.view(batches, -1), shape.id_count, rows), 3))
    return tuple(ratios)
