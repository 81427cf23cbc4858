"""The error for a layer that differs from its checkpoint."""

from ..... import settings


class Mismatch(settings.PluginError):
    """What was loaded has been shown to differ from the checkpoint."""


def mismatch(layer_name: str, what: str) -> Mismatch:
    return Mismatch(
        f"moe plugin: {layer_name} does not equal its checkpoint: {what}. Either the files are incomplete or "
        "do not fit their config.json, or vLLM misloads this format on these ranks: download them again, or "
        "try other ranks. vLLM's own kernels would read the same tables; to serve them unchecked, set "
        f"{settings.BACKEND}=off."
    )
