"""vllm-gaudi's `moe_op`, which Intel Neural Compressor converts after loading, emptying the weights."""

from typing import Any

import torch

from ..ops._experts.activation import make_activation
from ..ops._hpu import OP_ACTIVATIONS, fused_kind
from ..ops._hpu.table import routing_table
from .record import LayerRecord

# With biases, the converted op always computes this.
BIASED_ACTIVATION = make_activation("swigluoai", True, True)


def is_converted(op: Any) -> bool:
    return hasattr(op, "orig_mod")


def can_run(record: LayerRecord) -> bool:
    kind = fused_kind(record.activation, record.expert_bias, record.weight_on_input)
    return kind == "plain" or (
        kind == "bias" and record.expert_bias and record.activation == BIASED_ACTIVATION
    )


def run_converted(
    op: Any,
    expert_map: torch.Tensor | None,
    record: LayerRecord,
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    distinct: bool,
) -> torch.Tensor:
    local = ids.long()
    if expert_map is not None:
        local = torch.where(local >= 0, expert_map[local].long(), -1)
    count = op.experts_max - op.experts_min + 1
    table, shares = routing_table(local, weights, count, expert_map is not None, distinct, op.experts_min)
    name = OP_ACTIVATIONS.get(record.activation.name, record.activation.name)
    return op(x, table, shares.to(x.dtype), permuted_weights=True, activation=name)


def chunk_size(op: Any, tokens: int) -> int | None:
    """What the user has set through vllm-gaudi's VLLM_MOE_CHUNK, if anything."""
    return op._get_extra_kwargs(tokens).get("chunk_size") if hasattr(op, "_get_extra_kwargs") else None
