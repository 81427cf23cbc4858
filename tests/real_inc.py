"""Intel Neural Compressor's real FP8 conversion, on the CPU. Import this before the Habana stand-in."""

import contextlib
from unittest import mock

import torch
from neural_compressor.torch.algorithms.fp8_quant._core import patching_common
from neural_compressor.torch.algorithms.fp8_quant._quant_common import helper_modules
from neural_compressor.torch.quantization import FP8Config, convert, prepare

GATES = ["ReplicatedLinear", "GateLinear"]
EXPERTS = [
    "MoeMatmul",
    "MoeFP8Matmul",
    *(f"VllmMixtureOfExpertsOp{end}" for end in ("", "FP8", "FP8PerChannel")),
]


def _static_moe(d_scale_hidden_states, hidden_states, **arguments):
    """What INC calls on a Gaudi. On a CPU its quantiser gives the rounded input back in bf16."""
    scale = torch.as_tensor(d_scale_hidden_states).float()
    for name in ("d_scale_w12", "d_scale_w3", "d_scale_intermediate_hidden_states"):
        arguments[name] = [torch.as_tensor(each).float() for each in arguments[name]]
    rounded = (hidden_states / scale).to(torch.float8_e4m3fn)
    return torch.ops.hpu.mixture_of_experts.fp8_fused_weights(
        hidden_states=rounded, d_scale_hidden_states=scale, **arguments
    )


@contextlib.contextmanager
def _as_on_gaudi():
    """On a CPU, INC leaves vLLM's classes out of its table, and has no kernel for the MoE op."""
    known, on_cpu = patching_common._mod_default_dict, helper_modules.get_quantized_func_wrapper
    rows = dict.fromkeys(GATES, known["ReplicatedLinear"]) | {name: known[name] for name in EXPERTS}
    with (
        mock.patch.dict(patching_common.mod_default_dict, rows),
        mock.patch.dict(patching_common.mod_types, dynamic_moe=patching_common._mod_types["dynamic_moe"]),
        mock.patch.object(
            helper_modules,
            "get_quantized_func_wrapper",
            lambda kind, *args, **options: (
                _static_moe if "MOE" in kind.name else on_cpu(kind, *args, **options)
            ),
        ),
    ):
        yield


def _config(folder, types, blocked=(), **options):
    lists = dict(allowlist={"names": [], "types": types}, blocklist={"names": list(blocked), "types": []})
    return FP8Config(fp8_config="E4M3", use_qdq=True, dump_stats_path=f"{folder}/stats", **lists, **options)


def convert_gates(model, folder):
    with _as_on_gaudi():
        return convert(model, _config(folder, GATES, scale_method="unit_scale"))


def convert_all(model, folder, blocked=()):
    with _as_on_gaudi():
        convert(model, _config(folder, GATES + EXPERTS, blocked, scale_method="unit_scale"))
    # A CPU converts only by quantising and dequantising. These two are what a Gaudi's conversion adds.
    for module in model.modules():
        if isinstance(module, helper_modules.PatchedMoeMatmul):
            module.scale_weight = 1.0
        elif isinstance(module, helper_modules.PatchedVllmMixtureOfExpertsOp):
            module.forward = module.forward_quant


def prepare_all(model, folder):
    with _as_on_gaudi():
        prepare(model, _config(folder, GATES + EXPERTS, mode="MEASURE", observer="maxabs"))
