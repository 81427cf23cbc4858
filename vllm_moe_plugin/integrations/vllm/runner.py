"""vLLM's runner, with a way into the fast path. It is vLLM's own until its layer is adopted."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .fast_path import AdoptedLayer


class PluginRunner(MoERunner):
    _moe_plugin: AdoptedLayer | None = None
    _vllm_forward: Callable[..., torch.Tensor]  # never a platform's copy of it

    def forward(self, hidden_states: Any, router_logits: Any = None, *args: Any, **kwargs: Any) -> Any:
        if (layer := self._moe_plugin) is None:
            return super().forward(hidden_states, router_logits, *args, **kwargs)
        if layer.inlines(hidden_states):
            logits = None if layer.gate.must_run(hidden_states, router_logits) else router_logits
            return self._vllm_forward(hidden_states, logits, *args, **kwargs)
        logits = layer.gate.logits_for_upstream(hidden_states, router_logits)
        return super().forward(hidden_states, logits, *args, **kwargs)

    @property
    def _forward_entry(self) -> Any:
        """vLLM's entry finds the layer by its name."""
        return self._vllm_entry if self._moe_plugin is None else self._moe_plugin.enter

    @_forward_entry.setter
    def _forward_entry(self, upstream: Any) -> None:
        self._vllm_entry = upstream

    def _encode_layer_name(self, wanted: bool = False) -> Any:
        """A compiler that reads the name builds one graph for each layer."""
        return super()._encode_layer_name() if wanted or self._moe_plugin is None else ""

    @property
    def _sums(self) -> bool:
        return self._moe_plugin is not None and self._moe_plugin.sums

    def _maybe_pad_hidden_states(self, shared_experts_input: Any, hidden_states: Any) -> Any:
        """A layer that sums its block pads only for a kernel that needs it, and cuts the result itself."""
        if self._sums:
            return hidden_states, None, None
        return super()._maybe_pad_hidden_states(shared_experts_input, hidden_states)

    def _maybe_apply_routed_scale_to_output(self, shared_output: Any, fused_output: Any) -> Any:
        if self._sums:
            return shared_output, fused_output
        return super()._maybe_apply_routed_scale_to_output(shared_output, fused_output)

    def vllm_forward_impl(self, *inputs: torch.Tensor | None) -> Any:
        """Run vLLM's own gate, router and experts."""
        return super()._forward_impl(*inputs)

    def _forward_impl(self, hidden_states: Any, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        """Inside vLLM's opaque op, for the layers that cannot be traced."""
        if (layer := self._moe_plugin) is None or not layer.serves(hidden_states):
            return super()._forward_impl(hidden_states, router_logits, *args, **kwargs)
        return layer.run(hidden_states, router_logits if self.gate is None else None, *args, **kwargs)


def subclass_of(base: type, vllm_forward: Callable[..., torch.Tensor]) -> type:
    """Under the same name, which quantisers go by."""
    members: dict[str, Any] = {"_vllm_forward": vllm_forward}
    if base is not MoERunner:
        return type(base.__name__, (base, PluginRunner), members)
    # LoRA wraps only instances of the registered class, and would pass over a model's own runner.
    members["__subclasshook__"] = classmethod(lambda _, other: MoERunner in other.__mro__)
    return type(base.__name__, (PluginRunner,), members)
