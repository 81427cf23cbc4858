"""Mixture-of-experts layers for vLLM on ROCm and Gaudi. The kernels are in `vllm_moe_plugin.ops`."""

from typing import Any

__all__ = ["__version__", "register_transformers", "report"]
__version__ = "0.4.0"


def register_transformers() -> None:
    """Let transformers' models take `experts_implementation="vllm_moe"`."""
    from .integrations.transformers import register

    register()


def report(llm: Any) -> list[dict[str, Any]]:
    """For each rank of a `vllm.LLM`: what runs its MoE layers, and what that gained."""
    return llm.collective_rpc("moe_plugin_report")
