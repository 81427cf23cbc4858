"""The fused router. A program holds its tokens' scores in registers as [tokens, groups * group size]."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....formats.device import Pointer
from ....spec import RENORMALIZING_FLOOR
from .sorting import largest

FLOOR = tl.constexpr(RENORMALIZING_FLOOR)
LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


class Logits(NamedTuple):
    """These are the router's inputs: logits [tokens, E], and a selection bias [E] or None."""

    data: Pointer
    strides: tuple[int, ...]
    bias: Pointer  # steers the choice only
    bias_stride: int


class Rule(NamedTuple):
    """A rule holds the fields of `Routing` and `SharedSlots`, as a kernel's constants."""

    SCORING: str
    RENORMALIZE: bool
    SCALE: float
    TOP_K: int
    GROUPS: int
    GROUP_SIZE: int
    TOP_GROUPS: int
    SHARED: int
    SHARED_WEIGHT: float | None
    RANK: int
    RANKS: int
    # A token's slots, the groups and a group's size, each rounded up to a power of two.
    CHOICES: int
    BLOCK_GROUPS: int
    BLOCK_SIZE: int


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    """Turn NaN into zero, and infinities into the largest finite values."""
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST), LARGEST), 0.0)


@triton.jit
def _score(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    """Turn each row of logits into finite scores."""
    if SCORING == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = powers / tl.sum(powers, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-logits))
    else:  # sqrtsoftplus
        # log(1 + t) loses a small t to rounding; its series does not.
        t = tl.exp(-tl.abs(logits))
        series = t * (1.0 - t * (0.5 - t * (1.0 / 3.0 - t * 0.25)))
        log1p = tl.where(t < 0.03, series, tl.log(1.0 + t))
        scores = tl.sqrt(tl.where(logits < 0.0, 0.0, logits) + log1p)
    return _finite(scores)


