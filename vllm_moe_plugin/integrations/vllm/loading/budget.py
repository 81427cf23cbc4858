"""What a model that has been built needs of its card. Serving and `explain` both ask this."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ....plan.memory import GIB, Budget

FIXED_WORKING_BYTES = 3 * GIB // 2  # the runtime, libraries' workspaces and captured graphs
LOGIT_BYTES = 16  # the sampler holds about four copies, in fp32
CACHE_PADDING = 1.1  # to equal groups of layers


class Sized(NamedTuple):
    """A model that has been built, and the bytes of any weights that its loader has yet to make."""

    model: torch.nn.Module
    unbuilt: int = 0


class CardMemory(NamedTuple):
    total: int
    available: int  # less what other programs hold, such as a desktop


def runners_of(model: torch.nn.Module) -> list[MoERunner]:
    return [each for each in model.modules() if isinstance(each, MoERunner)]


def tables_of(layer: RoutedExperts) -> list[torch.Tensor]:
    """Return the parameters that have a row for each expert. One with two names comes once."""
    return [
        each
        for name, each in layer.named_parameters(recurse=False)
        if name.startswith(("w13_", "w2_")) and _is_built(each) and each.dim() > 1 and each.numel()
    ]


def table_bytes(layer: RoutedExperts) -> int:
    """Return the size of a layer's tables, with any padding between their rows."""
    return sum(max(each.nbytes, len(each) * each.stride(0) * each.itemsize) for each in tables_of(layer))


def budget_of(
    target: Sized, draft: Sized | None, config: VllmConfig, card: CardMemory, layers: Sequence[int]
) -> Budget:
    """Work out what a rank needs. `layers` has the bytes of the experts in each of the target's layers."""
    runners = runners_of(target.model)
    tables = [each for runner in runners for each in tables_of(runner.routed_experts)]
    models = [each.model for each in (target, draft) if each is not None]
    cache = config.cache_config
    working = cache.kv_cache_memory_bytes or _cache_bytes(models, config)
    working += FIXED_WORKING_BYTES + _activation_bytes(runners, config)

    draft_bytes = 0
    if draft is not None:
        replaced = _replaced_by_the_targets(draft.model, config)
        draft_bytes = draft.unbuilt + _bytes_of(draft.model, without=replaced + _tensors_of(target.model))
        # They are on the card while the draft loads, which is before there is a KV cache.
        working = max(working, sum(each.nbytes for each in replaced))

    utilisation = getattr(cache, "resolved_gpu_memory_utilization", cache.gpu_memory_utilization)
    return Budget(
        card=min(int(card.total * utilisation), card.available),
        other_weights=target.unbuilt + _bytes_of(target.model, without=tables),
        working=working,
        layers=tuple(layers),
        draft=draft_bytes,
    )


def _is_built(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor)


def _tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return [each for each in (*module.parameters(), *module.buffers()) if _is_built(each)]


def _bytes_of(model: torch.nn.Module, without: Iterable[torch.Tensor]) -> int:
    left_out = set(map(id, without))
    return sum(each.nbytes for each in _tensors_of(model) if id(each) not in left_out)


def _replaced_by_the_targets(draft: torch.nn.Module, config: VllmConfig) -> list[torch.Tensor]:
    """Return an MTP draft's embedding and output matrix. Any other draft may keep its own."""
    if config.speculative_config.method != "mtp":
        return []
    modules = [each for each in draft.modules() if isinstance(each, VocabParallelEmbedding)]
    return [tensor for module in modules for tensor in _tensors_of(module)]


def _activation_bytes(runners: list[MoERunner], config: VllmConfig) -> int:
    """Estimate the largest batch's activations, and the logits of every sequence."""
    scheduler = config.scheduler_config
    layers = [runner.moe_config for runner in runners]
    token_bytes = max((2 * each.hidden_dim * (2 * each.experts_per_token + 16) for each in layers), default=0)
    drafted = config.speculative_config.num_speculative_tokens if config.speculative_config else 0
    logits = scheduler.max_num_seqs * (1 + drafted) * config.model_config.get_vocab_size()
    return token_bytes * scheduler.max_num_batched_tokens + LOGIT_BYTES * logits


def _cache_bytes(models: list[torch.nn.Module], config: VllmConfig) -> int:
    """Return the smallest KV cache that vLLM starts with. It holds one request of the longest length."""
    longest_request = 0
    states = []  # the bytes of one sequence's state, in each layer that keeps one in place of keys
    attention_layers = 0
    for layer in (each for model in models for each in model.modules()):
        if not isinstance(layer, AttentionLayerBase):
            continue
        if hasattr(AttentionLayerBase, "get_kv_cache_config"):
            needs = layer.get_kv_cache_config(config)
            spec = needs and needs.spec
        else:
            needs = spec = layer.get_kv_cache_spec(config)
        if not needs:
            continue
        longest_request += needs.max_memory_usage_bytes(config)
        if isinstance(layer, MambaBase):
            states.append(spec.page_size_bytes)
        else:
            attention_layers += 1

    # To capture graphs, vLLM wants a block for each sequence. A block has a state for each layer of a group,
    # and a group has as many layers as the rarer kind.
    blocks = 0
    if states and not config.model_config.enforce_eager:
        group = min(len(states), attention_layers or len(states))
        blocks = config.scheduler_config.max_num_seqs * group * max(states)
    return int(CACHE_PADDING * max(longest_request, blocks))
