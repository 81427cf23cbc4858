"""Which experts hold entries.

A miss takes the entry of the expert whose next use is expected furthest ahead: the layers until its own runs
again, and a whole pass for each time that it is likely to be passed over. Its chance of being chosen is a
decaying average of its use, with some more weight on the last call. All of it is in integers, so that the
kernel and this form agree exactly.
"""

import enum
from typing import NamedTuple

import torch

CERTAIN = 1 << 16  # a chance of 1
MEMORY = 32  # calls of a layer, over which a use fades to 1 / e
LAST_CALL = 8  # the last call alone makes up one in this many parts of the chance
FREE = 1 << 30  # the wait of an empty entry, which is therefore taken first


class Admit(enum.IntEnum):
    """This says which of a call's misses are given entries."""

    NOTHING = 0
    EVERY_MISS = 1
    # The miss with the highest score, if that is 1.5 times its victim's. The CPU computes the others.
    ONE = 2


class State(NamedTuple):
    """This is the policy's memory, for the layers that share some entries.

    An entry is room for one expert on the device. Experts are numbered layer * E + row.
    """

    entry_of: torch.Tensor  # [layers, E]: each expert's entry, or -1
    owner: torch.Tensor  # [entries]: each entry's expert, or -1
    # [layers, E]: the decaying average of each expert's use. Its lowest bit is its use by the last call.
    score: torch.Tensor
    needed: torch.Tensor  # [E]: 1 for each expert that the current call needs
    jobs: torch.Tensor  # a count, then the rows that the current call admitted, which are still to be copied
    counts: torch.Tensor  # hits, misses, and experts copied from the host

    @classmethod
    def empty(cls, layers: int, experts: int, entries: int, device: torch.device) -> "State":
        """Allocate the state of a pool that holds nothing."""

        def zeros(*size: int) -> torch.Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        state = cls(
            entry_of=zeros(layers, experts),
            owner=zeros(entries),
            score=zeros(layers, experts),
            needed=zeros(experts),
            jobs=zeros(1 + experts),
            counts=torch.zeros(3, dtype=torch.int64, device=device),
        )
        state.clear()
        return state

    def clear(self) -> None:
        """Empty every entry and forget the scores. The counts stay."""
        self.entry_of.fill_(-1)
        self.owner.fill_(-1)
        self.score.zero_()


def plan(state: State, layer: int, rows: torch.Tensor, admit: Admit, prefetched: bool) -> None:
    """Count a call's hits and misses, and give entries to the misses that `admit` allows.

    `rows` is `Experts.local` of the call's ids. Nothing is copied yet: `state.jobs` lists what must be.
    """
    state.needed.zero_()
    state.needed[rows[rows >= 0]] = 1
    absent = state.entry_of[layer] < 0
    missing = (state.needed.bool() & absent).nonzero()[:, 0]
    if prefetched:
        copied = int(absent.sum())
    elif admit == Admit.ONE:
        copied = 0  # that one is counted if it is admitted
    else:
        copied = len(missing)
    hits = int(state.needed.sum()) - len(missing)
    state.counts.add_(torch.tensor([hits, len(missing), copied], device=rows.device))
    if admit == Admit.NOTHING:
        return
    score = state.score[layer]
    averaged = score - score // MEMORY + state.needed * (CERTAIN // MEMORY)
    score.copy_((averaged & ~1) | state.needed)
    _admit(state, layer, missing, admit)


def _waits(state: State, layer: int) -> torch.Tensor:
    """Return, for each entry, the layers expected to run before its next use, or -1 if it is in use now."""
    layers, experts = state.entry_of.shape
    owner = state.owner.long()
    owners_layer = owner // experts
    score = state.score.flatten()[owner]
    used_last = score & 1
    chance = score - score // LAST_CALL + used_last * (CERTAIN // LAST_CALL)
    until_its_turn = (owners_layer + layers - layer - 1) % layers
    wait = until_its_turn + layers * CERTAIN // (chance + 1)
    in_use = (owners_layer == layer) & (used_last == 1)
    wait = torch.where(in_use, -1, wait)
    return torch.where(owner < 0, FREE, wait)


def _admit(state: State, layer: int, missing: torch.Tensor, admit: Admit) -> None:
    """Give the entries with the longest waits to the rows in `missing`, as far as they go."""
    wait = _waits(state, layer)
    count = min(len(missing), int((wait >= 0).sum()))
    victims = wait.sort(descending=True, stable=True).indices[:count]
    evicted = state.owner[victims].long()
    if admit == Admit.ONE and count:
        best = missing[state.score[layer, missing].argmax()]
        missing = best[None]
        is_free = evicted[0] < 0
        worth_it = is_free or 2 * state.score[layer, best] >= 3 * state.score.flatten()[evicted[0]]
        count = 1 if worth_it else 0
        state.counts[2] += count
    admitted = missing[:count]
    victims = victims[:count]
    evicted = evicted[:count]
    experts = state.entry_of.shape[1]
    state.entry_of.view(-1)[evicted[evicted >= 0]] = -1
    state.entry_of[layer, admitted] = victims.int()
    state.owner[victims] = (layer * experts + admitted).int()
    state.jobs[0] = count
    state.jobs[1 : 1 + count] = admitted
