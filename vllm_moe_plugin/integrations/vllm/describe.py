"""Read a vLLM runner into a record. Each list names what is known to work; the rest is upstream's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...ops.checks import MAX_TOP_K, Unsupported
from ...ops.spec import Activation, Experts, Routing, SharedSlots, Work, check_expert_count, make_activation
from ...plan.record import LayerRecord
from .features import splits_sequences
from .weights import LayerWeights

CUSTOM_FUNCTION = "the model's own function"


def describe(
    runner: Any,
    source_of: Callable[[LayerWeights], Any] = lambda weights: weights,
    skips_padding: bool = False,
) -> tuple[LayerRecord, Any]:
    """The layer's record, and the source of its weights. Raises Unsupported."""
    config = runner.moe_config
    weights = weights_of(runner.routed_experts, runner.router)
    weights.skips_padding = skips_padding and weights.cached_layer is None  # a pool holds whole experts
    source = source_of(weights)
    experts = _checked(source)
    routing, foreign_router = routing_of(runner.router, config.num_experts)
    # Only vLLM knows which replica a token goes to, and which rows of a split sequence are padding.
    if routing and (config.moe_parallel_config.enable_eplb or splits_sequences(runner)):
        routing, foreign_router = None, f"vLLM's {type(runner.router).__name__}"
    shared = _shared_slots(runner, routing, experts)
    top_k = config.experts_per_token + (shared.experts if shared else 0)
    if top_k > MAX_TOP_K:
        raise Unsupported(f"top_k is {top_k}, and the limit is {MAX_TOP_K}")
    work = replace(Work.of(experts, top_k, config.in_dtype, routing is not None), converted=source.converted)
    biased = routing is not None and source.selection_bias() is not None
    offloaded = hasattr(runner.routed_experts, "cached_layer")
    return LayerRecord(work, routing, foreign_router, biased, shared, offloaded), source


def _shared_slots(runner: Any, routing: Routing | None, experts: Experts) -> SharedSlots | None:
    router, config = runner.router, runner.moe_config
    count = runner.routed_experts.expert_map_manager.num_fused_shared_experts
    if not (count or runner._fse_fuse_gate):
        return None
    appended = routing is not None and 0 < getattr(router, "num_fused_shared_experts", 0) == count
    gated = type(router).__name__ == "AiterSharedRoutedFusedMoERouter"
    if (
        not appended
        or experts.id_count != config.num_experts + count
        or (runner._fse_fuse_gate and not gated)
    ):
        raise Unsupported(
            "shared experts are fused into the routed table in a way that the plugin does not know"
        )
    weight = None if runner._fse_fuse_gate else float(getattr(router, "shared_expert_weight", 1.0))
    return SharedSlots(count, weight, config.ep_rank, config.ep_size)


def weights_of(layer: Any, router: Any = None) -> LayerWeights:
    try:
        return LayerWeights(layer, activation_of(layer), router)
    except ValueError as error:
        raise Unsupported(str(error)) from error


def experts_of(layer: Any) -> Experts:
    """Raises Unsupported."""
    return _checked(weights_of(layer))


def _checked(source: Any) -> Experts:
    try:
        experts = source.experts()
    except ValueError as error:
        raise Unsupported(str(error)) from error
    up, down = experts.matrices
    block = up.fp8_scales and up.fp8_scales.block
    if block and experts.gated and down.shape[2] % block[0]:
        raise Unsupported(f"gate and up each end in a partial FP8 block of {block[0]} rows")
    return experts


def activation_of(layer: Any) -> Activation:
    name, config = layer.activation.value, layer.moe_config
    limit, alpha, offset = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai_uninterleave":
        if limit is None:
            raise Unsupported("swigluoai_uninterleave has no swiglu_limit")
        alpha, offset = 1.0 if alpha is None else alpha, 0.0 if offset is None else offset
        return make_activation("swigluoai", True, False, limit=limit, alpha=alpha, up_offset=offset)
    if name == "swigluoai":
        return make_activation(name, True, True, limit=limit, alpha=alpha, up_offset=offset)
    # Models pass the neutral values; make_activation refuses any other that the activation does not take.
    options = dict(limit=limit, alpha=None if alpha == 1 else alpha, up_offset=offset or None)
    if name == "situ":
        if limit is not None or config.activation_situ_beta is None:
            raise Unsupported("situ needs activation_situ_beta, and takes no swiglu_limit")
        up_limit = config.activation_situ_linear_beta
        options.update(
            limit=config.activation_situ_beta, up_limit=up_limit if up_limit and up_limit > 0 else None
        )
    return make_activation(name.removesuffix("_no_mul"), not name.endswith("_no_mul"), False, **options)


def routing_of(router: Any, experts: int) -> tuple[Routing | None, str]:
    """Our routing, or the name of the router that stays in charge and feeds our experts."""
    name = type(router).__name__
    if name == "CustomRoutingRouter":
        return None, CUSTOM_FUNCTION
    if name not in (
        "FusedTopKRouter",
        "FusedTopKBiasRouter",
        "GroupedTopKRouter",
        "AiterSharedRoutedFusedMoERouter",
    ):
        return None, f"vLLM's {name}"
    if (
        getattr(router, "_hash_indices_table", None) is not None
        or getattr(router, "bias_vl", None) is not None
    ):
        return None, f"vLLM's {name}, which reads the token ids"
    groups, top_groups = getattr(router, "num_expert_group", 1), getattr(router, "topk_group", 1)
    if groups > 1 and (experts <= groups or experts % groups):
        return None, f"vLLM's {name}, which has its own rule for {groups} groups of {experts} experts"
    scale = float(getattr(router, "routed_scaling_factor", 1.0))
    try:
        routing = Routing(
            router.top_k, router.scoring_func, bool(router.renormalize), groups, top_groups, scale
        )
        check_expert_count(routing, experts)
    except ValueError as error:
        return None, f"vLLM's {name}, as {error}"
    return routing, ""
