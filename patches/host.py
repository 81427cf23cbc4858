"""Applied on the host platform only, where vLLM's compiled MoE kernels cannot load."""

import functools
import importlib
from typing import Any

from .record import Patch, patch

MOE = "vllm.model_executor.layers.fused_moe"
NATIVE_CPU = "vLLM's standard wheel runs MoE layers on a CPU"


def _host_moe() -> Any:
    return importlib.import_module("vllm_moe_plugin.integrations.vllm.host.moe")


PATCHES = [
    Patch(
        f"vllm._custom_ops:{name}",
        "vLLM's own routers need it, for the layers left to upstream",
        NATIVE_CPU,
        lambda _, name=name: getattr(_host_moe(), name),  # type: ignore[misc]
        ("topk_weights",),
    )
    for name in ("topk_softmax", "topk_sigmoid", "topk_hash_softplus_sqrt")
]


@patch(
    PATCHES,
    f"{MOE}.config:FusedMoEConfig.__post_init__",
    ("self",),
    reason="Its last step refuses ungated experts on any platform but three",
    remove_when="vLLM asks the platform",
)
def _allow_ungated(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def __post_init__(self: Any) -> None:
        try:
            upstream(self)
        except NotImplementedError as error:
            if "is_act_and_mul" not in str(error):
                raise

    return __post_init__
