"""An adopted layer: gate, route, experts. vLLM's own `forward` does everything before and after."""

from typing import Any

import torch

from ..ops import Experts, route, run_experts
from ..ops._experts import check_inputs
from ..ops._hpu import run_hpu
from ..ops._tiles.shape import is_decode
from . import inc
from .gate import GateSite
from .plan import Plan
from .record import LayerRecord, expert_options
from .weights import Storage, read_experts

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


class Kernels:
    """The router and the experts of one layer, with no gate and no collective."""

    def __init__(self, runner: Any, record: LayerRecord, storage: Storage, backend: str) -> None:
        self.runner, self.record, self.storage, self.backend = runner, record, storage, backend

    def experts(self) -> Experts:
        options = expert_options(self.record.activation, self.record.weight_on_input)
        return read_experts(self.runner.routed_experts, self.storage, options)

    def selection_bias(self) -> torch.Tensor | None:
        return self.runner.router.e_score_correction_bias if self.record.selection_bias else None

    def route(
        self, x: torch.Tensor, logits: torch.Tensor, input_ids: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        router, routing = self.runner.router, self.record.routing
        if routing is None:
            return router.select_experts(hidden_states=x, router_logits=logits, input_ids=input_ids)
        if logits.shape[1] != router.global_num_experts:
            raise ValueError(
                f"{self.runner.layer_name} got router logits of width {logits.shape[1]}, for "
                f"{router.global_num_experts} experts; pass the gate's output, or give the runner its gate"
            )
        weights, ids = route(logits, routing, self.selection_bias(), self.backend)
        if router.capture_fn is not None:
            router.capture_fn(ids)
        return weights, ids

    def run_experts(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        layer, distinct = self.runner.routed_experts, self.record.routing is not None
        gaudi_op = getattr(layer, "moe_op", None)
        if x.shape[0] == 0:
            return torch.empty_like(x)
        if inc.is_converted(gaudi_op) and inc.can_run(self.record):
            return inc.run_converted(gaudi_op, layer._expert_map, self.record, x, weights, ids, distinct)
        experts = self.experts()
        if self.backend != "hpu":
            return run_experts(x, experts, weights, ids, self.backend)
        check_inputs(x, experts, weights, ids)
        return run_hpu(x, experts, weights, ids, distinct, inc.chunk_size(gaudi_op, x.shape[0]))


class AdoptedLayer:
    """What the patched runner consults. With no kernels, only the gate of upstream's layer is minded."""

    def __init__(self, runner: Any, gate: GateSite, plan: Plan, kernels: Kernels | None) -> None:
        self.runner, self.gate, self.plan, self.kernels = runner, gate, plan, kernels
        self.upstream_entry = vars(runner)["_forward_entry"]

    def serves(self, hidden_states: torch.Tensor) -> bool:
        if self.kernels is None:
            return False
        if self.plan.decode and self.plan.prefill:
            return True
        return self.plan.decode == is_decode(hidden_states.numel() // hidden_states.shape[-1])

    def inlines(self, hidden_states: torch.Tensor) -> bool:
        """Whether to run here and now. Otherwise vLLM's opaque op decides, each time it is called."""
        kernels = self.kernels
        if kernels is not None and kernels.backend != "hpu" and torch.compiler.is_compiling():
            # Foreign code may not trace, and a branch on the token count would be frozen.
            ours_alone = kernels.record.routing is not None and self.runner.router.capture_fn is None
            return ours_alone and self.plan.decode and self.plan.prefill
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
        weights, ids = self.kernels.route(x, logits.flatten(0, -2), input_ids)
        routed = self.kernels.run_experts(x, weights, ids).reshape(hidden_states.shape)
        shared = self.runner._shared_experts
        return routed if shared is None else (shared._layer(shared_experts_input), routed)
