"""vLLM as a rival: a real block, which chooses, prepares and runs its own gate, router and kernels."""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm import distributed
from vllm._aiter_ops import rocm_aiter_ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker import workspace

from ...integrations.vllm.loading import owning
from ...ops import Experts, Routing
from ...ops.block import Block, Gate
from ...ops.checks import DTYPES
from ...ops.formats.fp8 import FN
from ...plan.subject import Batch, Subject
from .harness import BlockCall
from .random_layer import RandomLayer

FLOAT8 = dict(type="float", num_bits=8, symmetric=True)
FP8_BY_CHANNEL = dict(
    targets=["Linear"],
    weights=FLOAT8 | dict(strategy="channel"),
    input_activations=FLOAT8 | dict(strategy="token", dynamic=True),
)


@functools.cache
def _one_rank() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    distributed.init_distributed_environment(1, 0, f"file://{folder.name}/ranks", 0, "gloo")
    distributed.ensure_model_parallel_initialized(1, 1)
    return folder


def _checkpoint(weight: Any) -> tuple[str, dict[str, Any], dict[str, torch.Tensor]]:
    """Return the name and config of a vLLM method that loads this table, and the parameters to give it."""
    family = weight.format.family
    if family == "dense":
        return "", {}, {"weight": weight.decode(slice(None), weight.data.dtype)}
    if family == "fp8":
        plain = dataclasses.replace(weight, data=weight.codes(slice(None))).to(FN)
        if plain.block:
            config = dict(
                quant_method="fp8", activation_scheme="dynamic", weight_block_size=list(plain.block)
            )
            return "fp8", config, {"weight": plain.data, "weight_scale_inv": plain.scale}
        config = dict(format="float-quantized", config_groups={"all": FP8_BY_CHANNEL})  # type: ignore[dict-item]
        return "compressed-tensors", config, {"weight": plain.data, "weight_scale": plain.fp8_scales.grid}
    if family == "int":
        found = {"qweight": weight.data, "scales": weight.scale}
        zero = weight.zero
        if zero is not None:
            found["qzeros"] = zero if weight.bits == 8 else zero[:, 0::2] | zero[:, 1::2] << 4
        given = dict(quant_method="gptq", bits=weight.bits, group_size=weight.group, sym=zero is None)
        return "moe_wna16", given, found
    if family == "exllama":  # vLLM's own choice of kernel then shuffles them again
        nibbles = weight.codes(slice(None)).to(torch.uint8)
        words = (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).contiguous().view(torch.int32)
        weights = dict(type="int", num_bits=4, symmetric=True, strategy="group", group_size=weight.group)
        group = dict(targets=["Linear"], weights=weights)
        config = dict(format="pack-quantized", config_groups={"all": group})  # type: ignore[dict-item]
        return "compressed-tensors", config, {"weight_packed": words, "weight_scale": weight.scale}
    if family == "mxfp4":
        return "mxfp4", {}, {"weight": weight.data, "weight_scale": weight.scale}
    if family == "nvfp4":
        found = {"weight": weight.data, "weight_scale": weight.scale, "weight_scale_2": weight.global_scale}
        return "modelopt_fp4", dict(quant_algo="NVFP4", group_size=16), found
    if family != "ggml" or importlib.util.find_spec("vllm_gguf_plugin") is None:
        raise NotImplementedError(f"no installed kernel of vLLM's or its plugins' reads {weight.format.name}")
    importlib.import_module("vllm_gguf_plugin").register()
    return "gguf", {}, {}


@contextlib.contextmanager
def _with_aiter(on: bool) -> Iterator[None]:
    with mock.patch.dict("os.environ", VLLM_ROCM_USE_AITER=str(int(on))):
        rocm_aiter_ops.refresh_env_variables()
        yield
    rocm_aiter_ops.refresh_env_variables()


def _as_first_rank(experts: Experts) -> contextlib.AbstractContextManager[object]:
    """Make vLLM build the layer as the first of the ranks that these experts are spread over."""
    one_rank = factory.make_parallel_config
    local_experts = experts.matrices[1].shape[0]
    ranks = math.ceil(experts.id_count / local_experts)
    changes = dict(ep_size=ranks, use_ep=True) if ranks > 1 else {}
    return mock.patch.object(
        factory, "make_parallel_config", lambda **given: dataclasses.replace(one_rank(**given), **changes)
    )


