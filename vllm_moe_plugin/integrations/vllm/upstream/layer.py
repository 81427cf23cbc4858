"""Read vLLM's config, a layer and its router into typed records. No read here has a default."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from ....ops.checks import Unsupported
from ....ops.offload.pool import CachedLayer
from ....ops.spec import Activation, make_activation
from . import fields

RUNNERS = ("MoERunner", "TransformersMoERunner")
ALL_GATHER = "allgather_reducescatter"


class Extended:
    """What the plugin's subclass adds to vLLM's `RoutedExperts`, as far as its readers must know."""

    moe_config: FusedMoEConfig
    vllm_config: VllmConfig
    unknown_options: tuple[str, ...] = ()
    cached_layer: CachedLayer | None = None  # its share of the pool, if its tables are in host memory
    rows_interleaved = False  # whether Gaudi's runner has made gate's and up's rows alternate
    ggml_pair: tuple[str, str, int, bool] | None = None  # for a `GgufPair`, if gate and up differ in type


@dataclass(frozen=True)
class Options:
    """The features that a layer uses. Those with defaults show only once the layer, or its runner, stands."""

    dp_size: int
    splits_sequences: bool
    other_all2all: str  # the back end that moves tokens between ranks, unless it gathers them all
    dispatch_flag: str  # the flag of an option that changes how a step is dispatched
    lora: bool
    fully_sharded_loras: bool
    eplb: bool
    batch_invariant: bool
    moe_backend: str
    cpu_offload_gb: float
    offload_group_size: int

    emulates_activations: bool = False
    defers_sum: bool = False

    fuses_shared_experts: bool = False  # into the routed table
    monolithic: bool = False
    reduces: bool = False
    on_the_cpu: bool = False
    transforms: bool = False  # whether the routed experts' input or output passes through another module

    @property
    def dispatches(self) -> bool:
        return self.dp_size > 1 or self.splits_sequences


class RouterOptions(NamedTuple):
    """What one of vLLM's four plain routers has been told."""

    top_k: int
    scoring: str
    renormalize: bool
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    takes_bias: bool = False
    reads_token_ids: bool = False
    shared_experts: int = 0  # that it appends to each token's choice
    shared_weight: float = 1.0


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Turn the lack of an attribute into a reason to leave the layer."""
    try:
        yield
    except AttributeError as error:
        raise Unsupported(f"this vLLM has moved a name that the plugin reads ({error})") from error


def refuse_unknown(names: tuple[str, ...]) -> None:
    if names:
        raise Unsupported(f"the plugin does not know {', '.join(names)}, which may change the result")


@reading()
def options_of_engine(config: VllmConfig) -> Options:
    """Read what the arguments show, before any worker has started. Raises Unsupported."""
    parallel = config.parallel_config
    lora = config.lora_config
    splits_sequences = parallel.prefill_context_parallel_size > 1
    moves_tokens = parallel.enable_expert_parallel and (parallel.data_parallel_size > 1 or splits_sequences)
    flags = {"--enable-dbo": parallel.enable_dbo, "--enable-elastic-ep": parallel.enable_elastic_ep}
    return Options(
        dp_size=parallel.data_parallel_size,
        splits_sequences=splits_sequences,
        other_all2all=_unless_all_gather(parallel.all2all_backend) if moves_tokens else "",
        dispatch_flag=next((flag for flag, is_set in flags.items() if is_set), ""),
        lora=lora is not None,
        # With target modules, only a layer can tell whether it is among them.
        fully_sharded_loras=lora is not None and lora.fully_sharded_loras and not lora.target_modules,
        eplb=parallel.enable_eplb,
        batch_invariant=envs.VLLM_BATCH_INVARIANT,
        moe_backend=config.kernel_config.moe_backend,
        cpu_offload_gb=config.offload_config.uva.cpu_offload_gb,
        offload_group_size=config.offload_config.prefetch.offload_group_size,
    )


def _unless_all_gather(backend: str) -> str:
    return "" if backend == ALL_GATHER else backend


@reading()
def options_of_experts(layer: RoutedExperts) -> Options:
    """Read what a layer shows even before its method is chosen. Raises Unsupported."""
    if not isinstance(layer, Extended):
        raise Unsupported(f"the model has its own experts, {type(layer).__name__}")
    config = layer.moe_config
    parallel = config.moe_parallel_config
    refuse_unknown(
        layer.unknown_options
        + fields.unknown("FusedMoEConfig", fields.attribute_names(config), fields.CONFIG)
        + fields.unknown("FusedMoEParallelConfig", fields.attribute_names(parallel), fields.PARALLEL_CONFIG)
    )
    if type(config).__name__ != "FusedMoEConfig":
        raise Unsupported(f"the model has its own config of experts, {type(config).__name__}")
    return replace(
        options_of_engine(layer.vllm_config),
        dp_size=config.dp_size,
        splits_sequences=config.is_sequence_parallel or config.pcp_size > 1,
        other_all2all=_unless_all_gather(parallel.all2all_backend) if parallel.use_all2all_kernels else "",
        lora=config.is_lora_enabled,
        fully_sharded_loras=config.is_lora_enabled and layer.vllm_config.lora_config.fully_sharded_loras,
        eplb=parallel.enable_eplb,
        moe_backend=config.moe_backend,
        # Older releases lack this field. Under another name, it would have been refused above.
        emulates_activations="qat_activation_key" in vars(config) and config.qat_activation_key is not None,
        defers_sum=config.use_deferred_moe_finalize,
    )


@reading()
def options_of_runner(runner: MoERunner) -> Options:
    """Read all of a loaded layer's features. Raises Unsupported."""
    if type(runner).__name__ not in RUNNERS or not hasattr(type(runner), "unknown_options"):
        raise Unsupported(f"the model has its own runner, {type(runner).__name__}")
    refuse_unknown(runner.unknown_options)
    layer = runner.routed_experts
    return replace(
        options_of_experts(layer),
        fuses_shared_experts=runner._fse_fuse_gate or layer.expert_map_manager.num_fused_shared_experts > 0,
        monolithic=runner.is_monolithic,
        reduces=runner._fused_output_is_reduced,
        on_the_cpu=any("_vllm_is_uva_offloaded" in vars(table) for table in layer.parameters()),
        transforms=runner.routed_input_transform is not None or runner.routed_output_transform is not None,
    )


