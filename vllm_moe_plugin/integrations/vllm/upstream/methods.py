"""vLLM's quantisation methods whose layout we know: one row each."""

from typing import NamedTuple

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.platforms import current_platform

from ....ops.checks import Unsupported
from ....runners.gaudi.platform import INTEGERS_STAY
from .layer import reading


class Method(NamedTuple):
    """What we know of one class of methods."""

    kind: str  # which reader in weights.py
    choice: str = ""  # the attribute that names vLLM's kernel, if it has a choice
    readable: tuple[str, ...] = ("TRITON",)  # the kernels that leave a layout which we read
    ownable: bool = False  # whether its weights are whole as they load, with none of vLLM's processing
    online: bool = False  # whether it quantises the weights as they load


class LeftAsLoaded:
    """Marks a method whose kernel is switched off, so that its weights stay as the checkpoint gave them."""

    owned: bool  # whether only the plugin's kernels may run it. In CPU mode, a slow stand-in may too.

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Make what is derived from the weights. It may be called again at any time."""
        raise NotImplementedError


FP8 = Method("fp8", "fp8_backend", ownable=True)
ONLINE_FP8 = Method("fp8", "fp8_backend", online=True)
INT = Method("int", "wna16_backend", ("TRITON", "RDNA3_INT4_INT8", "RDNA3", "RDNA_HYBRID"), ownable=True)
INT8 = Method("int8", "int8_backend", ownable=True)
# For this method the fused Triton kernels reorder the rows; for gpt-oss's they do not.
MXFP4 = Method("mxfp4", "mxfp4_backend", ("EMULATION", "TRITON_UNFUSED"), ownable=True)
GPT_OSS = MXFP4._replace(readable=(*MXFP4.readable, "TRITON", "AITER_TRITON_MXFP4_BF16"))
NVFP4 = Method("nvfp4", "nvfp4_backend", ("EMULATION",), ownable=True)

COMPRESSED_INT = "CompressedTensorsWNA16MoEMethod"
QUARK_INT = "QuarkW4A16Int4MoEMethod"
QUARK_MX = "QuarkOCP_MX_MoEMethod"
COMPRESSED_MX = "CompressedTensorsW4A4Mxfp4MoEMethod"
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
    COMPRESSED_INT: INT,
    QUARK_INT: INT,
    "CompressedTensorsW8A8Int8MoEMethod": INT8,
    "QuarkW8A8Int8MoEMethod": INT8,
    "GptOssMxfp4MoEMethod": GPT_OSS,
    "Mxfp4MoEMethod": MXFP4,
    "PackedMxfp4MoEMethod": MXFP4,
    QUARK_MX: MXFP4,
    COMPRESSED_MX: MXFP4._replace(readable=()),
    "ModelOptNvFp4FusedMoE": NVFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": NVFP4,
    "GGUFMoEMethod": Method("gguf"),
    "HPUUnquantizedFusedMoEMethod": Method("dense"),
    "HPUFp8MoEMethod": Method("fp8"),
    "HPUCompressedTensorsW8A8Fp8MoEMethod": Method("fp8"),
    "HPUGptOssMxfp4MoEMethod": Method("mxfp4"),
}


def method_of(layer: RoutedExperts) -> FusedMoEMethodBase:
    """Return the method that loaded the layer, from inside LoRA's wrapper if need be."""
    method = layer.quant_method
    return method.old_quant_method if type(method).__name__ == "FusedMoEModularMethod" else method


def is_owned(layer: RoutedExperts) -> bool:
    """Whether vLLM has no kernel to fall back on, because the plugin has taken the layer's weights."""
    method = method_of(layer)
    return isinstance(method, LeftAsLoaded) and method.owned


