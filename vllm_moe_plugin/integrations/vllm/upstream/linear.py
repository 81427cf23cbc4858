"""Read one of vLLM's linear layers in place, as a table of one expert."""

import types
from typing import TYPE_CHECKING

import torch
from torch.nn.modules import module as torch_module
from vllm.model_executor.layers.linear import LinearBase

from ....ops.checks import Unsupported
from ....ops.formats import DenseWeight, ExLlamaWeight, Fp8Weight, ShuffledFp8Weight, Weight

if TYPE_CHECKING:
    from vllm.model_executor.kernels.linear import MPLinearKernel

LINEAR_CLASSES = ("ReplicatedLinear", "GateLinear", "MergedColumnParallelLinear", "RowParallelLinear")
PLAIN_METHODS = ("UnquantizedLinearMethod", "_GateLinearMethod")
# vLLM's kernels that leave FP8 weights in rows. Releases before 0.34 end each name in another way.
FP8_KERNELS = tuple(
    name
    for maker in ("ROCm", "Cutlass", "Triton", "PerTensorTorch", "RowWiseTorch", "ChannelWiseTorch")
    for name in (f"{maker}Fp8LinearKernel", f"{maker}FP8ScaledMMLinearKernel")
)
BLOCK_FP8_KERNELS = tuple(
    name
    for maker in ("Triton", "Aiter", "Cutlass")
    for name in (f"{maker}Fp8BlockLinearKernel", f"{maker}Fp8BlockScaledMMKernel")
)
DEPTH_MAJOR_KERNEL = "RDNA3W4A16LinearKernel"
ROW_MAJOR_KERNEL = "RDNAHybridW4A16LinearKernel"


def is_intercepted(module: torch.nn.Module) -> bool:
    """Whether a hook or a replaced `forward` would see the module's calls, so that it must be called."""
    own_hooks = module._forward_hooks or module._forward_pre_hooks
    global_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(own_hooks or global_hooks) or ("forward" in vars(module) and not _is_rewritten(module))


def _is_rewritten(module: torch.nn.Module) -> bool:
    """Whether the module's own `forward` is its class's, as vLLM compiles it anew to merge two matrices."""
    own = module.forward
    if not isinstance(own, types.MethodType) or not isinstance(own.__func__, types.FunctionType):
        return False
    code = own.__func__.__code__
    original = type(module).forward.__code__
    return (code.co_filename, code.co_name) == (original.co_filename, original.co_name)


def plain(parameter: torch.Tensor) -> torch.Tensor:
    """Return a view of a parameter without vLLM's subclass, through which every operation would pass."""
    return parameter.detach().as_subclass(torch.Tensor)


def matrix_of(linear: LinearBase) -> Weight:
    """Return the layer's matrix as `[1, outputs, inputs]`, without its bias. Raises Unsupported."""
    if type(linear).__name__ not in LINEAR_CLASSES:
        raise Unsupported(f"it has a layer of the class {type(linear).__name__}")
    method = linear.quant_method
    if type(method).__name__ in PLAIN_METHODS:
        return DenseWeight(plain(linear.weight)[None])
    if hasattr(method, "packed_parts"):  # the plugin's own, for GGUF files
        return _gguf_matrix(linear)

    # compressed-tensors and Quark keep the kernel on a scheme, and the others on the method.
    members = vars(vars(linear).get("scheme", method))
    kernel = members.get("fp8_linear") or members.get("kernel")
    name = type(kernel or method).__name__
    try:
        if name in FP8_KERNELS:
            return _fp8_matrix(linear)
        if name in BLOCK_FP8_KERNELS:
            return _block_fp8_matrix(linear)
        if name in (DEPTH_MAJOR_KERNEL, ROW_MAJOR_KERNEL):
            return _int4_matrix(linear, kernel, depth_major=name == DEPTH_MAJOR_KERNEL)
    except ValueError as error:
        raise Unsupported(str(error)) from error
    raise Unsupported(f"{name} holds its weights")


def _gguf_matrix(linear: LinearBase) -> Weight:
    parts = linear.quant_method.packed_parts(linear)
    if not parts:
        return DenseWeight(plain(linear.weight)[None])
    if len(parts) > 1:
        raise Unsupported("its gate and up matrices have different ggml types")
    return parts[0]


def _fp8_matrix(linear: LinearBase) -> Weight:
    data = plain(linear.weight).T  # these kernels hold the transpose, as a view
    scale = plain(linear.weight_scale).reshape(1, -1)
    return Fp8Weight(data[None], scale.expand(1, len(data)) if scale.numel() == 1 else scale)


def _block_fp8_matrix(linear: LinearBase) -> Weight:
    scale = linear.weight_scale_inv if hasattr(linear, "weight_scale_inv") else linear.weight_scale
    kind = ShuffledFp8Weight if "aiter_bpreshuffled" in vars(linear) else Fp8Weight
    rows, columns = linear.weight_block_size
    return kind(plain(linear.weight)[None], plain(scale)[None], (rows, columns))


def _int4_matrix(linear: LinearBase, kernel: "MPLinearKernel", depth_major: bool) -> Weight:
    data, scale, zero = kernel._get_weight_params(linear)[:3]
    has_zero_points = kernel.config.zero_points
    if not depth_major:
        zeros = plain(zero)[None] if has_zero_points else None
        return ExLlamaWeight(plain(data).view(torch.int32)[None], plain(scale)[None], zeros)
    if has_zero_points:
        raise Unsupported(f"{DEPTH_MAJOR_KERNEL} holds its zero points")
    return ExLlamaWeight(plain(data).T[None], plain(scale).T[None])
