"""Applied before a model is built, wherever the plugin acts."""

import functools
from typing import Any

from .. import settings
from .record import Patch, patch

PATCHES: list[Patch] = []


@patch(
    PATCHES,
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method",
    ("self",),
    reason="Loads the low-bit checkpoints for which vLLM has no expert kernel here; on the host, that is all",
    remove_when="vLLM lets a plugin supply a method's kernel",
)
def _own_where_needed(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def _get_quant_method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if settings.host():
            from ..integrations.vllm.host.moe import method_for
        else:
            from ..integrations.vllm.owning import method_for

        return method_for(self, functools.partial(upstream, self, *args, **kwargs))

    return _get_quant_method
