"""This is vLLM's CPU platform, less the compiled extension that the standard wheel lacks."""

from typing import TYPE_CHECKING

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

if TYPE_CHECKING:  # vLLM imports its platform before these
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

KV_CACHE_BYTES = 1 << 30


class HostPlatform(CpuPlatform):
    """This is the platform that vLLM runs on in CPU mode."""

    _enum = PlatformEnum.OOT  # sends every layer to its plain torch form
    simple_compile_backend = "eager"  # so that no C++ compiler is needed

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: "AttentionBackendEnum | None",
        attn_selector_config: "AttentionSelectorConfig",
        *args: object,
        **kwargs: object,
    ) -> str:
        """Name CPU mode's attention back end, or refuse a kind of attention that it lacks."""
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise lacks("latent or sparse attention")
        return f"{__package__}.attention.HostAttention"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """Hide attention in a custom op only from a compiler, since the op costs as much as the attention."""
        from vllm.config import CompilationMode, get_current_vllm_config

        return get_current_vllm_config().compilation_config.mode != CompilationMode.NONE

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.worker.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.worker.HostPunica"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Refuse the options that CPU mode lacks, and set its worker and its defaults."""
        cache = vllm_config.cache_config
        parallel = vllm_config.parallel_config
        if cache.cache_dtype != "auto":
            raise lacks(f"--kv-cache-dtype {cache.cache_dtype}")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.HostWorker"
        executor = parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        # vLLM gives a lone worker its own process, to bind its threads. CPU mode binds none, and the engine's
        # process would spin on a core that the kernels need.
        parallel.distributed_executor_backend = executor
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        vllm_config.compilation_config.custom_ops = ["none"]
        # It would run every kernel once more in the interpreter, which compiles nothing.
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False


def lacks(feature: str) -> NotImplementedError:
    """Give the error that refuses a feature in CPU mode."""
    return NotImplementedError(
        f"CPU mode has no {feature}; unset VLLM_MOE_PLUGIN_HOST and use an accelerator, "
        "or test the model's MoE layer alone with `vllm-moe check MODEL`"
    )
