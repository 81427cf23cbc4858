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
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.platforms import current_platform

from .... import settings
from ....ops import run_experts
from ....ops.checks import Unservable, Unsupported
from ....ops.offload.tables import as_rows
from ....patches.scoped import NO_KERNEL, NOT_MARLIN
from ..upstream.describe import experts_of
from ..upstream.features import Mode, obstacle
from ..upstream.layer import options_of_experts, tables_by_name
from ..upstream.methods import METHODS, LeftAsLoaded, is_readable, kernel_of, row_of
from ..upstream.weights import is_marked

Build = Callable[[], FusedMoEMethodBase]  # vLLM's own choice of a method
REFUSALS = (NotImplementedError, ValueError, AssertionError)


def built_plain(build: Build) -> FusedMoEMethodBase:
    """Build the method that vLLM would, if no kernel had any limit."""
    with NO_KERNEL.applied(), NOT_MARLIN.applied():
        return build()


def plain_method_for(layer: RoutedExperts, build: Build) -> FusedMoEMethodBase:
    """Choose a method where vLLM has no kernels at all."""
    method = built_plain(build)
    row = METHODS.get(type(method).__name__)
    if row is None or row.online:
        return method
    return left_as_loaded(method, owned=layer.moe_config.is_lora_enabled)


def method_for(layer: RoutedExperts, build: Build) -> FusedMoEMethodBase:
    """Choose vLLM's own method, unless the plugin must own the weights. Nothing has been allocated yet."""
    if not _may_own(layer):
        return build()
    try:
        method = build()
    except Unservable:
        raise
    except REFUSALS:
        owned = _owned(build)
        if owned is None:
            raise
        return owned
    return (_owned(build) if _should_own(method) else None) or method


def _may_own(layer: RoutedExperts) -> bool:
    try:
        return obstacle(Mode.OWNED, options_of_experts(layer)) is None
    except Unsupported:
        return False


def _owned(build: Build) -> FusedMoEMethodBase | None:
    with contextlib.suppress(*REFUSALS), NO_KERNEL.applied():
        plain = build()
        if row_of(plain).ownable:
            return left_as_loaded(plain, owned=True)
    return None


def _should_own(method: FusedMoEMethodBase) -> bool:
    try:
        row = row_of(method)
    except Unsupported:
        return False
    is_wanted = settings.is_forced() and row.kind != "fp8" and row.ownable
    cannot_move = method.moe.moe_parallel_config.enable_eplb and not method.supports_eplb
    return cannot_move or _is_broken(method) or (is_wanted and not is_readable(method))


def _is_broken(method: FusedMoEMethodBase) -> bool:
    """Whether vLLM has chosen a kernel that will fail, or will be wrong."""
    kind = row_of(method).kind
    kernel = kernel_of(method)
    if kernel == "MARLIN":
        return torch.version.cuda is None
    if kernel == "EMULATION":
        # For NVFP4 it keeps the gate's global scale for up too. For MXFP4 it needs amd-quark.
        return kind == "nvfp4" or (kind == "mxfp4" and importlib.util.find_spec("quark") is None)
    # vLLM would round these e4m3fn weights again with its e4m3fnuz kernel, which clips the top half of them.
    return type(method).__name__ == "ModelOptFp8MoEMethod" and current_platform.is_fp8_fnuz()


def left_as_loaded(method: FusedMoEMethodBase, owned: bool) -> FusedMoEMethodBase:
    """Switch the method's kernel off, and with it all that would rearrange the weights."""
    method.__class__ = _without_its_kernel(method.__class__)
    method.owned = owned
    return method


@functools.cache
def _without_its_kernel(kind: type) -> type:
    class AsLoaded(kind, LeftAsLoaded):
        is_monolithic = False
        supports_eplb = True

        def process_weights_after_loading(self, layer: RoutedExperts) -> None:
            for prefix in ("w13", "w2"):
                _settle(layer, prefix)

        def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
            return None

        def apply(
            self,
            layer: RoutedExperts,
            x: torch.Tensor,
            topk_weights: torch.Tensor,
            topk_ids: torch.Tensor,
            *args: Any,
            **kwargs: Any,
        ) -> torch.Tensor:
            return run_experts(x, experts_of(layer), topk_weights, topk_ids, "torch")

    AsLoaded.__name__ = kind.__name__  # vLLM's weight loaders go by it
    return AsLoaded


def rows_to_move(layer: RoutedExperts) -> list[torch.Tensor]:
    """List an owned layer's tables for EPLB. vLLM would list only parameters, and only contiguous ones."""
    tables = tables_by_name(layer).items()
    return [
        as_rows(each.data) for name, each in tables if "input" not in name and each.numel() and each.dim()
    ]


def _settle(layer: RoutedExperts, prefix: str) -> None:
    """Make what the kernels need of one matrix. Every parameter keeps its shape, so that it can reload."""
    tables = tables_by_name(layer)
    packed = tables.get(f"{prefix}_weight_packed")
    if packed is not None and is_marked(packed, "is_transposed") and packed.stride(1) != 1:  # older releases
        rows = packed.data.mT.contiguous()  # the kernels need contiguous rows
        packed.data = (layer.home_of_tables(rows) if layer.home_of_tables else rows).mT
    divisor = tables.get(f"{prefix}_weight_global_scale")
    if divisor is not None:
        keep_derived(layer, f"{prefix}_weight_scale_2", 1 / divisor.data)
    scale = tables.get(f"{prefix}_weight_scale")
    if scale is not None and scale.shape[1:] == (2,):  # one for gate, and one for up
        width = layer.w13_weight.shape[1] // 2
        keep_derived(layer, f"{prefix}_row_scale", scale.data.repeat_interleave(width, 1))


def deriving(model: torch.nn.Module) -> Callable[[], None]:
    """Return a function that makes again all that is derived from the tensors of the model's owned layers.

    vLLM may process a layer before its last scales have come, and some updates do not process it at all.
    """
    steps = []
    for module in model.modules():
        method = getattr(module, "quant_method", None)
        if isinstance(method, LeftAsLoaded):
            steps.append(functools.partial(method.process_weights_after_loading, module))

    def derive() -> None:
        for step in steps:
            step()

    return derive


def keep_derived(module: torch.nn.Module, name: str, value: torch.Tensor) -> None:
    """Keep a tensor that is made from the checkpoint's. It is no part of a saved state.

    After a reload it is written in place, because a captured graph holds its address.
    """
    if hasattr(module, name):
        getattr(module, name).copy_(value)
    else:
        module.register_buffer(name, value, persistent=False)
