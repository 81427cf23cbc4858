"""Copies between host memory, the pool and the staging memory, in torch."""

import torch

from ..spec import local_rows
from .policy import Admit, State, plan


class Mover:
    """One layer's planning and copies, in torch. It reads the state back, so it is for a CPU."""

    def __init__(
        self,
        state: State,
        layer: int,
        expert_map: torch.Tensor | None,
        host: list[torch.Tensor],
        pool: list[torch.Tensor],
    ) -> None:
        self.state, self.layer, self.expert_map, self.host, self.pool = state, layer, expert_map, host, pool

    def plan(self, ids: torch.Tensor, admit: Admit, prefetched: bool) -> None:
        plan(
            self.state,
            self.layer,
            local_rows(ids, self.expert_map, len(self.state.needed)),
            admit,
            prefetched,
        )

    def admit(self) -> None:
        entries = self.state.entry_of[self.layer].tolist()
        for row in self.state.jobs[1 : 1 + int(self.state.jobs[0])].tolist():
            for host, pool in zip(self.host, self.pool, strict=True):
                pool[entries[row], : host.shape[1]] = host[row]

    def stage(self, staging: list[torch.Tensor], everything: bool) -> None:
        for row, (entry, needed) in enumerate(
            zip(self.state.entry_of[self.layer].tolist(), self.state.needed.tolist(), strict=True)
        ):
            if everything or needed:
                for host, pool, target in zip(self.host, self.pool, staging, strict=True):
                    target[row, : host.shape[1]] = host[row] if entry < 0 else pool[entry, : host.shape[1]]
