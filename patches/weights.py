"""Applied before a model is built, wherever the plugin acts."""

import functools
from typing import Any

from .. import settings
from .record import Group, Hook

PATCHES = Group("Where it acts unasked, or by a named back end")


@PATCHES.around(
    "vllm.model_executor.layers.fused_moe.routed_experts:RoutedExperts._get_quant_method",
    reason="Loads the checkpoints for which vLLM has no expert kernel here (in CPU mode, any), "
    "gives offloaded experts their host memory, mends its loaders, and watches what they load",
    remove_when="vLLM lets a plugin supply a method's kernel, and checks what it loads",
)
def _own_where_needed(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    from ..integrations.vllm.loading import method_for

    return method_for(self, functools.partial(upstream, self, *args, **kwargs))


@PATCHES.around(
    "vllm.model_executor.layers.quantization.auto_gptq:AutoGPTQConfig.from_config",
    reason="Loads asymmetric GPTQ, which vLLM refuses",
    remove_when="vLLM has kernels for it",
)
def _allow_asymmetric(upstream: Hook, cls: type, config: dict[str, Any]) -> Any:
    from ..integrations.vllm.gptq import AsymmetricGptqConfig, is_asymmetric

    asymmetric = cls.__name__ == "AutoGPTQConfig" and is_asymmetric(config)
    return upstream(AsymmetricGptqConfig if asymmetric else cls, config)


@PATCHES.around(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
    reason="Tells the comparison with the checkpoint each tensor's name, and shows it gpt-oss's uncut",
    remove_when="vLLM checks what it loads",
)
def _watch_the_file(
    upstream: Hook, self: Any, model_config: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    from ..integrations.vllm.loading import watched_weights

    return watched_weights(upstream(self, model_config, model, *args, **kwargs), model_config, model)


@PATCHES.around(
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__",
    reason="Names a width that the ranks cannot share, and lets ungated experts run in CPU mode",
    remove_when="vLLM does the first, and asks the platform about the second",
)
def _check_the_layer(upstream: Hook, self: Any) -> None:
    if self.intermediate_size % (ranks := self.moe_parallel_config.tp_size):
        raise ValueError(
            f"{ranks} ranks cannot share experts of width {self.intermediate_size}; "
            "use a divisor, or --enable-expert-parallel"
        )
    try:
        upstream(self)
    except NotImplementedError as error:
        if not (settings.host() and "is_act_and_mul" in str(error)):  # its last step
            raise
