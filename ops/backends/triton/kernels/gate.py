"""The gate's GEMM, the router and the schedule, in one launch.

The grid is (tiles of the gate's rows, blocks of tokens). Each program stores its logits and counts itself
done. The one that finds itself last in its block routes those tokens, and the last of those builds the
schedule. So no program waits for another, and which one comes last changes no result.

`arrivals` has a count for the batch, then one for each block. Whoever is last puts the count back to zero,
so a graph can replay the launch.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ....formats.device import INTERPRETED
from .numerics import narrow
from .operands import Rows, Slots
from .router import Logits, Rule, choose
from .schedule import Schedule, schedule_block


class Gates(NamedTuple):
    """The gate's contiguous rows, and the shared expert's own gate. Either may be None."""

    weight: torch.Tensor | None  # [ROWS, H]
    stride: int
    bias: torch.Tensor | None
    shared: torch.Tensor | None  # [1, H]
    shares: torch.Tensor | None  # [tokens], for the sigmoid of the shared gate
    ROWS: tl.constexpr


@triton.jit
def _products(x: Rows, token: tl.tensor, rows: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """Multiply tokens [T] by the weight rows that `rows` [R] points to, and return fp32 [T, R]."""
    # Both loads have the product's shape, so that neither passes through shared memory.
    within = tl.arange(0, BLOCK_K)[None, None, :]
    inputs = x.data + token[:, None, None] * x.strides[0] + within.to(tl.int64) * x.strides[1]
    inputs, weights = tl.broadcast(inputs, rows[None, :, None] + within)
    total = tl.zeros(inputs.shape, tl.float32)
    for _ in tl.range(x.COLUMNS // BLOCK_K, loop_unroll_factor=4):  # so that several loads are in flight
        total += tl.load(inputs).to(tl.float32) * tl.load(weights).to(tl.float32)
        inputs += BLOCK_K * x.strides[1]
        weights += BLOCK_K
    if x.COLUMNS % BLOCK_K != 0:
        inside = within < x.COLUMNS % BLOCK_K
        total += tl.load(inputs, inside, 0.0).to(tl.float32) * tl.load(weights, inside, 0.0).to(tl.float32)
    return tl.sum(total, 2)


@triton.jit
def _store_logits(
    x: Rows,
    gates: Gates,
    logits: Logits,
    token: tl.tensor,
    tokens: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    real_row = tl.minimum(row, gates.ROWS - 1)
    values = _products(x, tl.minimum(token, tokens - 1), gates.weight + real_row * gates.stride, BLOCK_K)
    if gates.bias is not None:
        values += tl.load(gates.bias + real_row).to(tl.float32)[None, :]
    at = logits.data + token[:, None] * logits.strides[0] + row[None, :]
    real = (token < tokens)[:, None] & (row < gates.ROWS)[None, :]
    tl.store(at, narrow(values, logits.data.dtype.element_ty), real)


@triton.jit
def _store_shares(x: Rows, gates: Gates, token: tl.tensor, tokens: int, BLOCK_K: tl.constexpr) -> None:
    logit = _products(x, tl.minimum(token, tokens - 1), gates.shared + tl.arange(0, 1), BLOCK_K)
    tl.store(gates.shares + token[:, None], 1.0 / (1.0 + tl.exp(-logit)), (token < tokens)[:, None])


@triton.jit
def _arrives_last(count: tl.tensor, programs: tl.tensor, AWAIT_STORES: tl.constexpr) -> tl.tensor:
    """Count this program as done. If it is the last, all that the others have stored can now be read."""
    last = programs == 1
    # One lane does the atomic, so the barriers extend its release and its acquire to the whole program.
    # On AMD a wave may pass a barrier with its stores still on their way, so it first waits for them.
    if not INTERPRETED and AWAIT_STORES != "":
        tl.inline_asm_elementwise(AWAIT_STORES, "=s,~{memory}", [], tl.int32, is_pure=False, pack=1)
    tl.debug_barrier()
    if programs > 1:
        last = tl.atomic_add(count, 1, sem="acq_rel", scope="gpu") == programs - 1
        tl.store(count, 0, last)
    tl.debug_barrier()
    return last


@triton.jit(do_not_specialize=["tokens", "padding_stride"], do_not_specialize_on_alignment=["padding"])
def gate_and_route(
    x: Rows,
    gates: Gates,
    arrivals: tl.tensor,
    logits: Logits,
    rule: Rule,
    padding: tl.tensor,
    padding_stride: int,
    weights: tl.tensor,
    ids: tl.tensor,
    tokens: int,
    slots: Slots,
    into: Schedule,
    BINS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    AWAIT_STORES: tl.constexpr,
) -> None:
    """Multiply the gates. The last program to finish then routes the tokens.

    `slots` and `into` are empty tuples if no GEMM needs a schedule.
    """
    block = tl.program_id(1)
    token = block.to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    ROW_TILES: tl.constexpr = (gates.ROWS + BLOCK_ROWS - 1) // BLOCK_ROWS
    if gates.weight is not None:  # noqa: SIM102
        if tl.program_id(0) < ROW_TILES:
            _store_logits(x, gates, logits, token, tokens, BLOCK_ROWS, BLOCK_K)
    if gates.shared is not None:  # noqa: SIM102
        if tl.program_id(0) == ROW_TILES:
            _store_shares(x, gates, token, tokens, BLOCK_K)

    if _arrives_last(arrivals + 1 + block, tl.num_programs(0), AWAIT_STORES):
        choose(logits, rule, padding, padding_stride, weights, ids, tokens, block, BLOCK_TOKENS)
        if len(into) > 0:  # noqa: SIM102
            if _arrives_last(arrivals, tl.num_programs(1), AWAIT_STORES):
                schedule_block(slots, tokens, into, None, tl.zeros((), tl.int32), BINS, BLOCK)
