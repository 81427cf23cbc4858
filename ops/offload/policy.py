"""Which experts hold entries.

A miss takes the entry of the expert whose next use is expected furthest ahead: the layers until its own runs
again, and a whole pass for each time that it is likely to be passed over. Its chance of being chosen is a
decaying average of its use, with some more weight on the last call. All of it is in integers, so that the
kernel and this form agree exactly.
"""

from typing import Any, NamedTuple

import torch

from ..spec import local_rows

CERTAIN = 1 << 16  # a chance of 1
MEMORY = 32  # calls of a layer, over which a use fades to 1 / e
LAST_CALL = 8  # it alone is one in this many parts of the chance
FREE = 1 << 30  # the wait of an empty entry


class State(NamedTuple):
    """Of the layers that share some entries. Experts are numbered layer * E + row."""

    entry_of: Any  # [layers, E], or -1
    owner: Any  # [entries], or -1
    score: Any  # [layers, E]; the lowest bit is whether the layer's last call needed it
    needed: Any  # [E], by the current call
    jobs: Any  # a count, then the rows that the current call admitted
    counts: Any  # hits, misses, and experts copied from the host

    @classmethod
    def empty(cls, layers: int, experts: int, entries: int, device: torch.device) -> "State":
        sizes = (layers, experts), (entries,), (layers, experts), (experts,), (1 + experts,)
        tables = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        state = cls._make([*tables, torch.zeros(3, dtype=torch.int64, device=device)])
        state.clear()
        return state

    def clear(self) -> None:
        self.entry_of.fill_(-1)
        self.owner.fill_(-1)
        self.score.zero_()


def plan(state: State, layer: int, rows: torch.Tensor, admit: bool, prefetched: bool) -> None:
    """`rows` is `Experts.local` of the call's ids."""
    (layers, experts), entry_of = state.entry_of.shape, state.entry_of[layer]
    state.needed.zero_()[rows[rows >= 0]] = 1
    missing = (state.needed.bool() & (entry_of < 0)).nonzero()[:, 0]
    copied = int((entry_of < 0).sum()) if prefetched else len(missing)
    state.counts.add_(
        torch.tensor([int(state.needed.sum()) - len(missing), len(missing), copied], device=rows.device)
    )
    if not admit:
        return
    score = state.score[layer]
    score.copy_(((score - score // MEMORY + state.needed * (CERTAIN // MEMORY)) & ~1) | state.needed)

    owner = state.owner.long()
    score = state.score.flatten()[owner]
    chance = score - score // LAST_CALL + (score & 1) * (CERTAIN // LAST_CALL)
    wait = (owner // experts + layers - layer - 1) % layers + layers * CERTAIN // (chance + 1)
    wait = torch.where(owner < 0, FREE, torch.where((owner // experts == layer) & (score & 1 == 1), -1, wait))
    victims = wait.sort(descending=True, stable=True).indices[: min(len(missing), int((wait >= 0).sum()))]
    missing, evicted = missing[: len(victims)], owner[victims]
    state.entry_of.view(-1)[evicted[evicted >= 0]] = -1
    entry_of[missing], state.owner[victims] = victims.int(), (layer * experts + missing).int()
    state.jobs[0], state.jobs[1 : 1 + len(missing)] = len(missing), missing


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

    def plan(self, ids: torch.Tensor, admit: bool, prefetched: bool) -> None:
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
