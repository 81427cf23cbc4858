"""On a CPU, reading the ids costs nothing, so the `torch` back end visits only the chosen experts."""

import torch

from ...formats import Weight
from ...spec import Experts
from .activation import activate


@torch.no_grad()
def run_on_cpu(experts: Experts, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Run each chosen expert on the tokens that chose it, and sum the weighted results in fp32."""
    if x.dtype == torch.float16:
        # One expert's output may pass fp16's range, where its weighted share does not.
        return run_on_cpu(experts, x.float(), weights, ids).half()
    rows, order = experts.local(ids).flatten().sort(stable=True)
    chosen, counts = rows.unique_consecutive(return_counts=True)
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, slots in zip(chosen.tolist(), order.split(counts.tolist()), strict=True):
        if expert < 0:
            continue
        tokens = slots // ids.shape[1]
        shares = weights.take(slots)[:, None].float()
        given = (x[tokens] * shares).to(x.dtype) if experts.weight_on_input else x[tokens]
        projected = _project(given, experts.matrices[0], experts.gate_up_bias, expert)
        middle = activate(projected, experts.nonlinearity)
        result = _project(middle, experts.matrices[1], experts.down_bias, expert).float()
        out.index_add_(0, tokens, result if experts.weight_on_input else result * shares)
    return out.to(x.dtype)


def _project(rows: torch.Tensor, weight: Weight, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
    matrix = weight.decode(expert, rows.dtype)
    # A BLAS would need a copy, and its own choice of layout would change the rounding.
    if 1 not in matrix.stride():
        matrix = matrix.contiguous()
    product = rows @ matrix.T
    return product if bias is None else product.add_(bias[expert])
