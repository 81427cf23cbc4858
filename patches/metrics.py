"""Applied in the process that builds an engine, where the plugin acts on a MoE model."""

import functools
from typing import Any

from .record import Patch, patch

SERVER, SCRIPT = "vllm.v1.engine.async_llm:AsyncLLM", "vllm.v1.engine.llm_engine:LLMEngine"
# A stat-logger plugin cannot reach the workers, and would override --disable-log-stats on every platform.
REACHES_WORKERS = "A stat-logger plugin can ask the workers"
PATCHES: list[Patch] = []


def _statistics(engine: Any) -> Any:
    from ..integrations.vllm.metrics import Statistics

    if "_moe_plugin" not in vars(engine):
        engine._moe_plugin = Statistics(engine)
    return engine._moe_plugin


@patch(
    PATCHES,
    f"{SERVER}.__init__",
    ("self",),
    reason="Adds the plugin's figures to `/metrics`",
    remove_when=REACHES_WORKERS,
)
def _publish(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        upstream(self, *args, **kwargs)
        if self.log_stats:
            _statistics(self).publish()

    return __init__


@patch(
    PATCHES,
    f"{SERVER}.do_log_stats",
    ("self",),
    reason="Logs the pool's hit rate",
    remove_when=REACHES_WORKERS,
)
def _log_in_a_server(upstream: Any) -> Any:
    @functools.wraps(upstream)
    async def do_log_stats(self: Any) -> None:
        await upstream(self)
        if self.log_stats:
            await _statistics(self).refresh()
            _statistics(self).log()

    return do_log_stats


@patch(
    PATCHES,
    f"{SCRIPT}.do_log_stats",
    ("self",),
    reason="Logs the pool's hit rate",
    remove_when=REACHES_WORKERS,
)
def _log_in_a_script(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def do_log_stats(self: Any) -> None:
        upstream(self)
        if self.log_stats and (statistics := _statistics(self)).may_change:
            statistics.reports = self.collective_rpc("moe_plugin_report")
            statistics.log()

    return do_log_stats
