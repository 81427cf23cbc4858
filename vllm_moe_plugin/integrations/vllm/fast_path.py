"""An adopted layer: gate, route, experts. vLLM's own `forward` does everything before and after."""

from typing import Any

import torch

from ...ops.backends.base import Choice
from ...plan.layer import PreparedLayer
from ...plan.plan import Plan
from .gate import GateSite

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class AdoptedLayer:
    """What the patched runner consults. With no kernels, only the gate of upstream's layer is minded."""

    def __init__(
        self, runner: Any, gate: GateSite, plan: Plan, kernels: PreparedLayer | None, always_inlined: bool
    ) -> None:
        self.runner, self.gate, self.plan, self.kernels = runner, gate, plan, kernels
        self.whole, self.always_inlined = plan.objection is None, always_inlined
        self.upstream_entry = vars(runner)["_forward_entry"]

    def serves(self, hidden_states: torch.Tensor) -> bool:
        if self.kernels is None:
            return False
        return self.whole or bool(self.plan.at(hidden_states.numel() // hidden_states.shape[-1]).kernels)

    def inlines(self, hidden_states: torch.Tensor) -> bool:
        """Whether to run here and now. Otherwise vLLM's opaque op decides, each time it is called."""
        if self.kernels is not None and not self.always_inlined and torch.compiler.is_compiling():
            # Foreign code may not trace, and a branch on the token count would be frozen.
            ours_alone = self.kernels.record.routing is not None and self.runner.router.capture_fn is None
            return ours_alone and self.whole
        return self.serves(hidden_states)

    def enter(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor | None,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None,
        layer_name: str,
        hidden_dim_unpadded: int,
    ) -> Output:
        inputs = hidden_states, router_logits, shared_experts_input, input_ids
        if self.inlines(hidden_states):
            return self.run(*inputs)
        return self.upstream_entry(*inputs, self.runner._encode_layer_name(wanted=True), hidden_dim_unpadded)

    def run(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor | None,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> Output:
        """`router_logits` is None when the gate must run."""
        assert self.kernels is not None
        logits = self.gate.run(hidden_states) if router_logits is None else router_logits
        x = hidden_states.flatten(0, -2)
        weights, ids = self._route(self.kernels, x, logits.flatten(0, -2), input_ids)
        routed = self.kernels.run_experts(x, weights, ids).reshape(hidden_states.shape)
        shared = self.runner._shared_experts
        return routed if shared is None else (shared._layer(shared_experts_input), routed)

    def _route(
        self, kernels: PreparedLayer, x: torch.Tensor, logits: torch.Tensor, input_ids: torch.Tensor | None
    ) -> Choice:
        router = self.runner.router
        if kernels.record.routing is None:
            return router.select_experts(hidden_states=x, router_logits=logits, input_ids=input_ids)
        if logits.shape[1] != router.global_num_experts:
            raise ValueError(
                f"{self.runner.layer_name} got router logits of width {logits.shape[1]}, for "
                f"{router.global_num_experts} experts; pass the gate's output, or give the runner its gate"
            )
        weights, ids = kernels.route(logits)
        if router.capture_fn is not None:
            router.capture_fn(ids)
        return weights, ids
