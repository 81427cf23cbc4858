"""One call of an offloaded layer: from the pool, with the CPU's help, or from staging memory."""

import torch

from ..backends.base import DECODE_TOKENS, Run, filled
from ..backends.plan import Plan
from ..backends.prepared import PreparedExperts, backend_of
from ..backends.triton import TRITON
from .mailbox import Mailbox
from .policy import Admit
from .pool import CachedLayer
from .tables import held_in

# The next layer's routes are not known yet, so it is copied ahead only if it needs nearly every expert.
PREFETCH_SHARE = 0.9


class OffloadedRun:
    """This runs one of a pool's layers by a plan."""

    def __init__(self, layer: CachedLayer, plan: Plan) -> None:
        backend = backend_of(plan)
        self.layer = layer
        self.plan = plan
        self.pool = layer.pool
        self.in_triton = self.pool.device.type == "cuda" or backend.name == "triton"
        self.mover = layer.mover(self.in_triton)
        self.entries = layer.partition.state.entry_of[layer.index]
        # For each range of token counts, a run that reads the pool's entries, if the back end can do that.
        self.in_place: dict[int, Run] = {}
        if backend is TRITON:
            for span in plan.spans:
                self.in_place[span.last] = TRITON.prepare_scattered(
                    layer.pooled, self.entries, plan.work, plan.profile, span.kernels[0]
                )
        self.staged = self._reading(layer.staging) if layer.staging else None

    def _reading(self, rows: list[torch.Tensor]) -> PreparedExperts:
        """Prepare the layer to read its tables from staging memory."""
        return PreparedExperts(held_in(self.layer.experts, rows, self.layer.placed), self.plan)

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        with self.pool.exclusive():
            return filled(out, self._run(x, weights, ids))

    def _run(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        tokens = x.shape[0]
        prefetched = self.pool.take_prefetched() is layer
        decode = tokens <= DECODE_TOKENS and not prefetched
        in_place = self.in_place.get(self.plan.at(tokens).last)
        mailbox = self.pool.mailbox
        if mailbox:  # also for a prompt, since the steps after it may be replayed with no Python
            mailbox.wake()
        if not decode:
            self.mover.plan(ids, Admit.NOTHING, prefetched)
            return self._from_staging(x, weights, ids, prefetched)
        if in_place and mailbox and mailbox.takes(layer.position, tokens):
            return self._with_the_cpu(mailbox, in_place, x, weights, ids)
        self.mover.plan(ids, Admit.EVERY_MISS, prefetched=False)
        self.mover.admit()
        # The ids are not read back, so this must hold however many distinct experts they name.
        all_fit = min(ids.numel(), layer.count) <= layer.partition.entries
        if in_place and all_fit:
            return in_place(x, weights, ids)
        return self._from_staging(x, weights, ids, prefetched=False)

    def _with_the_cpu(
        self, mailbox: Mailbox, in_place: Run, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
    ) -> torch.Tensor:
        """Compute the pool's experts on the card while the CPU computes the rest, and add the two."""
        position = self.layer.position
        self.mover.plan(ids, Admit.ONE, prefetched=False)
        ids_on_card = mailbox.post(position, self.entries, self.mover.expert_map, x, weights, ids)
        self.mover.admit()
        return mailbox.collect(position, in_place(x, weights, ids_on_card))

    def _from_staging(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, prefetched: bool
    ) -> torch.Tensor:
        """Compute from a whole table in staging memory, while the next layer's is copied if that pays."""
        layer = self.layer
        tokens = x.shape[0]
        rows = layer.staging_rows()
        if not prefetched:
            self.mover.stage(rows, everything=False)
        needs_nearly_all = self.plan.work.shape.experts_hit(tokens) >= PREFETCH_SHARE * layer.count
        has_next = layer.position + 1 < len(self.pool.layers)
        if needs_nearly_all and tokens > DECODE_TOKENS and has_next:
            self.pool.prefetch(self.pool.layers[layer.position + 1], self.in_triton)
        run = self.staged or self._reading(rows)
        return run(x, weights, ids)
