"""Weights may sleep, wake or change after they are loaded."""

import functools
from typing import Any

from .record import Group, Hook

PATCHES = Group("In a worker where it acts")
WORKER = "vllm.v1.worker.gpu_worker:Worker"
around = functools.partial(
    PATCHES.around, remove_when="vLLM tells plugins when weights sleep, wake or change"
)


def _pool(worker: Any) -> Any:
    from ..integrations.vllm.offload import pool_of

    return pool_of(worker.get_model())


@around(f"{WORKER}.update_weights", reason="Empties the pool")
def _then_clear(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return upstream(self, *args, **kwargs)
    finally:
        if pool := _pool(self):
            pool.clear()


@around(f"{WORKER}.finish_weight_update", reason="Compares the layers with what was sent")
def _then_compare(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    from ..integrations.vllm.loading import compare_after_reload

    result = _then_clear(upstream, self, *args, **kwargs)
    compare_after_reload(self)
    return result


@around(
    f"{WORKER}.reload_weights",
    reason="Empties the pool, compares the layers with the new checkpoint, and before 0.35 reloads GGUF",
)
def _reload(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    from ..integrations.vllm.offload import GGUF_FORMAT

    is_gguf = self.vllm_config.load_config.load_format == GGUF_FORMAT
    if is_gguf and not hasattr(BaseModelLoader, "reload_model"):
        from ..integrations.gguf.loader.loader import reload_without_vllm

        upstream = functools.partial(reload_without_vllm, upstream)
    return _then_compare(upstream, self, *args, **kwargs)


@around(f"{WORKER}.sleep", reason="Keeps the pool's counts")
def _before_sleep(upstream: Hook, self: Any, *args: Any, **kwargs: Any) -> Any:
    if pool := _pool(self):
        pool.sleep()
    return upstream(self, *args, **kwargs)


@around(f"{WORKER}.wake_up", reason="Empties the pool, whose memory may be new")
def _after_waking(upstream: Hook, self: Any, tags: list[str] | None = None) -> None:
    upstream(self, tags)
    if (pool := _pool(self)) and (tags is None or "weights" in tags):
        pool.wake()
