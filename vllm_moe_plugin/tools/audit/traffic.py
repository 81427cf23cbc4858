"""How often a form reads each chosen expert, on sampled routes. No cache is assumed."""

import functools

import torch

from ...ops.measure.samples import Sampler
from ...ops.spec import Shape

SAMPLED_TOKENS = 8192


def read_ratio(ids: torch.Tensor, experts: int, rows: int) -> float:
    """Weight bytes read over bytes needed, for batches of ids [batches, slots] and tiles of `rows` slots."""
    counts = torch.zeros(len(ids), experts, dtype=torch.int64).scatter_add(1, ids, torch.ones_like(ids))
    return float(((counts + rows - 1) // rows).sum() / (counts > 0).sum())


@functools.cache
def read_ratios(shape: Shape, tokens: int, rows: int) -> tuple[float, ...]:
    """Under even routing, and skewed."""
    batches, ratios = max(1, SAMPLED_TOKENS // tokens), []
    for skewed in (False, True):
        ids = Sampler("cpu").logits(batches * tokens, shape.id_count, skewed).topk(shape.top_k).indices
        ratios.append(round(read_ratio(ids.view(batches, -1), shape.id_count, rows), 3))
    return tuple(ratios)
