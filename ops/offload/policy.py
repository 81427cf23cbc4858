"""Which experts hold entries.

A miss takes the entry of the expert whose next use is expected furthest ahead: the layers until its own runs
again, and a whole pass for each time that it is likely to be passed over. Its chance of being chosen is a
decaying average of its use, with some more weight on the last call. All of it is in integers, so that the
kernel and this form agree exactly.
"""

import enum
from typing import Any, NamedTuple

import torch

CERTAIN = 1 << 16  # a chance of 1
MEMORY = 32  # calls of a layer, over which a use fades to 1 / e
LAST_CALL = 8  # it alone is one in this many parts of the chance
FREE = 1 << 30  # the wait of an empty entry


class Admit(enum.IntEnum):
    NOTHING = 0
    EVERY_MISS = 1
    # The miss with the highest score, if that is 1.5 times its victim's. The CPU computes the others.
    ONE = 2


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


def plan(state: State, layer: int, rows: torch.Tensor, admit: Admit, prefetched: bool) -> None:
    """`rows` is `Experts.local` of the call's ids."""
    (layers, experts), entry_of = state.entry_of.shape, state.entry_of[layer]
    state.needed.zero_()[rows[rows >= 0]] = 1
    missing = (state.needed.bool() & (entry_of < 0)).nonzero()[:, 0]
    copied = int((entry_of < 0).sum()) if prefetched else len(missing) * (admit != Admit.ONE)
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
    if admit == Admit.ONE and len(victims):
        missing, victim = missing[state.score[layer, missing].argmax()][None], victims[0]
        worth_it = owner[victim] < 0 or 2 * state.score[layer, missing] >= 3 * score[victim]
        victims = victims[: int(worth_it)]
        state.counts[2] += len(victims)
    missing, evicted = missing[: len(victims)], owner[victims]
    state.entry_of.view(-1)[evicted[evicted >= 0]] = -1
    entry_of[missing], state.owner[victims] = victims.int(), (layer * experts + missing).int()
    state.jobs[0], state.jobs[1 : 1 + len(missing)] = len(missing), missing
