"""Applied before a model is built, wherever the plugin acts."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import settings
from .record import Group, Hook

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig

GPTQ = Group("Where the plugin acts, for GPTQ")
NAMES = Group("Where it acts, for the comparison with the checkpoint")
WIDTHS = Group("Where it acts, as a layer is configured")


@GPTQ.around(
    "vllm.model_executor.layers.quantization.auto_gptq:AutoGPTQConfig.from_config",
    reason="Loads asymmetric GPTQ, which vLLM refuses",
    remove_when="vLLM has kernels for it",
)
def _allow_asymmetric(upstream: Hook, cls: type, config: dict[str, object]) -> object:
    from ..integrations.vllm.loading.gptq import AsymmetricGptqConfig, is_asymmetric

    asymmetric = cls.__name__ == "AutoGPTQConfig" and is_asymmetric(config)
    return upstream(AsymmetricGptqConfig if asymmetric else cls, config)


@NAMES.around(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader.get_all_weights",
    reason="Tells the comparison with the checkpoint each tensor's name, and shows it gpt-oss's uncut",
    remove_when="vLLM checks what it loads",
)
def _watch_the_file(
    upstream: Hook,
    self: object,
    model_config: "ModelConfig",
    model: "torch.nn.Module",
    *args: Any,
    **kwargs: Any,
) -> Iterable[tuple[str, "torch.Tensor"]]:
    from ..integrations.vllm.loading.hooks import watched_weights

    return watched_weights(upstream(self, model_config, model, *args, **kwargs), model_config, model)


@WIDTHS.around(
    "vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__",
    reason="Names a width that the ranks cannot share, and lets ungated experts run in CPU mode",
    remove_when="vLLM does the first, and asks the platform about the second",
)
def _check_the_layer(upstream: Hook, self: "FusedMoEConfig") -> None:
    ranks = self.moe_parallel_config.tp_size
    if self.intermediate_size % ranks:
        raise ValueError(
            f"{ranks} ranks cannot share experts of width {self.intermediate_size}; "
            "use a divisor, or --enable-expert-parallel"
        )
    try:
        upstream(self)
    except NotImplementedError:
        if self.is_act_and_mul or not settings.host():  # its last step refuses ungated experts
            raise
