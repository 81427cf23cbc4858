"""Make this process look to vLLM as if it had an AMD card. It cannot be undone, so it is for a child."""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import TYPE_CHECKING
from unittest import mock

from .. import settings

if TYPE_CHECKING:
    import torch

MANY_CARDS = 1024


def _module(name: str, **names: object) -> None:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    vars(module).update(names)
    sys.modules[name] = module


def _same_size(table: "torch.Tensor", *layout: object, **options: object) -> "torch.Tensor":
    return table.contiguous()


def install(arch: str, memory: int, multiprocessors: int) -> None:
    """Describe the card, before Triton or vLLM is imported. Any real card is left alone."""
    os.environ.update(
        TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", VLLM_PLUGINS="moe,gguf"
    )
    os.environ[settings.HOST] = "0"
    about = dict(target_graphics_version=arch, device_id="", market_name=arch)
    _module(
        "amdsmi",
        **dict.fromkeys(("amdsmi_init", "amdsmi_shut_down", "amdsmi_topo_get_link_type"), lambda *_: None),
        AmdSmiException=type("AmdSmiException", (Exception,), {}),
        AmdSmiMemoryType=types.SimpleNamespace(VRAM=0),
        amdsmi_get_processor_handles=lambda: [arch],
        amdsmi_get_gpu_asic_info=lambda _: about,
        amdsmi_get_gpu_memory_total=lambda *_: memory,
        amdsmi_get_gpu_device_uuid=str,
        amdsmi_topo_get_numa_node_number=lambda _: 0,
    )
    for package in ("aiter", "aiter.ops", "aiter.utility"):
        _module(package)
    shuffles = "shuffle_weight", "shuffle_scale", "shuffle_weight_a16w4", "shuffle_scale_a16w4"
    _module("aiter.ops.shuffle", **dict.fromkeys(shuffles, _same_size))
    _module("aiter.utility.fp4_utils", e8m0_shuffle=_same_size)

    import torch

    card = types.SimpleNamespace(
        name=arch,
        gcnArchName=f"{arch}:sramecc+:xnack-",
        major=int(arch[3:-2]),
        minor=int(arch[-2]),
        warp_size=64 if arch.startswith("gfx9") else 32,
        multi_processor_count=multiprocessors,
        total_memory=memory,
        is_integrated=False,
    )
    vars(torch.version).update(hip="7.2.0", cuda=None)
    vars(torch.cuda).update(get_device_properties=lambda device=None: card, Event=mock.Mock)
    vars(torch.accelerator).update(empty_cache=lambda: None)

    from vllm import platforms
    from vllm.platforms.rocm import RocmPlatform

    platforms._current_platform = RocmPlatform()
    vars(platforms._current_platform).update(device_count=lambda: MANY_CARDS)

    from vllm.plugins import load_general_plugins
    from vllm.utils import torch_utils

    torch_utils._aux_stream = mock.Mock(name="second stream")
    for name, has_it in (
        ("rdna3_moe", arch == "gfx1100"),
        ("rdna_hybrid_w4a16_moe", arch.startswith("gfx115")),
    ):
        with contextlib.suppress(ImportError):  # its probe looks for vLLM's compiled ROCm library
            kernel = importlib.import_module(f"vllm.model_executor.layers.fused_moe.experts.{name}")
            setattr(kernel, f"{name}_kernel_available", mock.Mock(return_value=has_it))
    load_general_plugins()