@reading()
def options_of_router(router: FusedMoERouter) -> RouterOptions | None:
    """Read a router, or return None if it is of another kind. Raises Unsupported."""
    kind = type(router).__name__
    if kind not in fields.ROUTERS:
        return None
    names = fields.attribute_names(router) - {"_compute_routing"}  # which the plugin sets under dispatch
    refuse_unknown(fields.unknown(kind, names, fields.ROUTERS[kind]))
    plain = RouterOptions(router.top_k, router.scoring_func, bool(router.renormalize))
    if kind == "FusedTopKRouter":
        return plain
    plain = plain._replace(shared_experts=router.num_fused_shared_experts)
    if kind == "AiterSharedRoutedFusedMoERouter":
        return plain
    scaled = plain._replace(scale=float(router.routed_scaling_factor), takes_bias=True)
    if kind == "GroupedTopKRouter":
        return scaled._replace(groups=router.num_expert_group, top_groups=router.topk_group)
    return scaled._replace(
        reads_token_ids=router._hash_indices_table is not None or router.bias_vl is not None,
        shared_weight=float(router.shared_expert_weight),
    )


@reading()
def activation_of(layer: RoutedExperts) -> Activation:
    """Read a layer's activation. Raises ValueError."""
    name = layer.activation.value
    limit = layer.swiglu_limit
    alpha = layer.swiglu_alpha
    offset = layer.swiglu_beta
    if name == "swigluoai_uninterleave":
        if limit is None:
            raise Unsupported("swigluoai_uninterleave has no swiglu_limit")
        alpha = 1.0 if alpha is None else alpha
        return make_activation("swigluoai", True, False, limit=limit, alpha=alpha, up_offset=offset or 0.0)
    if name == "swigluoai":
        return make_activation(name, True, True, limit=limit, alpha=alpha, up_offset=offset)

    # Models pass the neutral values. `make_activation` refuses any other that the activation does not take.
    options = dict(limit=limit, alpha=None if alpha == 1 else alpha, up_offset=offset or None)
    if name == "situ":
        gate_limit = layer.moe_config.activation_situ_beta
        up_limit = layer.moe_config.activation_situ_linear_beta
        if limit is not None or gate_limit is None:
            raise Unsupported("situ needs activation_situ_beta, and takes no swiglu_limit")
        options.update(limit=gate_limit, up_limit=up_limit if up_limit and up_limit > 0 else None)
    return make_activation(name.removesuffix("_no_mul"), not name.endswith("_no_mul"), False, **options)


def tables_by_name(layer: RoutedExperts) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers that belong to one of the two matrices."""
    held = layer._parameters | layer._buffers
    return {
        name: each for name, each in held.items() if name.startswith(("w13_", "w2_")) and each is not None
    }


def ending_of(name: str) -> str:
    """Return what follows w13_ or w2_ in the name of a table."""
    return name.partition("_")[2]
