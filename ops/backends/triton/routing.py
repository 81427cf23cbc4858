"""The fused router's launch."""

import torch

from ...formats.device import INTERPRETED, as_constants
from ...spec import Routing, SharedSlots
from ..base import Choice
from . import launch
from .kernels.router import Logits, Rule, router
from .launch import Launch, cdiv, next_power_of_2


class FusedRouter:
    """This router scores, groups and chooses in one Triton kernel."""

    def __init__(self, routing: Routing, shared: SharedSlots | None = None) -> None:
        self.routing = routing
        self.shared = shared or SharedSlots(0)
        self._rules: dict[int, Rule] = {}  # by the number of logits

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
        """Return the launch that routes a batch. Its arguments `weights` and `ids` will hold the result."""
        tokens, columns = logits.shape
        if columns not in self._rules:
            self._rules[columns] = self._rule(columns)
        shape = (tokens, self.routing.top_k + self.shared.experts)
        ids = logits.new_empty(shape, dtype=torch.int32)
        # One wave per token keeps every reduction in registers; the interpreter pays per program.
        block_tokens = 128 if INTERPRETED and tokens > 1 else 1
        arguments = dict(
            logits=Logits(
                data=logits,
                strides=logits.stride(),
                bias=bias,
                bias_stride=0 if bias is None else bias.stride(0),
            ),
            rule=self._rules[columns],
            # Always a pointer, so that a step with a mask and one without share a kernel.
            padding=ids.view(torch.bool) if padding is None else padding,
            padding_stride=0 if padding is None else padding.stride(0),
            weights=logits.new_empty(shape, dtype=torch.float32),
            ids=ids,
            tokens=tokens,
            BLOCK_TOKENS=block_tokens,
            num_warps=1,
        )
        return Launch(router, (cdiv(tokens, block_tokens),), arguments)

    def _rule(self, columns: int) -> Rule:
        """Work out the kernel's constants for rows of that many logits."""
        routing = self.routing
        shared = self.shared
        # Keeping every group is the same as having one.
        groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
        size = (columns - shared.logits) // groups
        choices = next_power_of_2(routing.top_k + shared.experts)
        rule = Rule(
            SCORING=routing.scoring,
            RENORMALIZE=routing.renormalize,
            SCALE=float(routing.scale),
            TOP_K=routing.top_k,
            GROUPS=groups,
            GROUP_SIZE=size,
            TOP_GROUPS=routing.top_groups,
            SHARED=shared.experts,
            SHARED_WEIGHT=shared.weight,
            RANK=shared.rank,
            RANKS=shared.ranks,
            CHOICES=choices,
            BLOCK_GROUPS=next_power_of_2(groups),
            BLOCK_SIZE=max(next_power_of_2(size), choices // next_power_of_2(groups)),
        )
        return as_constants(rule)
