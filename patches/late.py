"""Where a model is not yet as it will serve when its loader returns, adoption waits."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .record import Group, Hook

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker

GAUDI = Group("On Gaudi")
SLEEP = Group("In a worker with sleep mode")
waiting: list[Callable[[], None]] = []  # an adoption for each model that has loaded: the target's, a draft's
in_memory_pool: list["Worker"] = []  # the worker, while it loads inside one


def loads_in_a_pool(vllm_config: "VllmConfig") -> bool:
    """Whether the worker loads its weights inside a memory pool, in which no graph can be captured."""
    options = ("enable_sleep_mode", "enable_cumem_allocator")
    return any(getattr(vllm_config.model_config, name, False) for name in options)


def _adopt_waiting() -> None:
    while waiting:
        waiting.pop(0)()


@GAUDI.around(
    "vllm_gaudi.v1.worker.hpu_model_runner:HPUModelRunner._maybe_compile",
    reason="Plans and tries the layers as they will serve: on the card, and after INC has converted them",
    remove_when="vllm-gaudi calls plugins after converting a model",
)
def _before_compiling(upstream: Hook, self: object, *args: Any, **kwargs: Any) -> Any:
    _adopt_waiting()
    return upstream(self, *args, **kwargs)


@SLEEP.around(
    "vllm.v1.worker.gpu_worker:Worker.load_model",
    reason="Races the layers after sleep mode's memory pool has closed, since no graph can be captured in it",
    remove_when="vLLM calls plugins after loading a model",
)
def _after_the_pool(upstream: Hook, self: "Worker", *args: Any, **kwargs: Any) -> None:
    from vllm.config import set_current_vllm_config

    if not loads_in_a_pool(self.vllm_config):
        return upstream(self, *args, **kwargs)
    in_memory_pool.append(self)
    try:
        upstream(self, *args, **kwargs)
    finally:
        in_memory_pool.clear()
    with set_current_vllm_config(self.vllm_config):
        _adopt_waiting()
