"""The `torch` backend on a CPU, where reading the ids costs nothing: visit only the chosen experts."""

import contextlib
import itertools
import platform
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
EMULATES_BF16 = platform.machine() == "x86_64" and not torch.cpu._is_avx512_bf16_supported()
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
    if len(x) == 1 and not experts.weight_on_input:
        return _one_token(experts, x[0], weights, ids[0].tolist())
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
    # Emulated bf16 pays for padding rows. Then torch's loop over the experts beats ours, if it can read them.
    grouped = (
        mergeable
        and x.dtype == torch.bfloat16
        and EMULATES_BF16
        and not (up.shape[2] % 8 or down.shape[2] % 8 or up.data.data_ptr() % 16 or down.data.data_ptr() % 16)
    )
    runs, project = _runs(slots, mergeable and not grouped), _project_grouped if grouped else _project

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
        project(rows, up, experts.gate_up_bias, batch, projected)
        rows = activate(projected, experts.nonlinearity)
        project(rows, down, experts.down_bias, batch, results[start : start + height])
        start += height

    row_of_slot = ordered.new_full((padding + 1,), len(order))
    row_of_slot.scatter_(0, ordered, torch.arange(len(order), device=x.device))
    # One pass gathers, weighs and sums in fp32.
    shares = None if experts.weight_on_input else weights.to(x.dtype).masked_fill(local < 0, 0)
    return F.embedding_bag(row_of_slot[:-1].view(ids.shape), results, mode="sum", per_sample_weights=shares)


def _one_token(experts: Experts, x: torch.Tensor, weights: torch.Tensor, ids: list[int]) -> torch.Tensor:
    """In few torch calls: the weights flush the caches, so each takes many times as long as usual."""
    up, down = experts.matrices
    rows = experts.expert_map.tolist() if experts.expert_map is not None else range(down.shape[0])
    chosen = {slot: rows[each] for slot, each in enumerate(ids) if 0 <= each < len(rows) and rows[each] >= 0}
    if not chosen:
        return x.new_zeros(1, len(x))

    def project(weight: Weight, bias: torch.Tensor | None, inputs: Iterable[torch.Tensor]) -> torch.Tensor:
        matrices = (weight.decode(row, x.dtype) for row in chosen.values())
        products = torch.stack(list(map(torch.mv, matrices, inputs)))
        return products if bias is None else products.add_(bias[list(chosen.values())])

    with _without_onednn():
        middle = activate(project(up, experts.gate_up_bias, itertools.repeat(x)), experts.nonlinearity)
        results = project(down, experts.down_bias, middle.unbind())
    shares = weights if len(chosen) == len(ids) else weights[:, list(chosen)]
    return (shares.float() @ results.float()).to(x.dtype)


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


def _project_grouped(
    rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, runs: list[Run], out: torch.Tensor
) -> None:
    span, heights = range(runs[0].first, runs[-1].first + 1), {run.first: run.rows for run in runs}
    sizes = torch.tensor([heights.get(expert, 0) for expert in span], device=rows.device)
    out.copy_(
        torch._grouped_mm(rows, weight.data[span.start : span.stop].mT, sizes.cumsum(0, dtype=torch.int32))
    )
    if bias is not None:
        out.add_(bias[span.start : span.stop].repeat_interleave(sizes, 0))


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