def build(
    experts: Experts,
    routing: Routing,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    aiter: bool = False,
    block: Block = Block(),  # noqa: B008
) -> tuple[Any, VllmConfig]:
    """Build vLLM's runner with these weights, and return it with the config that it needs."""
    down = experts.matrices[1]
    config = VllmConfig()
    method, scheme, _ = _checkpoint(down)
    if not aiter and down.format.family in ("dense", "fp8"):
        config.kernel_config.moe_backend = "triton"  # which is what AMD gets, and what its files tune
    groups = dict(use_grouped_topk=True, num_expert_group=routing.num_groups, topk_group=routing.top_groups)
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.no_grad(), _with_aiter(aiter):
        _one_rank()
        if not workspace.is_workspace_manager_initialized():
            workspace.init_workspace_manager(down.data.device)
        with (
            down.data.device,
            _as_first_rank(experts),
            mock.patch.object(owning, "_should_own", lambda _: False),
        ):
            runner = factory.FusedMoEFactory(
                num_experts=experts.id_count,
                top_k=routing.top_k,
                hidden_size=down.shape[1],
                intermediate_size=down.shape[2],
                params_dtype=dtype,
                activation="silu" if experts.gated else "silu_no_mul",
                renormalize=routing.renormalize,
                scoring_func=routing.scoring,
                routed_scaling_factor=routing.scale,
                e_score_correction_bias=bias,
                quant_config=get_quantization_config(method).from_config(scheme) if method else None,
                prefix="model.layers.0.mlp.experts",
                gate=block.gate and _gate(block.gate),
                shared_experts=_shared_expert(block),
                **(groups if routing.num_groups > 1 else {}),
            )
        runner.routed_scaling_factor = block.routed_scale
        layer = runner.routed_experts
        if getattr(layer.quant_method, "owned", False):
            raise NotImplementedError("vLLM has no kernel for it on this card")
        _load(layer, "w13", experts.matrices[0], 2 if experts.gated else 1)
        _load(layer, "w2", down, 1)
        layer.quant_method.process_weights_after_loading(layer)
    return runner, config


def _gate(gate: Gate) -> GateLinear:
    experts, hidden = gate.weight.shape
    has_bias = gate.bias is not None
    module = GateLinear(
        hidden, experts, has_bias, out_dtype=gate.logits_dtype, params_dtype=gate.weight.dtype
    )
    module.weight.copy_(gate.weight)
    if gate.bias is not None:
        module.bias.copy_(gate.bias)
    module.quant_method.process_weights_after_loading(module)
    return module


def _shared_expert(block: Block) -> Qwen3MoeMLP | None:
    if block.shared is None:
        return None
    up, down = block.shared.matrices
    if down.format.family not in ("dense", "fp8") or block.shared_scale != 1:
        raise NotImplementedError("vLLM's block is built only with a plain shared expert, in 16 bits or FP8")
    _, hidden, width = down.shape
    own_gate = None
    if block.shared_gate is not None:
        own_gate = ReplicatedLinear(hidden, 1, bias=False)
        own_gate.weight.copy_(block.shared_gate)
    method, scheme, _ = _checkpoint(down)
    quant_config = get_quantization_config(method).from_config(scheme) if method else None
    prefix = "model.layers.0.mlp.shared_expert"
    module = Qwen3MoeMLP(hidden, width, "silu", quant_config, False, own_gate, prefix=prefix)
    for linear, weight in ((module.gate_up_proj, up), (module.down_proj, down)):
        for name, tensor in _checkpoint(weight)[2].items():
            getattr(linear, name).copy_(tensor[0])
        linear.quant_method.process_weights_after_loading(linear)
    return module


def _load(layer: Any, prefix: str, weight: Any, halves: int) -> None:
    """Copy a table into the layer's parameters that start with `prefix`. Gate and up are two `halves`."""
    if weight.format.family == "ggml":
        from gguf import GGMLQuantizationType

        setattr(layer, f"{prefix}_qweight", torch.nn.Parameter(weight.data, requires_grad=False))
        getattr(layer, f"{prefix}_qweight_type").weight_type = int(GGMLQuantizationType[weight.format.name])
    for name, tensor in _checkpoint(weight)[2].items():
        parameter = getattr(layer, f"{prefix}_{name}").data
        if tensor.dim() == 1:
            parameter.copy_(tensor[:, None] if parameter.dim() == 2 else tensor)
            continue
        # vLLM may have padded gate, up and the rows.
        for room, part in zip(parameter.chunk(halves, 1), tensor.chunk(halves, 1), strict=True):
            room[:, : part.shape[1], : part.shape[2]] = part
    if getattr(layer, f"{prefix}_input_scale", None) is not None:
        getattr(layer, f"{prefix}_input_scale").fill_(1 / 256)  # room for activations of 10


def contender(aiter: bool, layer: RandomLayer, subject: Subject) -> BlockCall:
    """Build vLLM's whole block from one copy of the weights, with AITER or without."""
    experts = subject.source.experts()
    block = subject.surroundings.block() or Block()
    runner, config = build(experts, layer.routing, layer.bias, DTYPES[layer.shape.dtype], aiter, block)
    method = runner.routed_experts.quant_method
    if aiter and not any("AITER" in getattr(choice, "name", "") for choice in vars(method).values()):
        raise NotImplementedError(f"vLLM does not give {experts.matrices[0].format.name} to AITER here")

    def forward(batch: Batch) -> torch.Tensor:
        with set_forward_context(None, config), _with_aiter(aiter):
            return runner(batch.x, batch.logits if block.gate is None else batch.x)

    return forward
