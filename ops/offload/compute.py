"""One call of an offloaded layer: from the pool, with the CPU's help, or from staging memory."""

from typing import Any

import torch

from ..backends.base import DECODE_TOKENS, filled
from ..backends.plan import Plan
from ..backends.prepared import PreparedExperts, backend_of
from ..backends.triton import TRITON
from .policy import Admit
from .tables import held_in

# The next layer's routes are not known yet, so it is copied ahead only if it needs nearly every expert.
PREFETCH_SHARE = 0.9


class Call:
    """Runs one of a pool's layers, a `CachedLayer`, by a plan."""

    def __init__(self, layer: Any, plan: Plan) -> None:
        self.layer, self.plan, self.pool, backend = layer, plan, layer.pool, backend_of(plan)
        self.in_triton = self.pool.device.type == "cuda" or backend.name == "triton"
        self.mover, self.entries = layer.mover(self.in_triton), layer.partition.state.entry_of[layer.index]
        self.in_place = {
            span.last: TRITON.prepare_scattered(
                layer.pooled, self.entries, plan.work, plan.profile, span.kernels[0]
            )
            if backend is TRITON
            else None
            for span in plan.spans
        }
        self.staged = layer.staging and self._reading(layer.staging)

    def _reading(self, rows: list[torch.Tensor]) -> PreparedExperts:
        return PreparedExperts(held_in(self.layer.experts, rows, self.layer.placed), self.plan)

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        with self.pool.exclusive():
            return filled(out, self._run(x, weights, ids))

    def _run(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        layer, pool, tokens = self.layer, self.pool, x.shape[0]
        prefetched = pool.take_prefetched() is layer
        decode = tokens <= DECODE_TOKENS and not prefetched
        run = self.in_place[self.plan.at(tokens).last]
        mailbox = pool.mailbox
        if mailbox:  # also for a prompt, since the steps after it may be replayed with no Python
            mailbox.wake()
        if decode and run and mailbox and mailbox.takes(layer.position, tokens):
            self.mover.plan(ids, Admit.ONE, prefetched)
            on_card = mailbox.post(layer.position, self.entries, self.mover.expert_map, x, weights, ids)
            self.mover.admit()
            return mailbox.collect(layer.position, run(x, weights, on_card))
        self.mover.plan(ids, Admit.EVERY_MISS if decode else Admit.NOTHING, prefetched)
        if decode:
            self.mover.admit()
            if run and min(ids.numel(), layer.count) <= layer.partition.entries:
                return run(x, weights, ids)
        rows = layer.staging_rows()
        if not prefetched:
            self.mover.stage(rows, everything=False)
        dense = self.plan.work.shape.experts_hit(tokens) >= PREFETCH_SHARE * layer.count
        if dense and tokens > DECODE_TOKENS and layer.position + 1 < len(pool.layers):
            pool.prefetch(pool.layers[layer.position + 1], self.in_triton)
        return (self.staged or self._reading(rows))(x, weights, ids)
