"""An AMD card and its libraries, so that vLLM picks its own `RocmPlatform`. It lasts for the process."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from unittest import mock

# The PCI id, GiB, and multiprocessors as HIP counts them.
CARDS = {
    "gfx90a": ("0x740c", 64, 110),
    "gfx942": ("0x74a1", 192, 304),
    "gfx950": ("0x75a3", 288, 256),
    "gfx1100": ("0x744c", 24, 48),
    "gfx1201": ("0x7551", 32, 32),
}


def _module(name, **names):
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    vars(module).update(names)
    sys.modules[name] = module


def shuffle_weight(table, layout=(16, 16)):
    """AITER's order, from the offset of each element, where the plugin reshapes."""
    import torch

    (_, rows, columns), run = table.shape, 16 // table.element_size()
    assert layout == (16, 16) and rows % 16 == 0 and columns % 32 == 0, f"AITER cannot shuffle {table.shape}"
    n, k = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    offsets = n // 16 * 16 * columns + k // run * 16 * run + n % 16 * run + k % run
    raw = table.view(torch.uint8 if run == 16 else torch.int16).flatten(1)
    shuffled = torch.empty_like(raw)
    shuffled[:, offsets.flatten()] = raw
    return shuffled.view(table.shape).view(table.dtype)


def _scaled_fp8_quant(x, scale=None, *_, use_per_token_if_dynamic=False, **__):
    import torch
    from vllm.platforms import current_platform

    encoding = current_platform.fp8_dtype()
    largest = 224 if encoding == torch.float8_e4m3fnuz else 448
    if scale is None:
        sizes = x.abs().float()
        scale = (sizes.amax(-1, True) if use_per_token_if_dynamic else sizes.amax()[None]) / largest
    return (x.float() / scale).clamp(-largest, largest).to(encoding), scale


def install(target):
    """Before torch or vLLM is imported."""
    device_id, gib, units = CARDS[target]
    os.environ.update(VLLM_MOE_PLUGIN_HOST="0", VLLM_LOGGING_LEVEL="ERROR")
    about = dict(target_graphics_version=target, device_id=device_id, market_name=target)
    _module(
        "amdsmi",
        **dict.fromkeys(("amdsmi_init", "amdsmi_shut_down", "amdsmi_topo_get_link_type"), lambda *_: None),
        AmdSmiException=type("AmdSmiException", (Exception,), {}),
        AmdSmiMemoryType=types.SimpleNamespace(VRAM=0),
        amdsmi_get_processor_handles=lambda: [target],
        amdsmi_get_gpu_asic_info=lambda _: about,
        amdsmi_get_gpu_memory_total=lambda *_: gib << 30,
        amdsmi_get_gpu_device_uuid=str,
        amdsmi_topo_get_numa_node_number=lambda _: 0,
    )
    _module("aiter")
    _module("aiter.ops")
    _module("aiter.ops.shuffle", shuffle_weight=shuffle_weight)

    import torch

    card = types.SimpleNamespace(
        name=target,
        gcnArchName=f"{target}:sramecc+:xnack-",
        major=int(target[3:-2]),
        minor=int(target[-2]),
        warp_size=64 if target.startswith("gfx9") else 32,
        multi_processor_count=units,
        total_memory=gib << 30,
        is_integrated=False,
    )
    torch.version.hip, torch.version.cuda = "7.2.0", None
    torch.cuda.get_device_properties = lambda device=None: card
    torch.cuda.Event, torch.accelerator.empty_cache = mock.Mock, lambda: None

    import triton.language as tl
    from vllm import _custom_ops
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins
    from vllm.utils import torch_utils

    assert type(current_platform).__name__ == "RocmPlatform"
    _custom_ops.scaled_fp8_quant, torch_utils._aux_stream = _scaled_fp8_quant, mock.Mock(name="second stream")
    with contextlib.suppress(ImportError):  # its probe looks for vLLM's compiled ROCm library
        rdna3 = importlib.import_module("vllm.model_executor.layers.fused_moe.experts.rdna3_moe")
        rdna3.rdna3_moe_kernel_available = lambda: target == "gfx1100"
    tl.float8e4b8.to_ir = lambda builder: builder.get_fp8e4b8_ty()  # Triton 3.7's interpreter forgets it
    load_general_plugins()
