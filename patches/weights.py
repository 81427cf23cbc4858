"""Applied before a model is built, wherever the plugin acts."""

import functools
from typing import Any

from .record import Patch, patch

PATCHES: list[Patch] = []


@patch(
    PATCHES,
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method",
    ("self",),
    reason="Loads the checkpoints for which vLLM has no expert kernel here (on the host, any), "
    "gives offloaded experts their host memory, and puts integer zero points in their places under EP",
    remove_when="vLLM lets a plugin supply a method's kernel, and its zero-point loaders map expert ids",
)
def _own_where_needed(upstream: Any) -> Any:
    from vllm.platforms import current_platform

    @functools.wraps(upstream)
    def _get_quant_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if type(current_platform).__name__ == "HostPlatform":
            from ..integrations.vllm.host.moe import method_for
        else:
            from ..integrations.vllm.owning import method_for

        from ..integrations.vllm import offload
        from ..integrations.vllm.zero_points import mend_loading

        choose = method_for if offload.loading is None else offload.loading.method_for
        method = choose(self, functools.partial(upstream, self, *args, **kwargs))
        if self.use_ep:
            mend_loading(method)
        return method

    return _get_quant_method
