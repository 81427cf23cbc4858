"""Which part of a checkpoint's experts a rank holds."""

import math

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from ..upstream.methods import entry_for, method_of

MXFP4_BLOCK = 32


def stored_method(layer: RoutedExperts) -> FusedMoEMethodBase:
    """Return the method whose format the file has. vLLM may quantise that anew as it loads."""
    method = method_of(layer)
    return getattr(method, "requantization_source", None) or method


def experts_here(layer: RoutedExperts) -> dict[int, int]:
    """Return each routed expert that this rank holds, and its row."""
    count = layer.moe_config.num_experts
    rows = range(count) if layer._expert_map is None else layer._expert_map[:count].tolist()
    return {expert: row for expert, row in enumerate(rows) if row >= 0}


def span_of(layer: RoutedExperts, width: int) -> range:
    """Return this rank's part of an unsharded width. Ranks of MXFP4 and of padded FP8 take whole blocks."""
    config = layer.moe_config
    block = MXFP4_BLOCK if entry_for(stored_method(layer)).kind == "mxfp4" else 1
    each = math.ceil(width / config.tp_size / block) * block
    if vars(config).get("tp_shard_with_padding"):  # older releases never pad so
        each = config.intermediate_size_per_partition
    return range(min(config.tp_rank * each, width), min((config.tp_rank + 1) * each, width))


def own_rows(layer: RoutedExperts, role: str, total: int) -> range:
    """Return this rank's part of a matrix's rows in the file."""
    if role == "down":
        return range(total)
    parts = 2 if role == "gate_up" else 1
    span = span_of(layer, total // parts)
    return range(parts * span.start, parts * span.stop)


def present_slots(layer: RoutedExperts, first_slot: int) -> list[int]:
    """Return every slot in which EPLB now keeps the expert that a loader would put into that one.

    vLLM loads by the first placement, in which slot n has expert n, and the spare slots have copies. The
    loaders of some drafts forget the copies.
    """
    state = layer.eplb_state
    if state is None or layer.expert_map_manager.num_fused_shared_experts:
        return [first_slot]
    experts = layer.moe_config.num_logical_experts
    if first_slot >= experts:
        return []
    if state.logical_to_physical_map is None:
        return list(range(first_slot, layer.moe_config.num_experts, experts))
    replicas = int(state.logical_replica_count[first_slot])
    return state.logical_to_physical_map[first_slot, :replicas].tolist()
