"""The `torch` backend on a CPU, where reading the ids costs nothing: visit only the chosen experts."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ...formats import Weight
from ...spec import Experts
from .activation import activate

# Experts share their element-wise steps until their rows hold this many values, which still stay in cache.
BATCH_VALUES = 1 << 19
# A matmul call costs about as much as this many rows, so neighbours of like height share one, padded.
PADDING_ROWS = 4
_onednn_switch = threading.Lock()


class Run(NamedTuple):
    """Neighbouring experts, each with this many rows."""

    first: int
    experts: int
    rows: int


@torch.no_grad()
def run_on_cpu(experts: Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    if x.dtype == torch.float16:
        # One expert's output may pass fp16's range, where its weighted share does not.
        return run_on_cpu(experts, x.float(), weights, ids).half()
    (up, down), local = experts.matrices, experts.local(ids)
    slots = defaultdict(list)
    for slot, expert in enumerate(local.flatten().tolist()):
        slots[expert].append(slot)
    slots.pop(-1, None)
    # bmm would copy any other table.
    mergeable = all(
        each.format.is_dense and each.data.is_contiguous() and each.data.dtype == x.dtype
        for each in (up, down)
    )
    runs = _runs(slots, mergeable)

    order: list[int] = []
    padding = ids.numel()
    for first, count, height in runs:
        for expert in range(first, first + count):
            order += slots[expert] + [padding] * (height - len(slots[expert]))
    ordered, start = torch.tensor(order, dtype=torch.int64, device=x.device), 0
    results = x.new_empty(len(order) + 1, x.shape[1])
    results[-1] = 0  # for the slots that have no expert here

    for batch, height in _batches(runs, BATCH_VALUES // x.shape[1]):
        source = ordered[start : start + height].clamp(max=padding - 1)
        rows = x.index_select(0, source // ids.shape[1])
        if experts.weight_on_input:
            rows = (rows * weights.take(source)[:, None].float()).to(x.dtype)
        projected = x.new_empty(height, up.shape[1])
        _project(rows, up, experts.gate_up_bias, batch, projected)
        rows = activate(projected, experts.nonlinearity)
        _project(rows, down, experts.down_bias, batch, results[start : start + height])
        start += height

    row_of_slot = ordered.new_full((padding + 1,), len(order))
    row_of_slot.scatter_(0, ordered, torch.arange(len(order), device=x.device))
    # One pass gathers, weighs and sums in fp32.
    shares = None if experts.weight_on_input else weights.to(x.dtype).masked_fill(local < 0, 0)
    return F.embedding_bag(row_of_slot[:-1].view(ids.shape), results, mode="sum", per_sample_weights=shares)


def _runs(slots: dict[int, list[int]], mergeable: bool) -> list[Run]:
    runs, real = [Run(0, 0, 0)], 0
    for expert in sorted(slots):
        (first, count, height), mine = runs[-1], len(slots[expert])
        longer, real = Run(first, count + 1, max(height, mine)), real + mine
        cheap = longer.rows > 1 and (longer.rows - PADDING_ROWS) * longer.experts <= real
        if mergeable and expert == first + count and cheap:
            runs[-1] = longer
        else:
            runs.append(Run(expert, 1, mine))
            real = mine
    return [run for run in runs if run.experts]


def _batches(runs: list[Run], enough_rows: int) -> Iterator[tuple[list[Run], int]]:
    batch, rows = [], 0
    for run in runs:
        batch.append(run)
        rows += run.experts * run.rows
        if rows >= enough_rows or run is runs[-1]:
            yield batch, rows
            batch, rows = [], 0


def _project(
    rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, runs: list[Run], out: torch.Tensor
) -> None:
    sizes = [run.experts * run.rows for run in runs]
    for (first, count, height), source, target in zip(runs, rows.split(sizes), out.split(sizes), strict=True):
        if count > 1:
            table, target = weight.data[first : first + count], target.view(count, height, -1)
            torch.bmm(source.view(count, height, -1), table.mT, out=target)
        else:
            with _without_onednn() if height == 1 else contextlib.nullcontext():
                torch.mm(source, weight.decode(first, rows.dtype).T, out=target)
        if bias is not None:
            target.view(count, height, -1).add_(bias[first : first + count, None])


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """For one row, torch's own kernel streams the matrix, where oneDNN would repack it first."""
    with _onednn_switch:
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            yield
        finally:
            torch._C._set_mkldnn_enabled(enabled)
