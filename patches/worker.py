"""Stand-ins for the hooks by which newer vLLM tells plugins that weights have changed, slept or woken."""

from typing import TYPE_CHECKING, Any

from .record import Group, Hook, lacks

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

    from ..ops.offload import Pool

WORKER = "vllm.v1.worker.gpu_worker:Worker"
LOADERS = "vllm.model_executor.model_loader"
UPDATES = Group(
    "In a worker where it acts, before vLLM 0.34",
    is_needed=lambda: lacks(f"{LOADERS}.weight_utils:finalize_model_weights"),
)
SLEEP = Group(
    "In a worker where it acts, before vLLM 0.35",
    is_needed=lambda: lacks(f"{LOADERS}.base_loader:BaseModelLoader.on_sleep"),
)
GGUF_RELOADS = Group(
    "In a worker where it acts, before vLLM 0.35, for GGUF",
    is_needed=lambda: lacks(f"{LOADERS}.base_loader:BaseModelLoader.reload_model"),
)


@GGUF_RELOADS.around(
    f"{WORKER}.reload_weights", reason="Reloads a GGUF file", remove_when="vLLM 0.35 is the oldest"
)
def _reload_gguf(upstream: Hook, self: "Worker", *args: Any, **kwargs: Any) -> None:
    from ..integrations.vllm.loading.offload import GGUF_FORMAT

    if self.vllm_config.load_config.load_format != GGUF_FORMAT:
        return upstream(self, *args, **kwargs)
    from ..integrations.gguf.loader.loader import reload_without_vllm

    return reload_without_vllm(upstream, self, *args, **kwargs)


def _pools(worker: "Worker") -> list["Pool"]:
    from ..integrations.vllm.state import states_of

    return [state.pool for state in states_of(worker) if state.pool is not None]


def _then_finish(upstream: Hook, self: "Worker", *args: Any, **kwargs: Any) -> None:
    from ..integrations.vllm.state import states_of

    upstream(self, *args, **kwargs)
    for state in states_of(self):
        state.process_weights_after_loading()


for _name in ("finish_weight_update", "reload_weights"):
    UPDATES.around(
        f"{WORKER}.{_name}",
        reason="Empties the pool, and compares the layers with the new weights",
        remove_when="vLLM 0.34 is the oldest",
    )(_then_finish)


@SLEEP.around(f"{WORKER}.sleep", reason="Keeps the pool's counts", remove_when="vLLM 0.35 is the oldest")
def _before_sleep(upstream: Hook, self: "Worker", *args: Any, **kwargs: Any) -> None:
    for pool in _pools(self):
        pool.sleep()
    upstream(self, *args, **kwargs)


@SLEEP.around(
    f"{WORKER}.wake_up",
    reason="Empties the pool, whose memory may be new",
    remove_when="vLLM 0.35 is the oldest",
)
def _after_waking(upstream: Hook, self: "Worker", tags: list[str] | None = None) -> None:
    from ..integrations.vllm.loading.offload import wake

    upstream(self, tags)
    for pool in _pools(self):
        wake(pool, tags)
