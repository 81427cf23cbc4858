"""The `torch` backend on a CPU, where reading the ids costs nothing: visit only the chosen experts."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._formats.base import Weight
from .._formats.dense import DenseWeight
from .activation import activate
from .spec import Experts

# Experts share their element-wise steps until their rows hold this many values, which still stay in cache.
BATCH_VALUES = 1 << 17
# A matmul call costs about as much as this many rows, so neighbours with few rows share one, padded.
PADDING_ROWS, FEW_ROWS = 4, 12
_onednn_switch = threading.Lock()


class Run(NamedTuple):
    """Neighbouring experts, each with this many rows."""

    first: int
    experts: int
    rows: int


def run_on_cpu(x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    up, down, activation, idle = experts._up, experts._down, experts._activation, ids.numel()
    slots = defaultdict(list)
    for slot, expert in enumerate(experts._local(ids).flatten().tolist()):
        slots[expert].append(slot)
    slots.pop(-1, None)
    # bmm would copy any other table.
    mergeable = all(isinstance(each, DenseWeight) and each.data.is_contiguous() for each in (up, down))

    out = torch.zeros(len(x) + 1, x.shape[1])  # padding lands in the extra row
    for batch in _batches(_runs(slots, mergeable), BATCH_VALUES // x.shape[1]):
        padded: list[int] = []
        for first, count, height in batch:
            for expert in range(first, first + count):
                padded += slots[expert] + [idle] * (height - len(slots[expert]))
        target = torch.tensor(padded)
        source = target.clamp(max=idle - 1)
        rows, share = x.index_select(0, source // ids.shape[1]), weights.take(source)[:, None].float()
        if experts.weight_on_input:
            rows = (rows * share).to(x.dtype)
        rows = activate(_project(rows, up, experts.gate_up_bias, batch), activation)
        rows = _project(rows, down, experts.down_bias, batch).float()
        out.index_add_(0, target // ids.shape[1], rows if experts.weight_on_input else rows.mul_(share))
    return out[:-1].to(x.dtype)


def _runs(slots: dict[int, list[int]], mergeable: bool) -> list[Run]:
    runs, real = [Run(0, 0, 0)], 0
    for expert in sorted(slots):
        (first, count, height), mine = runs[-1], len(slots[expert])
        longer, real = Run(first, count + 1, max(height, mine)), real + mine
        cheap = 1 < longer.rows <= FEW_ROWS and (longer.rows - PADDING_ROWS) * longer.experts <= real
        if mergeable and expert == first + count and cheap:
            runs[-1] = longer
        else:
            runs.append(Run(expert, 1, mine))
            real = mine
    return [run for run in runs if run.experts]


def _batches(runs: list[Run], enough_rows: int) -> Iterator[list[Run]]:
    batch, rows = [], 0
    for run in runs:
        batch.append(run)
        rows += run.experts * run.rows
        if rows >= enough_rows or run is runs[-1]:
            yield batch
            batch, rows = [], 0


def _project(rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, runs: list[Run]) -> torch.Tensor:
    out, sizes = rows.new_empty(len(rows), weight._shape[1]), [run.experts * run.rows for run in runs]
    for (first, count, height), source, target in zip(runs, rows.split(sizes), out.split(sizes), strict=True):
        if count > 1:
            table, target = weight.data[first : first + count], target.view(count, height, -1)
            torch.bmm(source.view(count, height, -1), table.mT, out=target)
        else:
            with _without_onednn() if height == 1 else contextlib.nullcontext():
                torch.mm(source, weight._decode(first, rows.dtype).T, out=target)
        if bias is not None:
            target.view(count, height, -1).add_(bias[first : first + count, None])
    return out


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
