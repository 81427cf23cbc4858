"""The fused router. A program holds its tokens' scores in registers as [tokens, groups * group size]."""

import torch
import triton
import triton.language as tl

LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _finite(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, tl.minimum(tl.maximum(x, -LARGEST), LARGEST), 0.0)


@triton.jit
def _score(logits: tl.tensor, SCORING: tl.constexpr) -> tl.tensor:
    if SCORING == "softmax":
        powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores = powers / tl.sum(powers, 1, keep_dims=True)
    elif SCORING == "sigmoid":
        scores = 1.0 / (1.0 + tl.exp(-logits))
    else:
        # log(1 + t) loses a small t to rounding; its series does not.
        t = tl.exp(-tl.abs(logits))
        log1p = tl.where(t < 0.03, t * (1.0 - t * (0.5 - t * (1.0 / 3.0 - t * 0.25))), tl.log(1.0 + t))
        scores = tl.sqrt(tl.where(logits < 0.0, 0.0, logits) + log1p)
    return _finite(scores)


@triton.jit
def _first_best(keys: tl.tensor, index: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    best = tl.max(keys, AXIS, keep_dims=True)
    return tl.min(tl.where(keys == best, index, 1 << 30), AXIS, keep_dims=True)


@triton.jit
def _drop_groups(groups: tl.tensor, TOP_GROUPS: tl.constexpr, BY_BEST_TWO: tl.constexpr) -> tl.tensor:
    ranks = tl.max(groups, 2)
    if BY_BEST_TWO:
        member = tl.arange(0, groups.shape[2])[None, None, :]
        others = tl.where(member == _first_best(groups, member, 2), -float("inf"), groups)
        # Clamped, so that a real group always outranks padding.
        ranks = tl.where(ranks >= -LARGEST, _finite(ranks + tl.max(others, 2)), ranks)
    # All pairs at once is quicker than one reduction per kept group, while the pairs are few.
    group = tl.arange(0, groups.shape[1])[None, :]
    if groups.shape[1] <= 16:
        mine, theirs = ranks[:, :, None], ranks[:, None, :]
        ahead = (theirs > mine) | ((theirs == mine) & (group[:, None, :] < group[:, :, None]))
        kept = tl.sum(ahead.to(tl.int32), 2) < TOP_GROUPS
    else:
        for _ in range(TOP_GROUPS):
            ranks = tl.where(group == _first_best(ranks, group, 1), -float("inf"), ranks)
        kept = ranks == -float("inf")
    return tl.where(kept[:, :, None], groups, -float("inf"))


@triton.jit(do_not_specialize=["tokens", "padding_stride"], do_not_specialize_on_alignment=["padding"])
def router(
    logits: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    padding_stride: int,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    token_stride: int,
    expert_stride: int,
    bias_stride: int,
    scale: float,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SHARED: tl.constexpr,
    SHARED_WEIGHT: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    lane = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)[None, :]
    real = (lane // BLOCK_SIZE < GROUPS) & (lane % BLOCK_SIZE < GROUP_SIZE)
    expert = lane // BLOCK_SIZE * GROUP_SIZE + lane % BLOCK_SIZE

    row = logits + tl.minimum(token, tokens - 1) * token_stride
    values = tl.load(row + expert.to(tl.int64) * expert_stride, real).to(tl.float32)
    scores = _score(tl.where(real, values, -float("inf")), SCORING)
    keys = scores
    if bias is not None:
        keys = _finite(scores + tl.load(bias + expert * bias_stride, real).to(tl.float32))
    keys = tl.where(real, keys, -float("inf"))
    if TOP_GROUPS < GROUPS:
        groups = tl.reshape(keys, (BLOCK_TOKENS, BLOCK_GROUPS, BLOCK_SIZE))
        groups = _drop_groups(groups, TOP_GROUPS, bias is not None and GROUP_SIZE > 1)
        keys = tl.reshape(groups, (BLOCK_TOKENS, BLOCK_GROUPS * BLOCK_SIZE))

    slot = tl.arange(0, BLOCK_K)[None, :]
    chosen = tl.zeros((BLOCK_TOKENS, BLOCK_K), tl.int32)
    shares = tl.zeros((BLOCK_TOKENS, BLOCK_K), tl.float32)
    for step in range(TOP_K):
        best = _first_best(keys, lane, 1)
        share = tl.sum(tl.where(lane == best, scores, 0.0), 1, keep_dims=True)
        chosen = tl.where(slot == step, best // BLOCK_SIZE * GROUP_SIZE + best % BLOCK_SIZE, chosen)
        shares = tl.where(slot == step, share, shares)
        keys = tl.where(lane == best, -float("inf"), keys)
    if RENORMALIZE:
        total = tl.sum(shares, 1, keep_dims=True)
        shares = shares / tl.where(total > 0.0, total, 1.0)
    shares *= scale

    SLOTS: tl.constexpr = TOP_K + SHARED
    if SHARED > 0:
        place = GROUPS * GROUP_SIZE + slot - TOP_K
        chosen = tl.where(slot < TOP_K, chosen, tl.where(token % RANKS == RANK, place, -1))
        if SHARED_WEIGHT is None:
            gates = tl.load(row + place.to(tl.int64) * expert_stride, (slot >= TOP_K) & (slot < SLOTS), 0.0)
            shares = tl.where(slot < TOP_K, shares, 1.0 / (1.0 + tl.exp(-gates.to(tl.float32))))
        else:
            shares = tl.where(slot < TOP_K, shares, SHARED_WEIGHT)
    # A stride of 0 stands for no mask.
    idle = tl.load(padding + token * padding_stride, (token < tokens) & (padding_stride != 0), 0)

    live = (token < tokens) & (slot < SLOTS)
    tl.store(weights + token * SLOTS + slot, shares, live)
    tl.store(ids + token * SLOTS + slot, tl.where(idle != 0, -1, chosen), live)
