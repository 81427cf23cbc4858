"""Copies between host memory, the pool and the staging memory, in torch."""

import torch

from ..spec import local_rows
from .policy import Admit, State, plan


class Mover:
    """A mover plans and copies for one layer. This one reads the state back, so it is for a CPU.

    `layer` is its index in `state`. `host` and `pool` hold rows of bytes for each of its tables.
    """

    def __init__(
        self,
        state: State,
        layer: int,
        expert_map: torch.Tensor | None,
        host: list[torch.Tensor],
        pool: list[torch.Tensor],
    ) -> None:
        self.state = state
        self.layer = layer
        self.expert_map = expert_map
        self.host = host
        self.pool = pool

    def plan(self, ids: torch.Tensor, admit: Admit, prefetched: bool) -> None:
        """Note which experts a call needs, and choose entries for the misses that `admit` allows."""
        rows = local_rows(ids, self.expert_map, len(self.state.needed))
        plan(self.state, self.layer, rows, admit, prefetched)

    def admit(self) -> None:
        """Copy the experts that `plan` has just given entries, from the host to the pool."""
        entries = self.state.entry_of[self.layer].tolist()
        count = int(self.state.jobs[0])
        for row in self.state.jobs[1 : 1 + count].tolist():
            for host, pool in zip(self.host, self.pool, strict=True):
                pool[entries[row], : host.shape[1]] = host[row]

    def stage(self, staging: list[torch.Tensor], everything: bool) -> None:
        """Copy the needed experts, or all, to their rows of `staging`: from the pool if they are in it."""
        entries = self.state.entry_of[self.layer].tolist()
        needed = self.state.needed.tolist()
        for row, entry in enumerate(entries):
            if not (everything or needed[row]):
                continue
            for host, pool, target in zip(self.host, self.pool, staging, strict=True):
                size = host.shape[1]  # the other two are padded
                target[row, :size] = host[row] if entry < 0 else pool[entry, :size]
