"""The plugin's figures, in the process that builds an engine."""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from .record import Group, Hook

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM
    from vllm.v1.engine.llm_engine import LLMEngine

    from ..integrations.vllm.metrics import EngineMetrics

PATCHES = Group("In the process that builds an engine, where the plugin acts")
SERVER = "vllm.v1.engine.async_llm:AsyncLLM"
SCRIPT = "vllm.v1.engine.llm_engine:LLMEngine"
# A stat-logger plugin cannot reach the workers, and would override --disable-log-stats on every platform.
around = functools.partial(PATCHES.around, remove_when="A stat-logger plugin can ask the workers")


def _statistics(engine: "AsyncLLM | LLMEngine") -> "EngineMetrics":
    from ..integrations.vllm.metrics import EngineMetrics

    if "_moe_plugin" not in vars(engine):
        engine._moe_plugin = EngineMetrics(engine)
    return engine._moe_plugin


@around(
    f"{SERVER}.__init__",
    reason="Adds every engine's figures to `/metrics`",
    probe=lambda: pkgutil.resolve_name("vllm.v1.engine.core_client:AsyncMPClient._call_utility_async"),
)
def _publish(upstream: Hook, self: "AsyncLLM", *args: Any, **kwargs: Any) -> None:
    upstream(self, *args, **kwargs)
    if self.log_stats:
        _statistics(self).publish()


@around(f"{SERVER}.do_log_stats", reason="Logs the pool's hit rate")
async def _log_in_a_server(upstream: Hook, self: "AsyncLLM") -> None:
    await upstream(self)
    if self.log_stats:
        await _statistics(self).refresh()
        _statistics(self).log()


@around(f"{SCRIPT}.do_log_stats", reason="Logs the pool's hit rate")
def _log_in_a_script(upstream: Hook, self: "LLMEngine") -> None:
    upstream(self)
    if self.log_stats and _statistics(self).may_change:
        statistics = _statistics(self)
        statistics.reports = self.collective_rpc("moe_plugin_report")
        statistics.log()
