"""The card's side of the mailbox: one launch posts the misses, and one waits for their sum."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer
from triton.language.extra.hip import memrealtime

from ..backends.triton import launch as launch
from ..backends.triton.kernels.operands import Slots, to_local
from ..backends.triton.launch import Launch
from ..backends.triton.launches import empty_slots
from ..formats.device import INTERPRETED
from . import protocol
from .protocol import Contents

const = tl.constexpr
POSTED, LAYER, TOKENS, TOP_K, ANSWERED = map(
    const, (protocol.POSTED, protocol.LAYER, protocol.TOKENS, protocol.TOP_K, protocol.ANSWERED)
)
WAITING, AWAITED, OK = map(const, (protocol.WAITING, protocol.AWAITED, protocol.OK))
MOST_TOKENS, MAX_TOP_K = const(protocol.MOST_TOKENS), const(protocol.MAX_TOP_K)
# Ticks in a second. The interpreter has no clock, so its ticks are polls.
CLOCKS = {"cdna": 10**8, "rdna": 10**8, "nvidia": 10**9, "polls": 10**4}


@triton.jit(do_not_specialize=["tokens", "layer"])
def post(
    box: Contents,
    status: tl.tensor,
    slots: Slots,
    on_card: tl.tensor,
    x: tl.tensor,
    x_strides: tl.tuple,
    tokens: int,
    layer: int,
    HIDDEN: tl.constexpr,
    ROOM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One wave, so that one fence covers all that it has written."""
    token, choice = tl.arange(0, MOST_TOKENS)[:, None], tl.arange(0, slots.CHOICES)[None, :]
    real = (token < tokens) & (choice < slots.TOP_K)
    ids = tl.load(slots.ids + token * slots.id_strides[0] + choice * slots.id_strides[1], real, -1)
    rows = to_local(slots, ids)
    missed = tl.load(slots.entries + rows, rows >= 0, 0) < 0
    tl.store(on_card + token * slots.TOP_K + choice, tl.where(missed, -1, ids), real)
    if (tl.max(missed.to(tl.int32)) == 0) | (tl.load(status + OK) == 0):
        tl.store(status + WAITING, 0)
    else:
        number = tl.load(box.header + POSTED, cache_modifier=".cv") + 1
        weights = tl.load(
            slots.weights + token * slots.weight_strides[0] + choice * slots.weight_strides[1], real
        )
        tl.store(box.rows + token * MAX_TOP_K + choice, tl.where(missed, rows, -1), real)
        tl.store(box.weights + token * MAX_TOP_K + choice, weights.to(tl.float32), real)
        for each in range(tokens):
            for first in range(0, HIDDEN, BLOCK):
                column = first + tl.arange(0, BLOCK)
                values = tl.load(x + each * x_strides[0] + column * x_strides[1], column < HIDDEN)
                tl.store(box.x + each * ROOM + column, values.to(tl.float32), column < HIDDEN)
        tl.store(box.header + LAYER, layer)
        tl.store(box.header + TOKENS, tokens)
        tl.store(box.header + TOP_K, slots.TOP_K)
        tl.store(status + AWAITED, number)
        # The fence. An atomic on the card's own memory needs no support from the link.
        tl.atomic_xchg(status + WAITING, 1, sem="acq_rel", scope="sys")
        tl.store(box.header + POSTED, number)


@triton.jit
def _now(polls: tl.tensor, CLOCK: tl.constexpr) -> tl.tensor:
    """Read a clock that runs at a fixed rate. The shaders' own may crawl under one wave."""
    if CLOCK == "cdna":
        # Triton's memrealtime() waits on the wrong counter there, and so returns a register's old value.
        return tl.inline_asm_elementwise(
            "s_memrealtime $0\ns_waitcnt lgkmcnt(0)", "=s", [], tl.int64, is_pure=False, pack=1
        )
    elif CLOCK == "rdna":
        return memrealtime()
    elif CLOCK == "nvidia":
        return globaltimer()
    else:
        return polls.to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def collect(
    box: Contents,
    status: tl.tensor,
    out: tl.tensor,
    count: int,
    TICKS: tl.constexpr,
    CLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    waiting, ok, awaited = (
        tl.load(status + WAITING) != 0,
        tl.load(status + OK) != 0,
        tl.load(status + AWAITED),
    )
    if waiting:
        polls = tl.zeros((), tl.int32)
        end, in_time, answered = _now(polls, CLOCK) + TICKS, polls == 0, polls != 0
        while in_time & ~answered:
            # For AMD, Triton lifts a volatile load out of the loop. This stays in, as a load.
            answered = tl.atomic_add(box.header + ANSWERED, 0, sem="acquire", scope="sys") == awaited
            polls += 1
            in_time = _now(polls, CLOCK) < end
        ok = answered
        tl.store(status + OK, ok.to(tl.int32))
    if waiting | ~ok:
        for first in range(0, count, BLOCK):
            at = first + tl.arange(0, BLOCK)
            total = tl.load(out + at, at < count) + tl.load(box.sums + at, at < count, cache_modifier=".cv")
            tl.store(out + at, tl.where(ok, total, float("nan")), at < count)


def posting(
    box: Contents,
    status: torch.Tensor,
    layer: int,
    entries: torch.Tensor,
    expert_map: torch.Tensor | None,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
) -> Launch:
    slots = empty_slots(ids.shape[1], len(entries), expert_map, entries)._replace(
        ids=ids, id_strides=ids.stride(), weights=weights, weight_strides=weights.stride()
    )
    arguments = dict(box=box, status=status, slots=slots, on_card=ids.new_empty(ids.shape), layer=layer)
    arguments.update(x=x, x_strides=x.stride(), tokens=len(x), HIDDEN=x.shape[1], ROOM=box.x.shape[1])
    return Launch(post, (1,), dict(arguments, BLOCK=1024, num_warps=1))


def _clock() -> str:
    """Name the clock of the card that Triton compiles for."""
    if INTERPRETED:
        return "polls"
    target = triton.runtime.driver.active.get_current_target()
    if target.backend != "hip":
        return "nvidia"
    return "cdna" if target.arch.startswith("gfx9") else "rdna"


def collecting(box: Contents, status: torch.Tensor, out: torch.Tensor, seconds: float) -> Launch:
    """One wave: several would read the clock apart, and might not leave the loop together."""
    clock = _clock()
    arguments = dict(box=box, status=status, out=out, count=out.numel(), CLOCK=clock, num_warps=1)
    return Launch(collect, (1,), dict(arguments, TICKS=int(seconds * CLOCKS[clock]), BLOCK=2048))
