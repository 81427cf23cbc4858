"""Describe a vLLM layer to the planner: its experts, its routing, and where its weights are."""

from collections.abc import Callable
from dataclasses import replace

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....ops.checks import MAX_TOP_K, Unsupported
from ....ops.spec import Experts, Routing, SharedSlots, Work, check_expert_count
from ....plan.layer import Source
from ....plan.record import LayerRecord
from .layer import activation_of, options_of_experts, options_of_router, reading
from .weights import LayerWeights

CUSTOM_FUNCTION = "the model's own function"


@reading()
def describe(
    runner: MoERunner,
    source_of: Callable[[LayerWeights], Source] = lambda weights: weights,
    skips_padding: bool = False,
) -> tuple[LayerRecord, Source]:
    """Return the layer's record, and the source of its weights. Raises Unsupported."""
    layer = runner.routed_experts
    config = runner.moe_config
    options = options_of_experts(layer)
    offloaded = layer.cached_layer is not None
    weights = weights_of(layer, runner.router)
    weights.skips_padding = skips_padding and not offloaded  # a pool holds whole experts
    source = source_of(weights)
    experts = _checked(source)

    routing, foreign_router = routing_of(runner.router, config.num_experts)
    # Only vLLM knows which replica a token goes to, and which rows of a split sequence are padding.
    if routing and (options.eplb or options.splits_sequences):
        routing = None
        foreign_router = f"vLLM's {type(runner.router).__name__}"
    shared = _shared_slots(runner, routing, experts)
    top_k = config.experts_per_token + (shared.experts if shared else 0)
    if top_k > MAX_TOP_K:
        raise Unsupported(f"top_k is {top_k}, and the limit is {MAX_TOP_K}")

    work = Work.of(experts, top_k, config.in_dtype, distinct=routing is not None)
    work = replace(work, converted=source.converted)
    biased = routing is not None and source.selection_bias() is not None
    return LayerRecord(work, routing, foreign_router, biased, shared, offloaded), source


def _shared_slots(runner: MoERunner, routing: Routing | None, experts: Experts) -> SharedSlots | None:
    """Describe the shared experts that vLLM has put at the end of the routed table, if there are any."""
    config = runner.moe_config
    count = runner.routed_experts.expert_map_manager.num_fused_shared_experts
    gated = runner._fse_fuse_gate
    if not (count or gated):
        return None
    router = options_of_router(runner.router) if routing else None
    reads_their_gate = type(runner.router).__name__ == "AiterSharedRoutedFusedMoERouter"
    is_appended = router is not None and count > 0 and router.shared_experts == count
    is_known = is_appended and experts.id_count == config.num_experts + count
    if router is None or not is_known or (gated and not reads_their_gate):
        raise Unsupported(
            "shared experts are fused into the routed table in a way that the plugin does not know"
        )
    return SharedSlots(count, None if gated else router.shared_weight, config.ep_rank, config.ep_size)


@reading()
def weights_of(layer: RoutedExperts, router: FusedMoERouter | None = None) -> LayerWeights:
    """Find a layer's weights. Raises Unsupported."""
    options_of_experts(layer)
    router_options = None if router is None else options_of_router(router)
    biased_router = router if router_options and router_options.takes_bias else None
    try:
        return LayerWeights(layer, activation_of(layer), biased_router)
    except ValueError as error:
        raise Unsupported(str(error)) from error


@reading()
def experts_of(layer: RoutedExperts) -> Experts:
    """Return a layer's experts as they now lie. Raises Unsupported."""
    return _checked(weights_of(layer))


def _checked(source: Source) -> Experts:
    try:
        experts = source.experts()
    except ValueError as error:
        raise Unsupported(str(error)) from error
    up, down = experts.matrices
    block = up.fp8_scales and up.fp8_scales.block
    if block and experts.gated and down.shape[2] % block[0]:
        raise Unsupported(f"gate and up each end in a partial FP8 block of {block[0]} rows")
    return experts


def routing_of(router: FusedMoERouter, experts: int) -> tuple[Routing | None, str]:
    """Return our routing, or else the name of the router that stays in charge and feeds our experts."""
    name = type(router).__name__
    if name == "CustomRoutingRouter":
        return None, CUSTOM_FUNCTION
    options = options_of_router(router)
    if options is None:
        return None, f"vLLM's {name}"
    if options.reads_token_ids:
        return None, f"vLLM's {name}, which reads the token ids"
    groups = options.groups
    if groups > 1 and (experts <= groups or experts % groups):
        return None, f"vLLM's {name}, which has its own rule for {groups} groups of {experts} experts"
    try:
        routing = Routing(
            options.top_k, options.scoring, options.renormalize, groups, options.top_groups, options.scale
        )
        check_expert_count(routing, experts)
    except ValueError as error:
        return None, f"vLLM's {name}, as {error}"
    return routing, ""
