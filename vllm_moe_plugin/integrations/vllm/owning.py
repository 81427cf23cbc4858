"""Hold a layer's weights as its checkpoint gives them, where vLLM has no kernel that we can stand beside.

vLLM's method still creates and loads the parameters. Its refusals come from its constructor, so it is built
again while its choice of kernel is switched off.
"""

import contextlib
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from vllm.platforms import current_platform

from ... import settings
from ...ops import run_experts
from ...ops.checks import Unservable, Unsupported
from ...ops.offload.tables import as_rows
from ...patches.scoped import NO_KERNEL, NOT_MARLIN
from .describe import experts_of
from .features import Way, obstacle
from .methods import METHODS, is_readable, kernel_of, row_of


def built_plain(build: Callable[[], Any]) -> Any:
    with NO_KERNEL.applied(), NOT_MARLIN.applied():
        return build()


def plain_method_for(layer: Any, build: Callable[[], Any]) -> Any:
    """Where vLLM has no kernels at all."""
    method = built_plain(build)
    row = METHODS.get(type(method).__name__)
    return (
        left_as_loaded(method, owned=layer.moe_config.is_lora_enabled) if row and not row.online else method
    )


def method_for(layer: Any, build: Callable[[], Any]) -> Any:
    """vLLM's own method, unless the plugin must own the weights. Nothing has been allocated yet."""
    if obstacle(Way.OWNED, experts=layer):
        return build()
    try:
        method, refusal = build(), None
    except Unservable:
        raise
    except (NotImplementedError, ValueError, AssertionError) as error:
        method, refusal = None, error
    with contextlib.suppress(NotImplementedError, ValueError, AssertionError):
        if refusal or _should_own(method):
            with NO_KERNEL.applied():
                plain = build()
            if row_of(plain).ownable:
                return left_as_loaded(plain, owned=True)
    if refusal:
        raise refusal
    return method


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
        is_monolithic, supports_eplb = False, True

        def process_weights_after_loading(self, layer: Any) -> None:
            _settle(layer)
            layer.get_expert_weights = functools.partial(_rows_to_move, layer)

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


def _rows_to_move(layer: Any) -> list[torch.Tensor]:
    """For EPLB. vLLM would list only parameters, and only contiguous ones."""
    tensors = (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False))
    return [
        as_rows(each.data)
        for name, each in tensors
        if name.startswith(("w13_", "w2_")) and "input" not in name and each.numel() and each.dim()
    ]


def _settle(layer: Any) -> None:
    """Every parameter keeps its shape, so that it can be loaded again."""
    for prefix in ("w13", "w2"):
        packed: Any = getattr(layer, f"{prefix}_weight_packed", None)
        if getattr(packed, "is_transposed", False) and packed.stride(1) != 1:  # older releases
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