@reading()
def row_of(method: FusedMoEMethodBase) -> Method:
    """Return the method's row. Raises Unsupported, also for a variant of a known method."""
    name = type(method).__name__
    if name == "HPUCompressedTensorsWNA16MoEMethod":
        raise Unsupported(INTEGERS_STAY)
    if name not in METHODS:
        raise Unsupported(f"the plugin has no decoder for the weights of {name}")
    row = METHODS[name]
    if name == QUARK_MX and method.weight_dtype != "mxfp4":
        raise Unsupported(f"the plugin has no decoder for {method.weight_dtype} weights")
    if row.kind == "int" and bits_of(method) not in (4, 8):
        raise Unsupported(f"the weights have {bits_of(method)} bits, and the plugin reads 4 or 8")
    if name == COMPRESSED_INT and method.weight_quant.actorder in ("group", "dynamic"):
        raise Unsupported("the weights' columns are in act-order, which the plugin does not read")
    is_strict = "VLLM_STRICT_QUANT_SCHEME" in envs.environment_variables and envs.VLLM_STRICT_QUANT_SCHEME
    if is_strict and _rounding(method, row):
        raise Unsupported("VLLM_STRICT_QUANT_SCHEME is set, and the plugin may keep the activations wider")
    return GPT_OSS if name == QUARK_MX and method.model_type == "gpt_oss" else row


def activation_rounding(method: FusedMoEMethodBase) -> str:
    """Return what the checkpoint would have the activations rounded to, if anything."""
    return _rounding(method, row_of(method))


def _rounding(method: FusedMoEMethodBase, row: Method) -> str:
    name = type(method).__name__
    if row.kind == "nvfp4":
        return "" if method.use_a16 else "FP4"
    if name == COMPRESSED_MX:
        return "FP4"
    if row.kind != "mxfp4":
        return {"fp8": "FP8", "int8": "int8"}.get(row.kind, "")
    # Only newer releases let the other MXFP4 methods round activations.
    wanted = method.input_dtype if name == QUARK_MX else vars(method).get("activation_key")
    if not wanted:
        return ""
    return "FP8" if name == QUARK_MX and "8" in wanted else "FP4"


def bits_of(method: FusedMoEMethodBase) -> int:
    """Return the size of a code, for a method of integer weights."""
    name = type(method).__name__
    if name == QUARK_INT:
        return 4
    return method.num_bits if name == COMPRESSED_INT else 8 // method.quant_config.bit8_pack_factor


def has_zero_points(method: FusedMoEMethodBase) -> bool:
    """Whether a method of integer weights loads zero points."""
    name = type(method).__name__
    if name == QUARK_INT:
        return not method.is_symmetric
    return not method.symmetric if name == COMPRESSED_INT else method.quant_config.has_zp


def fp8_block_of(method: FusedMoEMethodBase) -> tuple[int, int] | None:
    """Return the rows and columns under one scale, if the method has FP8 blocks.

    Under TP, vLLM may refine the checkpoint's blocks, and releases name the result in two ways. A wrong
    answer cannot pass, since it would not fit the shape of the scales.
    """
    stated = vars(method)
    for name in ("scale_block_size", "moe_block_shape", "weight_block_size"):
        if stated.get(name):
            rows, columns = stated[name]
            return rows, columns
    return None


@reading()
def kernel_of(method: FusedMoEMethodBase) -> str:
    """Name vLLM's kernel. It is empty if there is no choice, or the weights stay as they were loaded."""
    choice = row_of(method).choice
    if not choice or isinstance(method, LeftAsLoaded):
        return ""
    chosen = vars(method).get(choice)  # some methods of some releases have one kernel, and name none
    return "An unknown kernel" if chosen is None else chosen.name


def is_readable(method: FusedMoEMethodBase) -> bool:
    """Whether vLLM's kernel leaves the weights in a layout that ours can read too."""
    row = row_of(method)
    kernel = kernel_of(method)
    if row.kind == "mxfp4" and "TRITON" in kernel:
        from vllm.model_executor.layers.quantization.utils.mxfp4_utils import (
            should_use_cdna4_mx_scale_swizzle,
        )

        if not current_platform.is_rocm() or should_use_cdna4_mx_scale_swizzle():
            return False
    return not kernel or kernel in row.readable
