"""The two entry points that vLLM calls. Importing this module imports neither vLLM nor torch."""

import importlib.util

from . import settings


def host_platform() -> str | None:
    """Name the class of CPU mode's platform for vLLM, or return None if CPU mode is off."""
    if not settings.host():
        return None
    settings.prepare_host_environment()
    return "vllm_moe_plugin.integrations.vllm.host.platform.HostPlatform"


def register() -> None:
    """Apply the plugin's patches to vLLM.

    If they cannot be applied, that is an error when the plugin was asked for, and otherwise a warning.
    """
    from vllm.platforms import current_platform

    from . import patches, runners

    settings.host()  # vLLM swallows what a platform hook raises, so a bad value is reported here
    settings.offloads()
    active = runners.is_active_by_default(current_platform)
    ours = runners.platform_class_for(current_platform)
    problem = patches.apply(["loading", *(ours.patch_groups if ours else ())])
    if problem is None:
        patches.apply_each([*patches.EVERYWHERE, *(patches.BEFORE_CONFIGS if active else ())])
        if active and importlib.util.find_spec("vllm_gguf_plugin"):
            _register_gguf()
        return
    if settings.is_asked_for():
        raise settings.PluginError(f"moe plugin: asked for, but it cannot act: {problem}")
    settings.logger.warning("moe plugin: inactive, and vLLM is unchanged: %s", problem)


def _register_gguf() -> None:
    """Install the GGUF loader. It is apart from the rest, as vllm-gguf-plugin has releases of its own."""
    from . import patches

    problem = patches.apply(["gguf"])
    if problem:
        settings.logger.warning("moe plugin: GGUF files are left to vllm-gguf-plugin: %s", problem)
        return
    from .integrations.gguf import loader

    loader.register()
