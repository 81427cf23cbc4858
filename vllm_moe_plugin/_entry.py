"""The two entry points that vLLM calls. Importing this module imports neither vLLM nor torch."""

import importlib.util
import os
import sys

from . import _settings

HOST_ENVIRONMENT = {
    "TRITON_INTERPRET": "1",  # vLLM's model runner does its bookkeeping in Triton kernels
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton enabled although no driver is active
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_MLA_DISABLE": "1",
}


def host_platform() -> str | None:
    if not _settings.host():
        return None
    prepare_host_environment()
    return "vllm_moe_plugin._host.platform.HostPlatform"


def prepare_host_environment() -> None:
    os.environ.update(HOST_ENVIRONMENT)
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def register() -> None:
    from vllm.platforms import current_platform

    from . import patches

    _settings.host()  # vLLM swallows what a platform hook raises, so a bad value is reported here
    active = _settings.acts_unasked(current_platform)
    if current_platform.device_name == "hpu":
        # vllm-gaudi overwrites MoERunner.forward on import. Importing it now puts our wrapper on top.
        __import__("vllm_gaudi").register_ops()
    groups = ["startup", *(["runner"] if active else []), *(["host"] if _settings.host() else [])]
    problem = patches._apply(groups)
    if problem is None:
        # Apart from the rest: that package has its own releases, and most GGUF files need no patch.
        if active and importlib.util.find_spec("vllm_gguf_plugin") and (moved := patches._apply(["gguf"])):
            _settings.logger.warning("moe plugin: the GGUF loader is unchanged: %s", moved)
        return
    if _settings.is_forced() or _settings.host() or any(arg.startswith("--plugins") for arg in sys.argv):
        raise _settings.PluginError(f"moe plugin: asked for, but it cannot act: {problem}")
    _settings.logger.warning("moe plugin: inactive, and vLLM is unchanged: %s", problem)
