"""Hold a layer's weights as its checkpoint gives them, where vLLM has no kernel that we can stand beside.

vLLM's method still creates and loads the parameters. Its refusals come from its constructor, so it is built
again while its choice of kernel is switched off.
"""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from vllm import envs
from vllm.platforms import current_platform

from ... import settings
from ...ops import run_experts
from ...ops.checks import Unservable, Unsupported
from .describe import EXPERT_CLASSES, experts_of
from .methods import is_readable, kernel_of, row_of

LAYERS = "vllm.model_executor.layers"
COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
CHOOSERS = (
    *("fp8", "moe_wna16", "mxfp4", "modelopt", "quark.quark_moe"),
    *(COMPRESSED + name for name in ("wna16", "w4a4_nvfp4", "w8a8_int8", "w8a8_fp8")),
)
# For each selector: its module, its enum, and a kernel under which the constructor refuses and pads nothing.
PLAIN_KERNELS = {
    "select_wna16_moe_backend": ("int_wna16", "WNA16MoEBackend", "MARLIN"),
    "select_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend", "EMULATION"),
    "select_deepseek_v4_mxfp4_moe_backend": ("mxfp4", "Mxfp4MoeBackend", "EMULATION"),
    "select_nvfp4_moe_backend": ("nvfp4", "NvFp4MoeBackend", "EMULATION"),
    "select_int8_moe_backend": ("int8", "Int8MoeBackend", "TRITON"),
    "select_fp8_moe_backend": ("fp8", "Fp8MoeBackend", "TRITON"),
}


class _NoExperts:
    """In place of the chosen kernel's class, of which some constructors ask this."""

    @staticmethod
    def executed_activation_key(weight_key: Any, activation_key: Any) -> Any:
        return activation_key


@contextlib.contextmanager
def no_kernel_chosen() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for module in (importlib.import_module(f"{LAYERS}.quantization.{name}") for name in CHOOSERS):
            for selector in PLAIN_KERNELS.keys() & vars(module).keys():
                home, enum, member = PLAIN_KERNELS[selector]
                kernel = getattr(importlib.import_module(f"{LAYERS}.fused_moe.oracle.{home}"), enum)[member]
                stack.enter_context(mock.patch.object(module, selector, return_value=(kernel, _NoExperts)))
            if hasattr(module, "check_moe_marlin_supports_config"):
                stack.enter_context(mock.patch.object(module, "check_moe_marlin_supports_config"))
        yield


def built_plain(build: Callable[[], Any]) -> Any:
    """As on ROCm, AWQ and GPTQ load through MoeWNA16: Marlin's layout is CUDA's."""
    from vllm.model_executor.layers.quantization import auto_awq, auto_gptq

    with (
        no_kernel_chosen(),
        mock.patch.object(auto_awq, "check_moe_marlin_supports_layer", return_value=False),
        mock.patch.object(auto_gptq, "check_moe_marlin_supports_layer", return_value=False),
        mock.patch.object(auto_awq.AutoAWQConfig, "get_min_capability", return_value=-1),
    ):
        return build()


def method_for(layer: Any, build: Callable[[], Any]) -> Any:
    """vLLM's own method, unless the plugin must own the weights. Nothing has been allocated yet."""
    if not may_own(layer):
        return build()
    try:
        method, refusal = build(), None
    except Unservable:
        raise
    except (NotImplementedError, ValueError, AssertionError) as error:
        method, refusal = None, error
    with contextlib.suppress(NotImplementedError, ValueError, AssertionError):
        if refusal or _should_own(method):
            with no_kernel_chosen():
                plain = build()
            if row_of(plain).ownable:
                return left_as_loaded(plain, owned=True)
    if refusal:
        raise refusal
    return method


def may_own(layer: Any) -> bool:
    """An owned layer has no other way to run, so rule out all that the fast path does not serve."""
    config = layer.moe_config
    dispatches = config.dp_size > 1 or config.pcp_size > 1 or config.is_sequence_parallel
    features = config.is_lora_enabled or config.moe_parallel_config.enable_eplb or envs.VLLM_BATCH_INVARIANT
    return (
        config.moe_backend == "auto"
        and type(layer).__name__ in EXPERT_CLASSES
        and not (dispatches or features)
    )


def _should_own(method: Any) -> bool:
    try:
        row, kernel = row_of(method), kernel_of(method)
    except Unsupported:
        return False
    # These two are chosen without a check, and fail later: Marlin is CUDA's, and emulation needs amd-quark.
    broken = (kernel == "MARLIN" and torch.version.cuda is None) or (
        kernel == "EMULATION" and row.kind == "mxfp4" and importlib.util.find_spec("quark") is None
    )
    # vLLM would round these e4m3fn weights again with its e4m3fnuz kernel, which clips the top half of them.
    broken |= type(method).__name__ == "ModelOptFp8MoEMethod" and current_platform.is_fp8_fnuz()
    # vLLM keeps the gate's global scale for up too.
    broken |= kernel == "EMULATION" and row.kind == "nvfp4"
    return broken or (settings.is_forced() and row.kind != "fp8" and row.ownable and not is_readable(method))


def left_as_loaded(method: Any, owned: bool) -> Any:
    method.__class__, method.owned = _without_its_kernel(method.__class__), owned
    return method


@functools.cache
def _without_its_kernel(kind: type) -> type:
    class AsLoaded(kind):
        as_loaded = True
        is_monolithic = False

        def process_weights_after_loading(self, layer: Any) -> None:
            _settle(layer)

        def get_fused_moe_quant_config(self, layer: Any) -> None:
            return None

        def apply(
            self,
            layer: Any,
            x: torch.Tensor,
            topk_weights: torch.Tensor,
            topk_ids: torch.Tensor,
            *args: Any,
            **kwargs: Any,
        ) -> torch.Tensor:
            return run_experts(x, experts_of(layer), topk_weights, topk_ids, "torch")

    AsLoaded.__name__ = kind.__name__  # vLLM's weight loaders go by it
    return AsLoaded


def _settle(layer: Any) -> None:
    """Every parameter keeps its shape, so that it can be loaded again."""
    for prefix in ("w13", "w2"):
        packed = getattr(layer, f"{prefix}_weight_packed", None)
        if (
            packed is not None and getattr(packed, "is_transposed", False) and packed.stride(1) != 1
        ):  # older releases
            home = getattr(layer, "home_of_tables", torch.Tensor.detach)
            packed.data = home(packed.data.mT.contiguous()).mT  # the kernels need contiguous rows
        if (divisor := getattr(layer, f"{prefix}_weight_global_scale", None)) is not None:
            _derive(layer, f"{prefix}_weight_scale_2", 1 / divisor.data)
        scale = getattr(layer, f"{prefix}_weight_scale", None)
        if scale is not None and scale.shape[1:] == (2,):  # one for gate, and one for up
            _derive(
                layer, f"{prefix}_row_scale", scale.data.repeat_interleave(layer.w13_weight.shape[1] // 2, 1)
            )


def _derive(layer: Any, name: str, value: torch.Tensor) -> None:
    """In place after a reload, because a captured graph holds its address."""
    if hasattr(layer, name):
        getattr(layer, name).copy_(value)
    else:
        layer.register_buffer(name, value)  # persistent: a reload restores no other
