"""Experts with LoRA adapters. An adapter adds before the activation, so each GEMM runs on its own."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formats import DenseWeight
from ..spec import Experts
from .base import AnyProfile, Backend, Project
from .torch.activation import activate

PIECE_SLOTS = 1 << 15  # bounds the scratch memory, and a launch's grid


class LowRank(NamedTuple):
    """The two matrices of every adapter's update.

    They are `[adapters, E, rank, K]` and `[adapters, E, N, rank]`. E is 1 where all experts share a matrix.
    """

    shrink: torch.Tensor
    expand: torch.Tensor


class AdaptedExperts:
    """Experts bound with their adapters. `up` has one update for all of gate and up, or one for each."""

    def __init__(
        self,
        experts: Experts,
        up: Sequence[LowRank],
        down: Sequence[LowRank],
        backend: Backend,
        profile: AnyProfile,
        dtype: torch.dtype,
    ) -> None:
        def bound(table: torch.Tensor) -> tuple[torch.Tensor, Project]:
            return table, backend.prepare_projection(
                DenseWeight(table.flatten(0, 1)), None, table.dtype, profile
            )

        self.experts = experts
        biases = experts.gate_up_bias, experts.down_bias
        self.base = [
            backend.prepare_projection(table, bias, dtype, profile)
            for table, bias in zip(experts.matrices, biases, strict=True)
        ]
        self.updates = [[list(map(bound, update)) for update in each] for each in (up, down)]

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, adapters: torch.Tensor
    ) -> torch.Tensor:
        """Return the experts' sum under each token's adapter. A token whose adapter is -1 gives zeros."""
        rows = self.experts.local(ids).masked_fill(adapters[:, None] < 0, -1)
        pieces = (each.split(PIECE_SLOTS // ids.shape[1]) for each in (x, weights, rows, adapters[:, None]))
        return torch.cat([self._run(*piece) for piece in zip(*pieces, strict=True)])

    def _run(
        self, x: torch.Tensor, weights: torch.Tensor, rows: torch.Tensor, adapters: torch.Tensor
    ) -> torch.Tensor:
        slot_rows = rows.reshape(-1, 1)
        slot_adapters = adapters.expand_as(rows).reshape(-1, 1)
        if self.experts.weight_on_input:
            weighed = (x[:, None] * weights[:, :, None]).flatten(0, 1).to(x.dtype)
            projected = self._project(0, weighed, slot_rows, slot_adapters)
            weights = torch.ones_like(weights)
        else:
            projected = self._project(0, x, rows, adapters)
        middle = activate(projected.float(), self.experts.nonlinearity).to(x.dtype)
        results = self._project(1, middle, slot_rows, slot_adapters).unflatten(0, rows.shape)
        return torch.where(rows[:, :, None] >= 0, results * weights[:, :, None], 0).sum(1).to(x.dtype)

    def _project(
        self, gemm: int, x: torch.Tensor, rows: torch.Tensor, adapters: torch.Tensor
    ) -> torch.Tensor:
        def rows_in(table: torch.Tensor) -> torch.Tensor:
            count = table.shape[1]
            return torch.where(rows < 0, -1, adapters * count + rows % count).int()

        parts = [
            expand(shrink(x.to(first.dtype), rows_in(first)), rows_in(second).view(-1, 1))
            for (first, shrink), (second, expand) in self.updates[gemm]
        ]
        update = torch.stack(parts, 2 if self.experts.interleaved else 1).flatten(1)
        return self.base[gemm](x, rows.int()).add_(update)
