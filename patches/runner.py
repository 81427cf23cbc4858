"""The seams in `MoERunner`. Each is inert on a runner that the plugin has not adopted."""

import functools
import sys
from typing import Any

from .record import MovedSeam, Patch, expect_parameters, patch

MODULE = "vllm.model_executor.layers.fused_moe.runner.moe_runner"
RUNNER = f"{MODULE}:MoERunner"
INPUTS = ("hidden_states", "router_logits", "shared_experts_input", "input_ids")
PLUGGABLE = "vLLM lets a plugin supply a runner's router and experts"

PATCHES = [
    Patch(f"{RUNNER}._moe_plugin", "Holds an adopted layer's plan and gate site", PLUGGABLE, lambda _: None)
]


def _vllm_forward(found: Any) -> Any:
    """vllm-gaudi installs a copy of `forward` that skips the entry, and keeps vLLM's own aside."""
    gaudi = sys.modules.get("vllm_gaudi.ops.hpu_fused_moe")
    return getattr(gaudi, "_orig_default_moe_runner_forward", found)


def _probe_forward() -> None:
    module = sys.modules[MODULE]
    forward = _vllm_forward(module.MoERunner.forward)
    expect_parameters(forward, ("self", *INPUTS[:2]), f"{RUNNER}.forward")
    expect_parameters(
        module._moe_forward, (*INPUTS, "layer_name", "hidden_dim_unpadded"), f"{MODULE}:_moe_forward"
    )
    if not {"_forward_entry", "_encode_layer_name"} <= set(forward.__code__.co_names):
        raise MovedSeam(f"{RUNNER}.forward no longer calls _forward_entry with an encoded name")


@patch(
    PATCHES,
    f"{RUNNER}.forward",
    ("self",),
    probe=_probe_forward,
    reason="Decides whether the gate must run, and finds it if a conversion has cleared or replaced it",
    remove_when="vLLM's runner looks its gate up where the model keeps it",
)
def _decide_gate(found: Any) -> Any:
    vllm_forward = _vllm_forward(found)

    @functools.wraps(found)
    def forward(self: Any, hidden_states: Any, router_logits: Any = None, *args: Any, **kwargs: Any) -> Any:
        layer = self._moe_plugin
        if layer is None:
            return found(self, hidden_states, router_logits, *args, **kwargs)
        if layer.inlines(hidden_states):
            logits = None if layer.gate.must_run(hidden_states, router_logits) else router_logits
            return vllm_forward(self, hidden_states, logits, *args, **kwargs)
        logits = layer.gate.logits_for_upstream(hidden_states, router_logits)
        return found(self, hidden_states, logits, *args, **kwargs)

    return forward


@patch(
    PATCHES,
    f"{RUNNER}._forward_entry",
    None,
    reason="The fast path: in place of the entry that `_select_forward` chose, which finds the layer by name",
    remove_when=PLUGGABLE,
)
def _enter_directly(_: None) -> property:
    def entry(self: Any) -> Any:
        return vars(self)["_forward_entry"] if self._moe_plugin is None else self._moe_plugin.enter

    def keep_upstream_entry(self: Any, upstream: Any) -> None:
        vars(self)["_forward_entry"] = upstream

    return property(entry, keep_upstream_entry)


@patch(
    PATCHES,
    f"{RUNNER}._encode_layer_name",
    ("self",),
    reason="A compiler that reads the name builds one graph for each layer",
    remove_when="vLLM's `forward` leaves the name to its entry",
)
def _defer_name(upstream: Any) -> Any:
    def _encode_layer_name(self: Any, wanted: bool = False) -> Any:
        return upstream(self) if wanted or self._moe_plugin is None else ""

    return _encode_layer_name


@patch(
    PATCHES,
    f"{RUNNER}._forward_impl",
    ("self", *INPUTS),
    reason="Runs our kernels inside vLLM's opaque op, for the layers that cannot be traced",
    remove_when=PLUGGABLE,
)
def _run_inside_op(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def _forward_impl(self: Any, hidden_states: Any, router_logits: Any, *args: Any, **kwargs: Any) -> Any:
        layer = self._moe_plugin
        if layer is None or not layer.serves(hidden_states):
            return upstream(self, hidden_states, router_logits, *args, **kwargs)
        return layer.run(hidden_states, router_logits if self.gate is None else None, *args, **kwargs)

    return _forward_impl
