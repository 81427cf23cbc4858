"""vLLM's CPU platform, less the compiled extension that the standard wheel lacks."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum

KV_CACHE_BYTES = 1 << 30


class HostPlatform(CpuPlatform):
    _enum = PlatformEnum.OOT  # sends every layer to its plain torch form
    simple_compile_backend = "eager"  # so that no C++ compiler is needed

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, *args: Any, **kwargs: Any
    ) -> str:
        if attn_selector_config.use_mla or attn_selector_config.use_sparse:
            raise lacks("latent or sparse attention")
        return f"{__package__}.attention.HostAttention"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.worker.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.worker.HostPunica"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
        if cache.cache_dtype != "auto":
            raise lacks(f"--kv-cache-dtype {cache.cache_dtype}")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.HostWorker"
        super().check_and_update_config(vllm_config)
        cache.kv_cache_memory_bytes = cache.kv_cache_memory_bytes or KV_CACHE_BYTES
        vllm_config.compilation_config.custom_ops = ["none"]
        # It would run every kernel once more in the interpreter, which compiles nothing.
        if hasattr(vllm_config.kernel_config, "enable_jit_warmup"):
            vllm_config.kernel_config.enable_jit_warmup = False


def lacks(feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"CPU mode has no {feature}; unset VLLM_MOE_PLUGIN_HOST and use an accelerator, "
        "or test the model's MoE layer alone with `vllm-moe check MODEL`"
    )
