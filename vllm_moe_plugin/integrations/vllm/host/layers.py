"""These run vLLM's norms and rotary embeddings in C, and leave the rarer forms to `upstream`, vLLM's own."""

from collections.abc import Callable

import torch
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from ....ops.backends.cpu import step

Normalised = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
Rotated = tuple[torch.Tensor, torch.Tensor | None]


def rms_norm(
    upstream: Callable[..., Normalised], self: RMSNorm, x: torch.Tensor, residual: torch.Tensor | None = None
) -> Normalised:
    """Give x normalised. With a residual, give their sum normalised, and that sum."""
    weight = self.weight
    is_plain = self.has_weight and self.variance_size_override is None
    if residual is not None:
        is_plain = is_plain and residual.dtype == x.dtype and residual.shape == x.shape
    if not (is_plain and step.takes(x, weight)):
        return upstream(self, x, residual)
    out, total = step.rms_norm(x, residual, weight, self.variance_epsilon)
    return out if total is None else (out, total)


def rotary_embedding(
    upstream: Callable[..., Rotated],
    self: RotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
) -> Rotated:
    """Give the queries and the keys, each rotated by its token's position."""
    angles = self.cos_sin_cache
    is_plain = positions.dim() == 1 and query.shape[0] == positions.shape[0]
    if key is None or not (is_plain and step.takes(query, key, positions, angles)):
        return upstream(self, positions, query, key)
    how = positions, angles, self.head_size, self.is_neox_style
    return step.rotated(query, *how), step.rotated(key, *how)
