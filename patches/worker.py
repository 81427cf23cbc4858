"""Applied in a worker where the plugin acts: weights may sleep, wake or change after they are loaded."""

import functools
from collections.abc import Callable
from typing import Any

from .record import Patch

WORKER = "vllm.v1.worker.gpu_worker:Worker"
NOTIFIES = "vLLM tells plugins when weights sleep, wake or change"


def _pool(worker: Any) -> Any:
    from ..integrations.vllm.offload import pool_of

    return pool_of(worker.get_model())


def _then_clear(upstream: Any) -> Callable[..., Any]:
    @functools.wraps(upstream)
    def rewrite(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return upstream(self, *args, **kwargs)
        finally:
            if pool := _pool(self):
                pool.clear()

    return rewrite


def _then_compare(upstream: Any) -> Callable[..., Any]:
    @functools.wraps(upstream)
    def finish(self: Any, *args: Any, **kwargs: Any) -> Any:
        from ..integrations.vllm.loading import compare_after_reload

        result = _then_clear(upstream)(self, *args, **kwargs)
        compare_after_reload(self)
        return result

    return finish


def _reload(upstream: Any) -> Callable[..., Any]:
    @functools.wraps(upstream)
    def reload_weights(
        self: Any, weights_iterator: Any = None, weights_path: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if weights_iterator is not None or "_moe_plugin_header" not in vars(self.get_model()):
            return upstream(self, weights_iterator, weights_path, *args, **kwargs)
        from ..integrations.vllm.gguf.adapter import reload

        return reload(self.get_model(), self.vllm_config, weights_path)

    return _then_compare(reload_weights)


def _before_sleep(upstream: Any) -> Callable[..., Any]:
    @functools.wraps(upstream)
    def sleep(self: Any, *args: Any, **kwargs: Any) -> Any:
        if pool := _pool(self):
            pool.sleep()
        return upstream(self, *args, **kwargs)

    return sleep


def _after_waking(upstream: Any) -> Callable[..., Any]:
    @functools.wraps(upstream)
    def wake_up(self: Any, tags: list[str] | None = None) -> None:
        upstream(self, tags)
        if (pool := _pool(self)) and (tags is None or "weights" in tags):
            pool.wake()

    return wake_up


PATCHES = [
    Patch(
        f"{WORKER}.reload_weights",
        "Empties the pool, compares the layers with the new checkpoint, and reloads a GGUF file",
        NOTIFIES,
        _reload,
        ("self",),
    ),
    Patch(
        f"{WORKER}.finish_weight_update",
        "Compares the layers with what was sent",
        NOTIFIES,
        _then_compare,
        ("self",),
    ),
    Patch(f"{WORKER}.update_weights", "Empties the pool", NOTIFIES, _then_clear, ("self",)),
    Patch(f"{WORKER}.sleep", "Keeps the pool's counts", NOTIFIES, _before_sleep, ("self",)),
    Patch(
        f"{WORKER}.wake_up",
        "Empties the pool, whose memory may be new",
        NOTIFIES,
        _after_waking,
        ("self", "tags"),
    ),
]