@triton.jit
def _first_best(keys: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the lowest `index` at which the keys are largest, along an axis that it keeps."""
    best = tl.max(keys, AXIS, keep_dims=True)
    return tl.min(tl.where(keys == best, index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _drop_groups(groups: tl.tensor, TOP_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr) -> tl.tensor:
    """Set the keys, [tokens, groups, size], of all but each token's best groups to -inf.

    A group ranks by its best key, or by the sum of its best two.
    """
    ranks = tl.max(groups, 2)
    if BY_BEST_TWO:
        member = tl.arange(0, groups.shape[2])[None, None, :]
        others = tl.where(member == _first_best(groups, member, 2), -float("inf"), groups)
        # Clamped, so that a real group always outranks padding.
        ranks = tl.where(ranks >= -LARGEST, _finite(ranks + tl.max(others, 2)), ranks)
    # All pairs at once is quicker than one reduction per kept group, while the pairs are few.
    group = tl.arange(0, groups.shape[1])[None, :]
    if groups.shape[1] <= 16:
        mine = ranks[:, :, None]
        theirs = ranks[:, None, :]
        wins_a_tie = group[:, None, :] < group[:, :, None]
        ahead = (theirs > mine) | ((theirs == mine) & wins_a_tie)
        kept = tl.sum(ahead.to(tl.int32), 2) < TOP_GROUPS
    else:
        for _ in range(TOP_GROUPS):
            ranks = tl.where(group == _first_best(ranks, group, 1), -float("inf"), ranks)
        kept = ranks == -float("inf")
    return tl.where(kept[:, :, None], groups, -float("inf"))


@triton.jit
def _best_lanes(keys: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return the lanes of each row's COUNT largest keys, best first. Ties go to the lower lane."""
    # One sort does it, over integers whose high half orders as the key does, and whose low half is the lane.
    bits = keys.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    lane = tl.arange(0, keys.shape[1])[None, :]
    best = largest((ordered.to(tl.int64) << 32) | (0xFFFF - lane), COUNT)
    return 0xFFFF - (best & 0xFFFF).to(tl.int32)


@triton.jit
def _expert_at(rule: Rule, lane: tl.tensor) -> tl.tensor:
    """Return a lane's expert. The two differ where groups are padded to a power of two."""
    return lane // rule.BLOCK_SIZE * rule.GROUP_SIZE + lane % rule.BLOCK_SIZE


@triton.jit
def _with_shared_slots(
    logits: Logits,
    rule: Rule,
    row: tl.tensor,
    token: tl.tensor,
    slot: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
) -> tl.tuple:
    """Put the shared experts' ids and weights in the slots after the routed ones.

    `row` points at each token's logits. A token whose turn is on another rank gets -1.
    """
    shared_id = slot + rule.GROUPS * rule.GROUP_SIZE - rule.TOP_K
    routed = slot < rule.TOP_K
    on_this_rank = token % rule.RANKS == rule.RANK
    chosen = tl.where(routed, chosen, tl.where(on_this_rank, shared_id, -1))
    if rule.SHARED_WEIGHT is None:
        at = row + shared_id.to(tl.int64) * logits.strides[1]
        gates = tl.load(at, ~routed & (slot < rule.TOP_K + rule.SHARED), 0.0)
        shares = tl.where(routed, shares, 1.0 / (1.0 + tl.exp(-gates.to(tl.float32))))
    else:
        shares = tl.where(routed, shares, rule.SHARED_WEIGHT)
    return chosen, shares


@triton.jit
def choose(
    logits: Logits,
    rule: Rule,
    padding: tl.tensor,
    padding_stride: int,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    block: tl.tensor,
    BLOCK_TOKENS: tl.constexpr,
) -> tl.tensor:
    """Route one block of tokens, and store their weights and ids.

    Returns the ids, with -1 past the batch's end and past a token's slots.
    """
    LANES: tl.constexpr = rule.BLOCK_GROUPS * rule.BLOCK_SIZE
    token = (block.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    lane = tl.arange(0, LANES)[None, :]
    real = (lane // rule.BLOCK_SIZE < rule.GROUPS) & (lane % rule.BLOCK_SIZE < rule.GROUP_SIZE)
    expert = _expert_at(rule, lane)

    # The scores become the weights, but it is the keys that choose.
    row = logits.data + tl.minimum(token, tokens - 1) * logits.strides[0]
    values = tl.load(row + expert.to(tl.int64) * logits.strides[1], real).to(tl.float32)
    scores = _score(tl.where(real, values, -float("inf")), rule.SCORING)
    keys = scores
    if logits.bias is not None:
        bias = tl.load(logits.bias + expert * logits.bias_stride, real).to(tl.float32)
        keys = _finite(scores + bias)
    keys = tl.where(real, keys, -float("inf"))
    if rule.TOP_GROUPS < rule.GROUPS:
        groups = tl.reshape(keys, (BLOCK_TOKENS, rule.BLOCK_GROUPS, rule.BLOCK_SIZE))
        BY_BEST_TWO: tl.constexpr = logits.bias is not None and rule.GROUP_SIZE > 1
        groups = _drop_groups(groups, rule.TOP_GROUPS, BY_BEST_TWO)
        keys = tl.reshape(groups, (BLOCK_TOKENS, LANES))

    slot = tl.arange(0, rule.CHOICES)[None, :]
    best = _best_lanes(keys, rule.CHOICES)
    chosen = _expert_at(rule, best)
    shares = tl.where(slot < rule.TOP_K, tl.gather(scores, best, 1), 0.0)
    if rule.RENORMALIZE:
        shares = shares / (tl.sum(shares, 1, keep_dims=True) + FLOOR)
    shares *= rule.SCALE

    SLOTS: tl.constexpr = rule.TOP_K + rule.SHARED
    if rule.SHARED > 0:
        chosen, shares = _with_shared_slots(logits, rule, row, token, slot, chosen, shares)
    # `padding` marks the tokens that choose no expert. A stride of 0 stands for no such mask.
    idle = tl.load(padding + token * padding_stride, (token < tokens) & (padding_stride != 0), 0)

    live = (token < tokens) & (slot < SLOTS)
    chosen = tl.where(live & (idle == 0), chosen, -1)
    tl.store(weights + token * SLOTS + slot, shares, live)
    tl.store(ids + token * SLOTS + slot, chosen, live)
    return chosen


@triton.jit(do_not_specialize=["tokens", "padding_stride"], do_not_specialize_on_alignment=["padding"])
def router(
    logits: Logits,
    rule: Rule,
    padding: tl.tensor,
    padding_stride: int,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    """Route a batch, with one program for each block of tokens."""
    choose(logits, rule, padding, padding_stride, weights, ids, tokens, tl.program_id(0), BLOCK_TOKENS)
