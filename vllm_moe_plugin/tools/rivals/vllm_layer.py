"""A real vLLM layer as a rival, for the formats that only its own loading can prepare."""

import functools
import tempfile
from typing import Any

import torch
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

from ...ops import Experts, Routing
from ...ops.testing.bench import Forward


@functools.cache
def _one_rank() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{folder.name}/ranks", 0, "gloo")
    distributed.ensure_model_parallel_initialized(1, 1)
    return folder


def _scheme(weight: Any) -> Any:
    family = weight.format.family
    if family == "int":
        given = dict(quant_method="gptq", bits=weight.bits, group_size=weight.group, sym=weight.zero is None)
        return get_quantization_config("moe_wna16").from_config(given)
    if family == "mxfp4":
        return get_quantization_config("mxfp4").from_config({})
    return get_quantization_config("modelopt_fp4").from_config(dict(quant_algo="NVFP4", group_size=16))


def _parameters(weight: Any) -> dict[str, torch.Tensor]:
    if weight.format.family != "int":
        outer = {} if weight.global_scale is None else {"weight_scale_2": weight.global_scale}
        return {"weight": weight.data, "weight_scale": weight.scale, **outer}
    found = {"qweight": weight.data, "scales": weight.scale}
    if (zero := weight.zero) is not None:
        found["qzeros"] = zero if weight.bits == 8 else zero[:, 0::2] | zero[:, 1::2] << 4
    return found


def build(experts: Experts, routing: Routing, bias: torch.Tensor | None) -> tuple[Any, VllmConfig]:
    if not experts.gated or experts.expert_map is not None:
        raise NotImplementedError("vLLM's low-bit kernels are timed only on gated experts, on one rank")
    (count, hidden, width), config = experts.matrices[1].shape, VllmConfig()
    groups = dict(use_grouped_topk=True, num_expert_group=routing.num_groups, topk_group=routing.top_groups)
    place = experts.matrices[1].data.device
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        _one_rank()
        with place:
            runner = FusedMoEFactory(
                *(count, routing.top_k, hidden, width),
                renormalize=routing.renormalize,
                scoring_func=routing.scoring,
                routed_scaling_factor=routing.scale,
                e_score_correction_bias=bias,
                quant_config=_scheme(experts.matrices[1]),
                prefix="model.layers.0.mlp.experts",
                **(groups if routing.num_groups > 1 else {}),
            )
        layer = runner.routed_experts
        if getattr(layer.quant_method, "owned", False):
            raise NotImplementedError("vLLM has no kernel for it on this card")
        for prefix, weight, halves in zip(("w13", "w2"), experts.matrices, (2, 1), strict=True):
            for name, tensor in _parameters(weight).items():
                _fill(getattr(layer, f"{prefix}_{name}").data, tensor, halves)
            if hasattr(layer, f"{prefix}_input_scale"):
                getattr(layer, f"{prefix}_input_scale").fill_(1 / 256)  # room for activations of 10
        layer.quant_method.process_weights_after_loading(layer)
    return runner, config


def _fill(parameter: torch.Tensor, tensor: torch.Tensor, halves: int) -> None:
    """vLLM may have padded gate, up and the rows."""
    if tensor.dim() == 1:
        parameter.copy_(tensor[:, None] if parameter.dim() == 2 else tensor)
        return
    for room, part in zip(parameter.chunk(halves, 1), tensor.chunk(halves, 1), strict=True):
        room[:, : part.shape[1], : part.shape[2]] = part


def contender(experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
    runner, config = build(experts, routing, bias)

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        with set_forward_context(None, config):
            return runner(x, logits)

    return forward
