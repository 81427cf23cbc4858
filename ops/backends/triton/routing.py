"""The fused router's launch."""

from typing import Any

import torch

from ...spec import Routing, SharedSlots
from ..base import Choice
from . import launch
from .kernels.router import router
from .launch import Launch, cdiv, next_power_of_2


class FusedRouter:
    def __init__(self, routing: Routing, shared: SharedSlots | None = None) -> None:
        self.routing, self.shared = routing, shared or SharedSlots(0)
        self._constants: dict[int, dict[str, Any]] = {}

    def __call__(
        self, logits: torch.Tensor, bias: torch.Tensor | None, padding: torch.Tensor | None
    ) -> Choice:
        routed = self.launch(logits, bias, padding)
        if logits.shape[0]:
            launch.run([routed], logits.device)
        return routed.arguments["weights"], routed.arguments["ids"]

    def launch(
        self, logits: torch.Tensor, bias: torch.Tensor | None, padding: torch.Tensor | None = None
    ) -> Launch:
        (tokens, columns), strides = logits.shape, logits.stride()
        constants = self._constants.get(columns) or self._work_out(columns)
        shape = (tokens, self.routing.top_k + self.shared.experts)
        ids = logits.new_empty(shape, dtype=torch.int32)
        # One wave per token keeps every reduction in registers; the interpreter pays per program.
        block_tokens = 128 if logits.is_cpu and tokens > 1 else 1
        arguments = dict(
            constants,
            logits=logits,
            bias=bias,
            # Always a pointer, so that a step with a mask and one without share a kernel.
            padding=ids.view(torch.bool) if padding is None else padding,
            padding_stride=0 if padding is None else padding.stride(0),
            weights=logits.new_empty(shape, dtype=torch.float32),
            ids=ids,
            tokens=tokens,
            token_stride=strides[0],
            expert_stride=strides[1],
            bias_stride=0 if bias is None else bias.stride(0),
            BLOCK_TOKENS=block_tokens,
        )
        return Launch("router", router, (cdiv(tokens, block_tokens),), arguments)

    def _work_out(self, columns: int) -> dict[str, Any]:
        routing, shared = self.routing, self.shared
        groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
        size = (columns - shared.logits) // groups
        self._constants[columns] = dict(
            scale=float(routing.scale),
            SCORING=routing.scoring,
            RENORMALIZE=routing.renormalize,
            TOP_K=routing.top_k,
            GROUPS=groups,
            GROUP_SIZE=size,
            TOP_GROUPS=routing.top_groups,
            SHARED=shared.experts,
            SHARED_WEIGHT=shared.weight,
            RANK=shared.rank,
            RANKS=shared.ranks,
            BLOCK_K=next_power_of_2(routing.top_k + shared.experts),
            BLOCK_GROUPS=next_power_of_2(groups),
            BLOCK_SIZE=next_power_of_2(size),
            num_warps=1,
        )
        return self._constants[columns]
