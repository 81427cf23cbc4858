"""vLLM's quantisation methods whose layout we know: one row each."""

from typing import Any, NamedTuple

from vllm import envs
from vllm.platforms import current_platform

from ...ops.checks import Unsupported
from ...runners.gaudi import INTEGERS_STAY
from .stored import Convention


class Method(NamedTuple):
    kind: str  # which reader in weights.py
    choice: str = ""  # the attribute that names vLLM's kernel, if it has a choice
    readable: tuple[str, ...] = ("TRITON",)  # the kernels that leave a layout which we read
    ownable: bool = False  # whether its weights are whole as they load, with none of vLLM's processing
    online: bool = False


FP8 = Method("fp8", "fp8_backend", ownable=True)
ONLINE_FP8 = Method("fp8", "fp8_backend", online=True)
INT = Method("int", "wna16_backend", ("TRITON", "RDNA3_INT4_INT8", "RDNA3", "RDNA_HYBRID"), ownable=True)
INT8 = Method("int8", "int8_backend", ownable=True)
# For this method the fused Triton kernels reorder the rows; for gpt-oss's they do not.
MXFP4 = Method("mxfp4", "mxfp4_backend", ("EMULATION", "TRITON_UNFUSED"), ownable=True)
GPT_OSS = MXFP4._replace(readable=(*MXFP4.readable, "TRITON", "AITER_TRITON_MXFP4_BF16"))
NVFP4 = Method("nvfp4", "nvfp4_backend", ("EMULATION",), ownable=True)

METHODS = {
    "UnquantizedFusedMoEMethod": Method("dense", "unquantized_backend"),
    "Fp8MoEMethod": FP8,
    "CompressedTensorsW8A8Fp8MoEMethod": FP8,
    "QuarkW8A8Fp8MoEMethod": FP8,
    "ModelOptFp8MoEMethod": FP8,
    "Fp8PerTensorOnlineMoEMethod": ONLINE_FP8,
    "Fp8PtpcOnlineMoEMethod": ONLINE_FP8,
    "Fp8PerBlockOnlineMoEMethod": ONLINE_FP8,
    "MoeWNA16Method": INT,
    "CompressedTensorsWNA16MoEMethod": INT,
    "QuarkW4A16Int4MoEMethod": INT,
    "CompressedTensorsW8A8Int8MoEMethod": INT8,
    "QuarkW8A8Int8MoEMethod": INT8,
    "GptOssMxfp4MoEMethod": GPT_OSS,
    "Mxfp4MoEMethod": MXFP4,
    "PackedMxfp4MoEMethod": MXFP4,
    "QuarkOCP_MX_MoEMethod": MXFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": MXFP4._replace(readable=()),
    "ModelOptNvFp4FusedMoE": NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": NVFP4,
    "GGUFMoEMethod": Method("gguf"),
    "HPUUnquantizedFusedMoEMethod": Method("dense"),
    "HPUFp8MoEMethod": Method("fp8"),
    "HPUCompressedTensorsW8A8Fp8MoEMethod": Method("fp8"),
    "HPUGptOssMxfp4MoEMethod": Method("mxfp4"),
}


def method_of(layer: Any) -> Any:
    """LoRA wraps it."""
    return getattr(layer.quant_method, "old_quant_method", layer.quant_method)


def row_of(method: Any) -> Method:
    """Raises Unsupported, also for a variant of a known method."""
    name = type(method).__name__
    if name == "HPUCompressedTensorsWNA16MoEMethod":
        raise Unsupported(INTEGERS_STAY)
    if name not in METHODS:
        raise Unsupported(f"the plugin has no decoder for the weights of {name}")
    row = METHODS[name]
    if row.kind == "mxfp4" and not (dtype := getattr(method, "weight_dtype", "mxfp4")).endswith("mxfp4"):
        raise Unsupported(f"the plugin has no decoder for {dtype} weights")
    if row.kind == "int" and bits_of(method) not in (4, 8):
        raise Unsupported(f"the weights have {bits_of(method)} bits, and the plugin reads 4 or 8")
    if getattr(getattr(method, "weight_quant", None), "actorder", None) in ("group", "dynamic"):
        raise Unsupported("the weights' columns are in act-order, which the plugin does not read")
    if getattr(envs, "VLLM_STRICT_QUANT_SCHEME", False) and _rounding(method, row):
        raise Unsupported("VLLM_STRICT_QUANT_SCHEME is set, and the plugin may keep the activations wider")
    return GPT_OSS if row is MXFP4 and getattr(method, "model_type", None) == "gpt_oss" else row


def activation_rounding(method: Any) -> str:
    """What the checkpoint would have the activations rounded to, if anything."""
    return _rounding(method, row_of(method))


def _rounding(method: Any, row: Method) -> str:
    if row.kind == "nvfp4":
        return "" if method.use_a16 else "FP4"
    if row.kind == "mxfp4":
        keys = [
            getattr(method, name, None) for name in ("activation_key", "activation_quant_key", "input_dtype")
        ]
        if not (any(keys) or "W4A4" in type(method).__name__):
            return ""
        return "FP8" if "8" in str(getattr(method, "input_dtype", "")) else "FP4"
    return {"fp8": "FP8", "int8": "int8"}.get(row.kind, "")


def convention_of(layer: Any) -> Convention:
    method = method_of(layer)
    if row_of(method).kind != "int":
        return Convention()
    bits, symmetric, name = bits_of(method), not has_zero_points(method), type(method).__name__
    if name == "CompressedTensorsWNA16MoEMethod":
        return Convention(symmetric=symmetric, bits=bits, group=method.weight_quant.group_size or 0)
    by_rows = Convention(transposed=True, packs_rows=True, symmetric=symmetric, bits=bits)
    if name == "QuarkW4A16Int4MoEMethod":
        return by_rows._replace(awq_order=method.pack_reorder, signed=symmetric, group=method.group_size)
    config = method.quant_config
    if config.linear_quant_method == "gptq":
        return gptq_convention(config.full_config, bits, config.group_size, symmetric)
    return by_rows._replace(awq_order=True, group=config.group_size)


def gptq_convention(config: dict[str, Any], bits: int, group: int, symmetric: bool) -> Convention:
    second = "gptq_v2" in (config.get("checkpoint_format"), config.get("format"))
    return Convention(
        transposed=True, symmetric=symmetric, zero_offset=0 if second else 1, bits=bits, group=group
    )


def bits_of(method: Any) -> int:
    return getattr(method, "num_bits", None) or 8 // getattr(method.quant_config, "bit8_pack_factor", 2)


def has_zero_points(method: Any) -> bool:
    symmetric = getattr(method, "symmetric", getattr(method, "is_symmetric", None))
    return method.quant_config.has_zp if symmetric is None else not symmetric


def kernel_of(method: Any) -> str:
    """The name of vLLM's kernel. Empty if there is no choice, or the weights stay as they were loaded."""
    choice = row_of(method).choice
    if not choice or getattr(method, "as_loaded", False):
        return ""
    return getattr(getattr(method, choice, None), "name", "An unknown kernel")


def is_readable(method: Any) -> bool:
    row, kernel = row_of(method), kernel_of(method)
    if row.kind == "mxfp4" and "TRITON" in kernel:
        from vllm.model_executor.layers.quantization.utils.mxfp4_utils import (
            should_use_cdna4_mx_scale_swizzle,
        )

        if not current_platform.is_rocm() or should_use_cdna4_mx_scale_swizzle():
            return False
    return not kernel or kernel in row.readable
