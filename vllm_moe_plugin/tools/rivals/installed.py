"""The installed libraries that `bench` times the plugin beside."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from ...ops import Experts, Routing, route
from ...ops.formats import Weight
from ...ops.testing.bench import Contender, Forward

Router = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def installed_rivals(place: torch.device) -> dict[str, Contender]:
    wanted: dict[str, tuple[str, Contender]] = {"vLLM": ("vllm", _vllm), "AITER": ("aiter", _aiter)}
    if place.type != "cuda":
        forms = ("eager", "grouped_mm", "batched_mm")
        wanted = {
            f"transformers {form}": ("transformers", functools.partial(_transformers, form)) for form in forms
        }
    return {name: rival for name, (package, rival) in wanted.items() if importlib.util.find_spec(package)}


def _vllm_router(experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Router:
    from vllm.model_executor.layers.fused_moe.router.router_factory import create_fused_moe_router

    grouped = routing.num_groups > 1
    router = create_fused_moe_router(
        top_k=routing.top_k,
        global_num_experts=experts.id_count,
        renormalize=routing.renormalize,
        use_grouped_topk=grouped,
        num_expert_group=routing.num_groups if grouped else None,
        topk_group=routing.top_groups if grouped else None,
        scoring_func=routing.scoring,
        routed_scaling_factor=routing.scale,
        e_score_correction_bias=bias,
    )
    return lambda x, logits: router.select_experts(hidden_states=x, router_logits=logits)


def _vllm(experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
    """`TritonExperts`, which is what serves; `fused_experts` is another path."""
    from vllm.model_executor.layers.fused_moe import config, modular_kernel, prepare_finalize
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.v1.worker import workspace

    (up, down), choose = experts.matrices, _vllm_router(experts, routing, bias)
    if up.format.family == "ggml":
        return _gguf_plugin(up, down, choose)
    if not workspace.is_workspace_manager_initialized():
        workspace.init_workspace_manager(up.data.device)
    if up.format.bits:
        from .vllm_layer import contender

        return contender(experts, routing, bias)
    if up.format.shuffled or not (up.format.is_dense or up.format.is_fp8):
        raise NotImplementedError(f"vLLM's Triton kernel does not read {up.format.name}")
    activation = MoEActivation.SILU if experts.gated else MoEActivation.SILU_NO_MUL
    scheme = config.FUSED_MOE_UNQUANTIZED_CONFIG
    if (first := up.fp8_scales) and (second := down.fp8_scales):
        scheme = config.fp8_w8a8_moe_quant_config(
            first.grid,
            second.grid,
            per_act_token_quant=first.block is None,
            per_out_ch_quant=first.block is None,
            block_shape=first.block and list(first.block),
        )
    count, hidden, width = down.shape
    layer = config.FusedMoEConfig(
        num_experts=experts.id_count,
        experts_per_token=routing.top_k,
        hidden_dim=hidden,
        intermediate_size=width,
        num_local_experts=count,
        num_logical_experts=experts.id_count,
        activation=activation,
        device=up.data.device,
        routing_method=config.RoutingMethodType.Unspecified,
        moe_parallel_config=config.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=up.data.dtype if up.format.is_dense else torch.bfloat16,
    )
    kernel = modular_kernel.FusedMoEKernel(
        prepare_finalize.MoEPrepareAndFinalizeNoDPEPModular(), TritonExperts(layer, scheme)
    )
    options = activation, experts.id_count, experts.expert_map, False
    return lambda x, logits: kernel.apply(x, up.data, down.data, *choose(x, logits), *options)


def _gguf_plugin(up: Weight, down: Weight, choose: Router) -> Forward:
    """Its native kernels if they load, and its Triton ones under VLLM_GGUF_USE_CUDA=0."""
    if importlib.util.find_spec("vllm_gguf_plugin") is None:
        raise NotImplementedError("vllm-gguf-plugin is not installed")
    from gguf import GGMLQuantizationType
    from vllm_gguf_plugin.quantization.fused_moe import fused_moe_gguf

    types = [int(GGMLQuantizationType[weight.format.name]) for weight in (up, down)]
    return lambda x, logits: fused_moe_gguf(x, up.data, down.data, *choose(x, logits), *types, "silu")


def _aiter(experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
    from aiter import QuantType
    from aiter.fused_moe import fused_moe
    from aiter.ops.shuffle import shuffle_weight

    (up, down), choose = experts.matrices, _vllm_router(experts, routing, bias)
    options: dict[str, Any] = {}
    if (first := up.fp8_scales) and (second := down.fp8_scales) and first.block in (None, (128, 128)):
        kind = QuantType.per_1x128 if first.block else QuantType.per_Token
        options = dict(quant_type=kind, w1_scale=first.grid, w2_scale=second.grid)
    elif up.format.family != "dense":
        raise NotImplementedError(f"AITER is not timed on {up.format.name}")
    if not experts.gated or experts.expert_map is not None:
        raise NotImplementedError("AITER is timed only on gated experts, on one rank")
    tables = [
        each.data if each.format.shuffled else shuffle_weight(each.data.contiguous(), layout=(16, 16))
        for each in (up, down)
    ]
    for table in tables:
        vars(table)["is_shuffled"] = True  # AITER chooses its kernel by this
    return lambda x, logits: fused_moe(x, *tables, *choose(x, logits), **options)


def _transformers(form: str, experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
    """Its experts behind our router, so that only the experts differ."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    if not experts.matrices[0].format.is_dense or not experts.gated or experts.expert_map is not None:
        raise NotImplementedError("transformers runs only gated dense experts on one rank")
    count, hidden, width = experts.matrices[1].shape
    config = MixtralConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=width)
    config._experts_implementation = form
    with torch.device("meta"):
        module = MixtralExperts(config)
    module.gate_up_proj, module.down_proj = (
        torch.nn.Parameter(each.data, False) for each in (experts.matrices)
    )

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        copied = len(x) * routing.top_k * module.gate_up_proj[0].nbytes
        if form == "batched_mm" and copied > 1 << 30:
            raise MemoryError(f"it would copy {copied >> 30} GiB of weights")
        weights, ids = route(logits, routing, bias, "torch")
        return module(x, ids.long(), weights.to(x.dtype))

    return forward
