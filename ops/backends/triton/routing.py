"""The fused router's launch, and the custom op that a compiler sees in its place."""

import functools
from typing import Any

import torch

from ...spec import Routing
from ..base import Choice, Router
from . import launch
from .kernels.router import router
from .launch import Launch, cdiv, next_power_of_2


def prepare_router(routing: Routing) -> Router:
    r = routing
    return functools.partial(_route, (r.top_k, r.scoring, r.renormalize, r.num_groups, r.top_groups, r.scale))


def _route(options: tuple[Any, ...], logits: torch.Tensor, bias: torch.Tensor | None) -> Choice:
    return (_op if torch.compiler.is_compiling() else _run)(logits, bias, *options)


def _allocate(logits: torch.Tensor, bias: torch.Tensor | None, top_k: int, *options: object) -> Choice:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _run(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    weights, ids = _allocate(logits, bias, top_k)
    if logits.shape[0]:
        constants = _constants(logits.shape[1], top_k, scoring, renormalize, num_groups, top_groups, scale)
        launch.run([_launch(logits, bias, weights, ids, constants, not logits.is_cuda)], logits.device)
    return weights, ids


_op = torch.library.custom_op("vllm_moe::route", _run, mutates_args=())
_op.register_fake(_allocate)


@functools.cache
def _constants(experts: int, *options: Any) -> dict[str, Any]:
    routing = Routing(*options)
    groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    return dict(
        scale=float(routing.scale),
        SCORING=routing.scoring,
        RENORMALIZE=routing.renormalize,
        TOP_K=routing.top_k,
        GROUPS=groups,
        GROUP_SIZE=experts // groups,
        TOP_GROUPS=routing.top_groups,
        BLOCK_K=next_power_of_2(routing.top_k),
        BLOCK_GROUPS=next_power_of_2(groups),
        BLOCK_SIZE=next_power_of_2(experts // groups),
        num_warps=1,
    )


def _launch(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    weights: torch.Tensor,
    ids: torch.Tensor,
    constants: dict[str, Any],
    interpreted: bool,
) -> Launch:
    tokens, strides = logits.shape[0], logits.stride()
    # One wave per token keeps every reduction in registers; the interpreter pays per program.
    block_tokens = 128 if interpreted and tokens > 1 else 1
    arguments = dict(
        constants,
        logits=logits,
        bias=bias,
        weights=weights,
        ids=ids,
        tokens=tokens,
        token_stride=strides[0],
        expert_stride=strides[1],
        bias_stride=0 if bias is None else bias.stride(0),
        BLOCK_TOKENS=block_tokens,
    )
    return Launch("router", router, (cdiv(tokens, block_tokens),), arguments)


def router_launch(logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None) -> Launch:
    """As on a card."""
    constants = _constants(logits.shape[1], *vars(routing).values())
    return _launch(logits, bias, *_allocate(logits, bias, routing.top_k), constants, interpreted=False)
