"""What a model that has been built needs of its card. Serving and `explain` both ask this."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....plan.memory import GIB, Budget

FIXED_WORKING_BYTES = 3 * GIB // 2  # the runtime, libraries' workspaces and captured graphs


def runners_of(model: torch.nn.Module) -> list[Any]:
    return [each for each in model.modules() if isinstance(each, MoERunner)]


def tables_of(layer: Any) -> list[torch.Tensor]:
    """The parameters that have a row for each expert."""
    return [
        each
        for name, each in layer._parameters.items()
        if name.startswith(("w13_", "w2_")) and _is_built(each) and each.dim() > 1 and each.numel()
    ]


def table_bytes(layer: Any) -> int:
    return _bytes_of(tables_of(layer))


def _is_built(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not torch.nn.parameter.is_lazy(tensor)


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    """With any padding between rows."""
    return sum(
        max(each.nbytes, len(each) * each.stride(0) * each.itemsize if each.dim() else 0) for each in tensors
    )


def budget_of(
    model: torch.nn.Module, config: Any, card_bytes: int, layers: list[int], unbuilt: int
) -> Budget:
    """`layers` has the bytes of each one's experts, and `unbuilt` those of weights yet to be made."""
    runners, cache, scheduler = runners_of(model), config.cache_config, config.scheduler_config
    tables = {id(each) for runner in runners for each in tables_of(runner.routed_experts)}
    others = (each for each in (*model.parameters(), *model.buffers()) if _is_built(each))
    sizes = [(each.moe_config.hidden_dim, each.moe_config.experts_per_token) for each in runners]
    row = max((2 * hidden * (2 * top_k + 16) for hidden, top_k in sizes), default=0)
    logits = 16 * scheduler.max_num_seqs * config.model_config.get_vocab_size()
    context = cache.kv_cache_memory_bytes or _context_bytes(model, config)
    utilisation = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    return Budget(
        card=int(card_bytes * utilisation),
        other_weights=unbuilt + sum(each.nbytes for each in others if id(each) not in tables),
        working=context + FIXED_WORKING_BYTES + row * scheduler.max_num_batched_tokens + logits,
        layers=tuple(layers),
    )


def _context_bytes(model: torch.nn.Module, vllm_config: Any) -> int:
    """The KV cache of the longest request, and a tenth for padding to equal groups of layers."""
    getter = (
        "get_kv_cache_config" if hasattr(AttentionLayerBase, "get_kv_cache_config") else "get_kv_cache_spec"
    )
    needs = (
        getattr(each, getter)(vllm_config) for each in model.modules() if isinstance(each, AttentionLayerBase)
    )
    return int(1.1 * sum(each.max_memory_usage_bytes(vllm_config) for each in needs if each))
