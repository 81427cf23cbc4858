"""`explain`'s child, kept between calls: a new one spends 15 seconds importing vLLM."""

import contextlib
import os

from vllm_moe_plugin import settings
from vllm_moe_plugin.tools import child

started, kept, closing = child.started, {}, contextlib.ExitStack()


def follow(environment):
    from vllm._aiter_ops import rocm_aiter_ops

    os.environ.update(environment)
    rocm_aiter_ops.refresh_env_variables()


@contextlib.contextmanager
def reused(arch, card_bytes, aiter):
    """Only the latest card's is kept."""
    if arch not in kept:
        close()
        kept[arch] = closing.enter_context(started(arch, card_bytes, aiter))
    environment = {
        name: os.getenv(name, "") for name in (settings.BACKEND, settings.RESIDENT, settings.CACHE)
    }
    environment["VLLM_ROCM_MOE_PADDING"] = os.getenv("VLLM_ROCM_MOE_PADDING", "1")
    kept[arch].submit(follow, environment | {"VLLM_ROCM_USE_AITER": str(int(aiter))}).result()
    yield kept[arch]


def close():
    kept.clear()
    closing.close()
