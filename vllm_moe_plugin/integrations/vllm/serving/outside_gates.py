"""Blocks that call their gate themselves, before the runner. To be fused, such a gate must move inside."""

import functools
from typing import Protocol

import torch
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

# Each block's class, and its name for the gate.
BLOCKS = {
    "Ernie4_5_MoeMoE": "gate",
    "Glm4MoE": "gate",
    "GraniteMoeMoE": "gate",
    "MLPBlock": "router",  # gpt-oss
    "MiniMaxM2MoE": "gate",
    "MixtralMoE": "gate",
    "OlmoeMoE": "gate",
    "Qwen2MoeSparseMoeBlock": "gate",
}
# All that their `forward` may name. It then does nothing but reshape, call the gate and call the runner.
KNOWN_NAMES = frozenset(
    {"shape", "view", "hidden_size", "gate", "router", "experts"}
    # Under sequence parallelism, where no block is fused.
    | {"is_sequence_parallel", "sequence_parallel_chunk", "tensor_model_parallel_all_gather", "contiguous"}
    # gpt-oss multiplies by the gate's tensors itself on ROCm.
    | {"current_platform", "is_rocm", "rocm_unquantized_gemm", "weight", "bias"}
)


class OuterBlock(Protocol):
    """What the blocks in `BLOCKS` have in common."""

    experts: MoERunner
    hidden_size: int


def gate_name(block: torch.nn.Module) -> str | None:
    """Return the attribute that holds the block's gate, if the block is one that we know to do no more."""
    kind = vars(type(block)).get("vllm_class", type(block))
    name = BLOCKS.get(kind.__name__)
    if name is None or not kind.__module__.startswith("vllm.") or "forward" in vars(block):
        return None
    return name if set(kind.forward.__code__.co_names) <= KNOWN_NAMES else None


def move_gate_inside(block: torch.nn.Module) -> None:
    """Make the block hand its hidden states straight to the runner, for as long as that runs the gate."""
    if not hasattr(block, "vllm_class"):
        block.__class__ = _with_gate_inside(block.__class__)  # type: ignore[arg-type]


@functools.cache
def _with_gate_inside(kind: type[torch.nn.Module]) -> type:
    hidden_size_is_named = "hidden_size" in kind.forward.__code__.co_names

    def forward(block: OuterBlock, hidden_states: torch.Tensor) -> torch.Tensor:
        layer = block.experts._moe_plugin
        if layer is None or not layer.gate.owned:
            return kind.forward(block, hidden_states)
        if hidden_size_is_named:  # gpt-oss may be given padded rows
            hidden_states = hidden_states[..., : block.hidden_size]
        rows = hidden_states.reshape(-1, hidden_states.shape[-1])
        return block.experts(rows, rows).reshape(hidden_states.shape)

    # Under the same name, which quantisers go by.
    return type(
        kind.__name__, (kind,), {"forward": forward, "vllm_class": kind, "__module__": kind.__module__}
    )
