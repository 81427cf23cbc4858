"""vllm-gaudi's real MoE methods and router, on a CPU, over the stand-in for Intel's op.

VLLM_GAUDI names its checkout. Its patches cannot be undone, so these tests need a process of their own.
"""

import functools
import importlib
import inspect
import os
import sys
import types
from unittest import mock

import torch

CHECKOUT = os.environ.get("VLLM_GAUDI")
MODULES = (
    "hpu_fused_moe",
    "hpu_fp8",
    "hpu_compressed_tensors",
    "hpu_mxfp4",
    "hpu_grouped_topk_router",
    "hpu_awq",
    "hpu_gptq",
)


def _rest_of_the_bridge():
    """What it calls of `habana_frameworks`, beside the ops."""
    root = sys.modules["habana_frameworks.torch"]
    members = {
        "core": dict(mark_step=lambda: None),
        "utils": {},
        "utils.internal": dict(is_lazy=lambda: False),
        "utils.experimental": dict(
            _get_device_type=lambda: 3,
            synDeviceType=types.SimpleNamespace(synDeviceGaudi2=2, synDeviceGaudi3=3),
        ),
    }
    for name, given in members.items():
        module = sys.modules[f"{root.__name__}.{name}"] = types.ModuleType(name)
        vars(module).update(given, __path__=[])
        parent, _, own = f"{root.__name__}.{name}".rpartition(".")
        setattr(sys.modules[parent], own, module)
    sys.modules["habana_frameworks"].torch = root
    torch.hpu.synchronize = lambda: None


def _bridge_to_this_vllm():
    """A checkout that matches the installed vLLM needs none of this."""
    from vllm.model_executor.layers.fused_moe import layer
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

    theirs = layer.create_fused_moe_router
    known = inspect.signature(theirs).parameters
    layer.create_fused_moe_router = lambda **given: theirs(**{k: v for k, v in given.items() if k in known})
    if not hasattr(MoERunner, "_maybe_sync_shared_experts_stream"):
        MoERunner._maybe_sync_shared_experts_stream = lambda *_: None
    if not hasattr(cpu_moe, "select_experts"):
        from vllm.model_executor.layers.fused_moe.router.cpu_router import select_experts

        cpu_moe.select_experts = select_experts


def install():
    _rest_of_the_bridge()  # each test has a new stand-in
    _import_it()


@functools.cache
def _import_it():
    sys.path.insert(0, CHECKOUT)
    os.environ["VLLM_BUILD"] = "1.24.0.0"
    for name in MODULES:
        importlib.import_module(f"vllm_gaudi.ops.{name}")
    _bridge_to_this_vllm()
    one_rank = dict(dispatch_tensor=lambda tensor, *_: tensor, get_hpu_dp_metadata=lambda: None)
    vars(sys.modules["vllm_gaudi.ops.hpu_fused_moe"]).update(one_rank)
    sys.modules["vllm_gaudi"].register_ops = mock.Mock()  # the rest need the card
