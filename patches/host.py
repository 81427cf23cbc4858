"""Applied on the host platform only, where vLLM's compiled MoE kernels cannot load."""

import importlib
from typing import Any

from .record import Group, Patch

NATIVE_CPU = "vLLM's standard wheel runs MoE layers on a CPU"


def _host_moe() -> Any:
    return importlib.import_module("vllm_moe_plugin.integrations.vllm.host.moe")


PATCHES = Group(
    "In CPU mode",
    *(
        Patch(
            f"vllm._custom_ops:{name}",
            "vLLM's own routers need it, for the layers left to upstream",
            NATIVE_CPU,
            lambda _, name=name: getattr(_host_moe(), name),  # type: ignore[misc]
            ("topk_weights",),
        )
        for name in ("topk_softmax", "topk_sigmoid", "topk_hash_softplus_sqrt")
    ),
)
