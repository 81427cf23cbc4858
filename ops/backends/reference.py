"""The oracle: one expert at a time in fp32, and one token's route at a time in Python lists."""

import functools
from collections.abc import Callable

import torch

from ..block import Block
from ..formats import Weight
from ..spec import RENORMALIZING_FLOOR, Experts, Routing, SharedSlots, Work
from .base import AnyProfile, Backend, KernelConfig, Router, Run
from .torch.activation import activate
from .torch.router import fill_slots, score


class ReferenceBackend(Backend):
    """This back end is the plainest and slowest. Every other is checked against it."""

    name = "reference"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        return lambda x, weights, ids: run_reference(x, experts, weights, ids)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(route_reference, routing), shared)


# Rounds one GEMM's input as a kernel does. It takes the rows, the matrix that they meet, and its expert.
Round = Callable[[torch.Tensor, Weight, int], torch.Tensor]
# Returns what a LoRA adapter adds to a matrix. It takes 0 for gate and up or 1 for down, and the expert.
Update = Callable[[int, int], torch.Tensor]


def run_reference(
    x: torch.Tensor,
    experts: Experts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    rounding: tuple[Round | None, Round | None] = (None, None),
    update: Update | None = None,
) -> torch.Tensor:
    """Run the experts on the tokens' device, wherever their tables are. `rounding` is for each GEMM."""
    out = torch.zeros_like(x, dtype=torch.float32)
    ids = experts.local(ids.to(experts.matrices[0].data.device)).to(x.device)
    weights = weights.to(x.device)
    biases = (experts.gate_up_bias, experts.down_bias)

    def project(gemm: int, rows: torch.Tensor, expert: int, factor: torch.Tensor | float) -> torch.Tensor:
        """Multiply `rows * factor` by an expert's first (0) or second (1) matrix, and add its bias."""
        weight = experts.matrices[gemm]
        matrix = weight.decode(expert, torch.float32).to(x.device)
        if update is not None:
            matrix = matrix + update(gemm, expert).to(x.device)
        round_rows = rounding[gemm]
        if round_rows is not None:
            rows = round_rows(rows, weight, expert)
        result = (rows * factor) @ matrix.T
        bias = biases[gemm]
        return result if bias is None else result + bias[expert].to(x.device)

    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        share = weights[token, slot, None].float()
        rows = project(0, x[token].float(), expert, share if experts.weight_on_input else 1.0)
        rows = project(1, activate(rows, experts.nonlinearity), expert, 1.0)
        out.index_add_(0, token, rows * (1.0 if experts.weight_on_input else share))
    return out.to(x.dtype)


def finish_block(x: torch.Tensor, routed: torch.Tensor, block: Block) -> torch.Tensor:
    """Scale the routed experts' result, and add the shared expert's, in fp32."""
    total = routed.float() * block.routed_scale
    if block.shared is None:
        return total
    shares = x.new_ones((len(x), 1), dtype=torch.float32)
    if block.shared_gate is not None:
        shares = torch.sigmoid(x.float() @ block.shared_gate.float().T)
    only_expert = torch.zeros_like(shares, dtype=torch.int32)
    return total + block.shared_scale * run_reference(x.float(), block.shared, shares, only_expert)


def route_reference(
    routing: Routing, logits: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's routing weights and expert ids. `bias` steers the choice only."""
    scores = score(logits, routing.scoring)
    keys = scores if bias is None else (scores + bias.float()).nan_to_num()
    ranked_by = 1 if bias is None else 2
    chosen = [_choose(row, routing, ranked_by) for row in keys.tolist()]
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).reshape(-1, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = (weights / (weights.sum(1, keepdim=True) + RENORMALIZING_FLOOR)).nan_to_num()
    return weights * routing.scale, ids.int()


def _choose(keys: list[float], routing: Routing, ranked_by: int) -> list[int]:
    """Choose one token's experts. Groups are ranked by the sum of their best `ranked_by` keys."""
    size = len(keys) // routing.num_groups
    groups = [range(start, start + size) for start in range(0, len(keys), size)]

    def group_score(group: range) -> float:
        best = sorted((keys[expert] for expert in group), reverse=True)[:ranked_by]
        # The other back ends sum in fp32, so this must round as they do.
        return torch.tensor(best, dtype=torch.float32, device="cpu").sum().item()

    best_groups = sorted(groups, key=lambda group: -group_score(group))[: routing.top_groups]
    eligible = [expert for group in best_groups for expert in group]
    return sorted(eligible, key=lambda expert: (-keys[expert], expert))[: routing.top_k]
