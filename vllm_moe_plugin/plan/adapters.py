"""Check a layer's LoRA path with a random adapter, beside a reference whose weights have it merged in."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..ops.backends.adapted import LowRank
from ..ops.backends.reference import run_reference
from ..ops.checks import DTYPES
from ..ops.measure.compare import row_error, tolerance
from ..ops.spec import Experts
from .trial import Trial

CHECKED_TOKENS = (1, 70)
Stored = tuple[list[LowRank], list[LowRank]]  # the updates of gate and up, and of down


class Adapter(NamedTuple):
    """One adapter as its file has it, at the experts' whole width. Gate and up share their first factor."""

    shrink_up: torch.Tensor  # [E, rank, hidden]
    expand_halves: list[torch.Tensor]  # [E, width, rank], for the gate if there is one, and for up
    shrink_down: torch.Tensor  # [E, rank, width]
    expand_down: torch.Tensor  # [E, hidden, rank]

    @classmethod
    def random(cls, trial: Trial, hidden: int, width: int, rank: int, dtype: torch.dtype) -> "Adapter":
        """Draw one that changes the weights by about their own size, so that a misplaced part shows."""
        experts = trial.source.experts()
        count = experts.matrices[1].shape[0]
        up_size, down_size = (float(each.decode(0, torch.float32).std()) for each in experts.matrices)

        def factor(rows: int, columns: int, size: float) -> torch.Tensor:
            return (trial.sampler.normal(count, rows, columns) * size).to(dtype)

        halves = [factor(width, rank, rank**-0.5) for _ in range(2 if experts.gated else 1)]
        return cls(
            factor(rank, hidden, up_size),
            halves,
            factor(rank, width, down_size),
            factor(hidden, rank, rank**-0.5),
        )

    def update(self, experts: Experts, own: range, gemm: int, expert: int) -> torch.Tensor:
        """Return what it adds to one matrix of a rank that holds `own` of the width."""
        _, hidden, width = experts.matrices[1].shape
        if gemm == 1:
            shrink = self.shrink_down[expert, :, own.start : own.stop]
            return _padded(self.expand_down[expert].float() @ shrink.float(), hidden, width)
        shrink = self.shrink_up[expert].float()
        halves = [half[expert, own.start : own.stop].float() @ shrink for half in self.expand_halves]
        return joined([_padded(half, width, hidden) for half in halves], experts.interleaved)


def _padded(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0]))


def joined(halves: list[torch.Tensor], interleaved: bool) -> torch.Tensor:
    """Join the gate's rows and up's, which are the last axis but one."""
    return torch.stack(halves, -2 if interleaved else -3).flatten(-3, -2)


def adapter_fault(trial: Trial, adapter: Adapter, own: range, store: Callable[[Adapter], Stored]) -> str:
    """Say how the layer is wrong with the adapter, or nothing. `store` cuts it for this rank."""
    experts = trial.source.experts()
    adapted = trial.layer.adapted(*store(adapter))

    def update(gemm: int, expert: int) -> torch.Tensor:
        return adapter.update(experts, own, gemm, expert)

    for tokens in CHECKED_TOKENS:
        batch = trial.batch(tokens)
        weights, ids = batch.choice or trial.layer.route(batch.logits)
        out = adapted(batch.x, weights, ids, torch.zeros_like(ids[:, 0]))
        x = batch.x.to(trial.platform.reference_device)
        error = row_error(out, run_reference(x, experts, weights, ids, update=update))
        if error > tolerance(out.dtype):
            return f"the plugin's LoRA path is wrong at {tokens} tokens (error {error:.3g})"
    return ""


def uncut_adapter_fault(trial: Trial, rank: int = 8) -> str:
    """Check the kernels alone, with an adapter of the layer's own size."""
    shape = trial.record.shape

    def store(adapter: Adapter) -> Stored:
        up = [LowRank(adapter.shrink_up[None], half[None]) for half in adapter.expand_halves]
        return up, [LowRank(adapter.shrink_down[None], adapter.expand_down[None])]

    adapter = Adapter.random(trial, shape.hidden, shape.width, rank, DTYPES[shape.dtype])
    return adapter_fault(trial, adapter, range(shape.width), store)
