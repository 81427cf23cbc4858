"""The oracle: one expert at a time in fp32, and one token's route at a time in Python lists."""

import functools

import torch

from ..block import Block
from ..formats import Weight
from ..spec import Experts, Routing, SharedSlots, Work
from .base import AnyProfile, Backend, KernelConfig, Router, Run
from .torch.activation import activate
from .torch.router import fill_slots, score


class ReferenceBackend(Backend):
    name = "reference"

    def prepare(self, experts: Experts, work: Work, profile: AnyProfile, kernel: KernelConfig) -> Run:
        return lambda x, weights, ids: run_reference(x, experts, weights, ids)

    def prepare_router(self, routing: Routing, shared: SharedSlots | None) -> Router:
        return functools.partial(fill_slots, functools.partial(route_reference, routing), shared)


def run_reference(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, fp8_max: float | None = None
) -> torch.Tensor:
    """With `fp8_max`, inputs are rounded as their static scales dictate, which suit only real activations."""
    out = torch.zeros_like(x, dtype=torch.float32)
    ids, weights = experts.local(ids).to(x.device), weights.to(x.device)
    for expert in ids[ids >= 0].unique().tolist():
        token, slot = (ids == expert).nonzero(as_tuple=True)
        share = weights[token, slot, None].float()
        rows = _rounded(x[token].float(), experts.matrices[0], expert, fp8_max) * (
            share if experts.weight_on_input else 1.0
        )
        rows = rows @ experts.matrices[0].decode(expert, torch.float32).to(x.device).T
        if experts.gate_up_bias is not None:
            rows = rows + experts.gate_up_bias[expert].to(x.device)
        rows = _rounded(activate(rows, experts.nonlinearity), experts.matrices[1], expert, fp8_max)
        rows = rows @ experts.matrices[1].decode(expert, torch.float32).to(x.device).T
        if experts.down_bias is not None:
            rows = rows + experts.down_bias[expert].to(x.device)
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


def _rounded(rows: torch.Tensor, consumer: Weight, expert: int, fp8_max: float | None) -> torch.Tensor:
    if fp8_max is None or consumer.static_scale is None:
        return rows
    scale = consumer.static_scale.float().flatten().expand(consumer.shape[0])[expert].to(rows.device)
    return (rows / scale).clamp(-fp8_max, fp8_max).to(consumer.data.dtype).float() * scale


def route_reference(
    routing: Routing, logits: torch.Tensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    scores = score(logits, routing.scoring)
    keys = scores if bias is None else (scores + bias.float()).nan_to_num()
    chosen = [_choose(row, routing, ranked_by=1 if bias is None else 2) for row in keys.tolist()]
    ids = torch.tensor(chosen, dtype=torch.int64, device=logits.device).reshape(-1, routing.top_k)
    weights = scores.gather(1, ids)
    if routing.renormalize:
        weights = (weights / weights.sum(1, keepdim=True)).nan_to_num()
    return weights * routing.scale, ids.int()


def _choose(keys: list[float], routing: Routing, ranked_by: int) -> list[int]:
    size = len(keys) // routing.num_groups
    groups = [range(start, start + size) for start in range(0, len(keys), size)]

    def rank(group: range) -> float:
        best = sorted((keys[expert] for expert in group), reverse=True)[:ranked_by]
        return (
            -torch.tensor(best, dtype=torch.float32, device="cpu").sum().item()
        )  # summed in fp32, as the other forms do

    eligible = [expert for group in sorted(groups, key=rank)[: routing.top_groups] for expert in group]
    return sorted(eligible, key=lambda expert: (-keys[expert], expert))[: routing.top_k]
