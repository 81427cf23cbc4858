"""An adopted layer: gate, route, experts. vLLM's own `forward` does everything before and after."""

from collections.abc import Callable

import torch
from vllm import envs, forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....ops.backends import routers
from ....ops.backends.base import filled
from ....ops.backends.plan import Plan
from ....plan.layer import PreparedLayer
from ..upstream.layer import options_of_experts
from ..upstream.rival import run_vllms_experts
from . import modular, shared_experts
from .gate import GateSite
from .lora import Adapters

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def padding_rows(tokens: int) -> torch.Tensor | None:
    """Return the mask of the rows that only pad this step's batch, if vLLM has marked any."""
    if not (forward_context.is_forward_context_available() and envs.VLLM_MOE_SKIP_PADDING):
        return None
    rows = forward_context.get_forward_context().is_padding
    return None if rows is None or len(rows) < tokens else rows[:tokens]


routers.padding_rows = padding_rows


class AdoptedLayer:
    """One layer as our runner calls it. With no `kernels`, vLLM runs it, and we only find its gate."""

    sums = False  # whether `enter` returns the block's sum, and not the shared and the routed result

    def __init__(
        self,
        runner: MoERunner,
        gate: GateSite,
        plan: Plan,
        kernels: PreparedLayer | None,
        always_inlined: bool,
    ) -> None:
        self.runner = runner
        self.gate = gate
        self.plan = plan
        self.kernels = kernels
        self.whole = plan.objection is None  # whether every range of token counts is ours
        self.always_inlined = always_inlined
        self.dispatched = False
        self.adapters = None
        if kernels is not None:
            options = options_of_experts(runner.routed_experts)
            self.dispatched = options.dispatches
            self.adapters = Adapters(runner.routed_experts, kernels) if options.lora else None
        # Called once, in vLLM's profile run. See `Upstream.reserve`.
        self.reserve: Callable[[], None] | None = None

    @property
    def prepared(self) -> PreparedLayer:
        assert self.kernels is not None, "only a layer that the plugin serves is run by it"
        return self.kernels

    def serves(self, hidden_states: torch.Tensor) -> bool:
        if self.kernels is None or self.dispatched:
            return False
        return self.whole or bool(self.plan.at(hidden_states.numel() // hidden_states.shape[-1]).kernels)

    def inlines(self, hidden_states: torch.Tensor) -> bool:
        """Whether to run here and now. Otherwise vLLM's opaque op decides, each time it is called."""
        if torch.compiler.is_compiling() and not self.always_inlined:
            return False  # vLLM drops the guards, so a branch on the token count would be frozen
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
        return self.runner._vllm_entry(
            *inputs, self.runner._encode_layer_name(wanted=True), hidden_dim_unpadded
        )

    def run(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor | None,
        shared_experts_input: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> Output:
        """Return the routed experts' result, after the shared one's if any. With no logits, run the gate."""
        self._reserve_once()
        if self.runner._shared_experts is None:
            return self._routed(hidden_states, router_logits, input_ids)
        return shared_experts.beside(
            self.runner._shared_experts,
            shared_experts_input,
            lambda: self._routed(hidden_states, router_logits, input_ids),
        )

    def _reserve_once(self) -> None:
        if self.reserve is not None:
            reserve = self.reserve
            self.reserve = None
            reserve()

    def join_vllms_dispatch(self) -> None:
        """Have vLLM's runner, which runs a dispatched layer, call our router and our experts."""
        kernels = self.prepared
        router = self.runner.router
        modular.dispatch_to(self.runner.routed_experts, self.run_experts)
        checked = all(span.kernels or span.by_choice for span in self.plan.spans)
        if kernels.record.routing is not None and checked:
            router._compute_routing = lambda _, logits, *args, **kwargs: kernels.route(logits)

    def run_experts(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        assert self.kernels is not None
        self._reserve_once()
        if not (self.whole or self.plan.at(len(x)).kernels):
            return filled(out, run_vllms_experts(self.runner.routed_experts, x, weights, ids))
        weights = weights.float().contiguous()  # as the start-up check tried them
        ids = ids.int().contiguous()
        adapters = self.adapters.of_tokens(len(x)) if self.adapters and len(x) else None
        if self.adapters and adapters is not None:
            return filled(out, self.adapters.run(x, weights, ids, adapters))
        return self.kernels.run_experts(x, weights, ids, out)

    def _routed(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor | None, input_ids: torch.Tensor | None
    ) -> torch.Tensor:
        logits = self.gate.run(hidden_states) if router_logits is None else router_logits
        if hidden_states.dim() == logits.dim() == 2:
            return self._experts(hidden_states, logits, input_ids)
        rows = self._experts(hidden_states.flatten(0, -2), logits.flatten(0, -2), input_ids)
        return rows.reshape(hidden_states.shape)

    def _experts(self, x: torch.Tensor, logits: torch.Tensor, input_ids: torch.Tensor | None) -> torch.Tensor:
        kernels = self.prepared
        if kernels.record.routing is None:
            router = self.runner.router
            weights, ids = router.select_experts(hidden_states=x, router_logits=logits, input_ids=input_ids)
            return self.run_experts(x, weights, ids)
        self._check_width(logits)
        if self.adapters and self.adapters.of_tokens(len(x)) is not None:
            weights, ids = kernels.route(logits)
            out = self.run_experts(x, weights, ids)
        else:
            out, _, ids = kernels.forward(x, logits)
        self._capture(ids)
        return out

    def _check_width(self, logits: torch.Tensor) -> None:
        shared = self.prepared.record.shared
        experts = self.runner.router.global_num_experts
        if logits.shape[1] != experts + (shared.logits if shared else 0):
            raise ValueError(
                f"{self.runner.layer_name} got router logits of width {logits.shape[1]}, for "
                f"{experts} experts; pass the gate's output, or give the runner its gate"
            )

    def _capture(self, ids: torch.Tensor) -> None:
        """Show the routes to vLLM, if a client has asked to see them."""
        capture = self.runner.router.capture_fn
        if capture is not None:
            capture(ids)
