"""The backends that look at the token count or the ids, hidden from the compiler in one custom op.

vLLM traces a model once and drops the guards, so a Python branch outside the op would be frozen.
"""

from typing import Optional

import torch

from .._formats import pack, unpack
from .._formats.base import Weight
from .cpu import run_on_cpu
from .spec import Experts


def run_opaque(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, backend: str
) -> torch.Tensor:
    if not torch.compiler.is_compiling():
        return _run(x, experts, weights, ids, backend)
    up_tag, up = pack(experts._up)
    down_tag, down = pack(experts._down)
    tensors = [*up, *down, experts.gate_up_bias, experts.down_bias, experts.expert_map]
    return _op(
        x, weights, ids, tensors, up_tag, down_tag, backend, experts.weight_on_input, *experts._activation
    )


@torch.no_grad()
def _run(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, backend: str
) -> torch.Tensor:
    if backend == "torch":
        return run_on_cpu(x, experts, weights, ids)
    from .launches import run_triton

    return run_triton(x, experts, weights, ids)


@torch.library.custom_op("vllm_moe::experts", mutates_args=())
def _op(
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    tensors: list[Optional[torch.Tensor]],  # noqa: UP045  (the schema parser needs this spelling)
    up_tag: str,
    down_tag: str,
    backend: str,
    weight_on_input: bool,
    activation: str,
    gated: bool,
    interleaved: bool,
    limit: float | None,
    alpha: float | None,
    up_offset: float | None,
    up_limit: float | None,
) -> torch.Tensor:
    tables: tuple[Weight, Weight] = unpack(up_tag, tensors[:3]), unpack(down_tag, tensors[3:6])
    experts = Experts(
        *tables,
        activation,
        gate_up_bias=tensors[6],
        down_bias=tensors[7],
        expert_map=tensors[8],
        weight_on_input=weight_on_input,
        gated=gated,
        interleaved=interleaved,
        limit=limit,
        alpha=alpha,
        up_offset=up_offset,
        up_limit=up_limit,
    )
    return _run(x, experts, weights, ids, backend) if len(x) else x.new_empty(x.shape)


_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
