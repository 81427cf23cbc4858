"""On an accelerator, the `torch` back end keeps its shapes static, and reads nothing back to the host."""

from collections.abc import Callable

import torch

from ...formats import Weight
from ...formats.base import ExpertIndex
from ...spec import Experts
from .activation import activate

# Bounds the decoded weights and the activations that one step holds.
STEP_ELEMENTS = 1 << 28


ProjectRows = Callable[[torch.Tensor, Weight, ExpertIndex], torch.Tensor]


def project(rows: torch.Tensor, weight: Weight, index: ExpertIndex) -> torch.Tensor:
    return rows @ weight.decode(index, rows.dtype).mT


def run_static(experts: Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Run the form that moves fewer bytes. A gathered matrix is read, written and read again."""
    form = run_gathered if 3 * ids.numel() <= experts.matrices[1].shape[0] else run_dense
    return form(experts, x, weights, ids)


def run_gathered(
    experts: Experts,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    project: ProjectRows = project,
) -> torch.Tensor:
    """Gather one expert for each slot, so that the bytes read follow tokens times k."""
    local = experts.local(ids).flatten()
    rows = x[:, None].expand(-1, ids.shape[1], -1).reshape(-1, 1, x.shape[1])
    shares = weights.reshape(-1, 1, 1).float()
    step = max(1, STEP_ELEMENTS // _matrix_elements(experts))
    parts = []
    for first in range(0, len(local), step):
        slots = slice(first, first + step)
        parts.append(_mlp(rows[slots], experts, local[slots].clamp(min=0), shares[slots], project))
    products = torch.where(local[:, None, None] >= 0, torch.cat(parts), 0.0)
    return products.reshape(*ids.shape, -1).sum(1).to(x.dtype)


def run_dense(experts: Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Run every expert on every token, and keep what was chosen."""
    if experts.weight_on_input and ids.shape[1] > 1:
        # Two slots with one expert cannot share a pass: the weight is inside the activation.
        slots = [run_dense(experts, x, weights[:, [k]], ids[:, [k]]) for k in range(ids.shape[1])]
        return torch.stack(slots).sum(0)
    count, rows, hidden = experts.matrices[0].shape
    chosen = experts.local(ids) == torch.arange(count, device=x.device)[:, None, None]
    shares = torch.where(chosen, weights.float(), 0.0).sum(2, keepdim=True)
    used = chosen.any(2, keepdim=True)

    step = STEP_ELEMENTS // (len(x) * max(rows, hidden))
    if not all(weight.format.is_dense for weight in experts.matrices):
        step = min(step, STEP_ELEMENTS // _matrix_elements(experts), count // 4)
    step = max(1, step)
    out = torch.zeros_like(x, dtype=torch.float32)
    for first in range(0, count, step):
        group = slice(first, first + step)
        products = _mlp(x[None], experts, group, shares[group])
        out = out + torch.where(used[group], products, 0.0).sum(0)
    return out.to(x.dtype)


def _matrix_elements(experts: Experts) -> int:
    _, rows, hidden = experts.matrices[0].shape
    return rows * hidden


def _mlp(
    x: torch.Tensor,
    experts: Experts,
    index: ExpertIndex,
    shares: torch.Tensor,
    project: ProjectRows = project,
) -> torch.Tensor:
    """Run the experts of `index` on x, `[experts or 1, rows, H]`. Give weighted fp32 `[experts, rows, H]`."""
    given = (x * shares).to(x.dtype) if experts.weight_on_input else x
    rows = project(given, experts.matrices[0], index)
    if experts.gate_up_bias is not None:
        rows = rows + experts.gate_up_bias[index][:, None]
    # Weighed before the product is narrowed: in fp16 an output may overflow where its share does not.
    share = 1.0 if experts.weight_on_input else shares
    rows = (activate(rows.float(), experts.nonlinearity) * share).to(x.dtype)
    rows = project(rows, experts.matrices[1], index).float()
    if experts.down_bias is not None:
        rows = rows + experts.down_bias[index][:, None] * share
    return rows
