"""vLLM's runner, with a way into the fast path. It is vLLM's own until its layer is adopted."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ..upstream import fields
from .fast_path import AdoptedLayer, Output


class PluginRunner(MoERunner):
    """The subclass of vLLM's runner that the plugin registers. `_moe_plugin` is set once it is adopted."""

    _moe_plugin: AdoptedLayer | None = None
    _vllm_forward: Callable[..., torch.Tensor]  # never a platform's copy of it
    unknown_options: tuple[str, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.unknown_options = fields.unknown("MoERunner", fields.attribute_names(self), fields.RUNNER)
        if self.moe_config.moe_parallel_config.enable_eplb:
            self.routed_experts.eplb_state = self.router.eplb_state

    def forward(
        self,
        hidden_states: torch.Tensor,
        router_logits: torch.Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Decide whether the gate must run, and go on to vLLM's own `forward`."""
        layer = self._moe_plugin
        if layer is None:
            return super().forward(hidden_states, router_logits, *args, **kwargs)
        if layer.inlines(hidden_states):
            logits = None if layer.gate.must_run(hidden_states, router_logits) else router_logits
            return self._vllm_forward(hidden_states, logits, *args, **kwargs)
        logits = layer.gate.logits_for_upstream(hidden_states, router_logits)
        return super().forward(hidden_states, logits, *args, **kwargs)

    @property
    def _forward_entry(self) -> Callable[..., Output]:
        """Our entry, once the layer is adopted. vLLM's finds the layer by its name."""
        return self._vllm_entry if self._moe_plugin is None else self._moe_plugin.enter

    @_forward_entry.setter
    def _forward_entry(self, upstream: Callable[..., Output]) -> None:
        self._vllm_entry = upstream

    def _encode_layer_name(self, wanted: bool = False) -> object:
        """Give no name unless it is wanted: a compiler that reads the name builds a graph for each layer."""
        return super()._encode_layer_name() if wanted or self._moe_plugin is None else ""

    @property
    def _sums(self) -> bool:
        return self._moe_plugin is not None and self._moe_plugin.sums

    def _maybe_pad_hidden_states(
        self, shared_experts_input: torch.Tensor | None, hidden_states: torch.Tensor
    ) -> tuple[torch.Tensor, int | None, int | None]:
        """Pad as vLLM does, unless we sum the block.

        A layer that sums its block pads only for a kernel that needs it, and cuts the result itself.
        """
        if self._sums:
            return hidden_states, None, None
        return super()._maybe_pad_hidden_states(shared_experts_input, hidden_states)

    def _maybe_apply_routed_scale_to_output(
        self, shared_output: torch.Tensor | None, fused_output: torch.Tensor
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        if self._sums:
            return shared_output, fused_output
        return super()._maybe_apply_routed_scale_to_output(shared_output, fused_output)

    def vllm_forward_impl(self, *inputs: torch.Tensor | None) -> Output:
        """Run vLLM's own gate, router and experts."""
        return super()._forward_impl(*inputs)

    def _forward_impl(
        self, hidden_states: torch.Tensor, router_logits: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Output:
        """Run inside vLLM's opaque op, as the layers that cannot be traced do."""
        layer = self._moe_plugin
        if layer is None or not layer.serves(hidden_states):
            return super()._forward_impl(hidden_states, router_logits, *args, **kwargs)
        return layer.run(hidden_states, router_logits if self.gate is None else None, *args, **kwargs)


def runner_class(base: type, vllm_forward: Callable[..., torch.Tensor]) -> type:
    """Extend one of vLLM's runners, under the same name, which quantisers go by."""
    members: dict[str, object] = {"_vllm_forward": vllm_forward}
    if base is not MoERunner:
        return type(base.__name__, (base, PluginRunner), members)
    # LoRA wraps only instances of the registered class, and would pass over a model's own runner.
    members["__subclasshook__"] = classmethod(lambda _, other: MoERunner in other.__mro__)
    return type(base.__name__, (PluginRunner,), members)
