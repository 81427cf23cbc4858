"""The workers' reports, as Prometheus metrics and a periodic log line.

Workers are asked between steps, and only once unless they have a pool. A step does no work for it.
"""

import asyncio
import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

import prometheus_client

from ...plan.memory import gib
from ...settings import logger

SCRAPE_SECONDS = 2  # then a scrape gets the last figures, as during a long prefill
COUNTERS = {
    "hits": ("vllm_moe_offload_hits", "Experts that a layer needed and found on the card."),
    "misses": ("vllm_moe_offload_misses", "Experts that a layer needed from host memory."),
    "bytes_copied": ("vllm_moe_offload_copied_bytes", "Bytes of experts copied from host memory."),
}
LABELS = ("model_name", "engine", "rank")
_scraping = threading.Lock()


class Instruments:
    def __init__(self) -> None:
        # The registry collects in order, so this refreshes those below.
        prometheus_client.REGISTRY.register(self)  # type: ignore[arg-type]
        self.source: Callable[[], Statistics | None] = lambda: None  # weak, so that an engine can go
        self.layers = _gauge("layers", "MoE layers, by the back end that runs them.", "backend")
        self.draft = _gauge("draft_layers", "The same, for the model that drafts tokens.", "backend")
        self.left = _gauge(
            "upstream_layers", "MoE layers left to vLLM at some token counts.", "tokens", "reason"
        )
        self.ratio = _gauge(
            "guard_time_ratio", "The plugin's time over vLLM's, as timed at start-up.", "tokens"
        )
        self.resident = _gauge("offload_resident_ratio", "The share of the experts that the card holds.")
        self.counters = {key: prometheus_client.Counter(*about, LABELS) for key, about in COUNTERS.items()}

    def describe(self) -> Iterable[Any]:
        return ()

    def collect(self) -> Iterable[Any]:
        if (source := self.source()) is not None:
            source.refresh_from_another_thread()
        return ()

    def show(self, model: str, report: dict[str, Any], before: dict[str, Any]) -> None:
        own = model, report["engine"], report["rank"]
        for backend, count in report["layers"].items():
            self.layers.labels(*own, backend).set(count)
        for backend, count in report["draft_layers"].items():
            self.draft.labels(*own, backend).set(count)
        for each in report["upstream"]:
            self.left.labels(*own, each["tokens"], each["reason"]).set(each["layers"])
        for tokens, ratio in report["time_ratios"].items():
            self.ratio.labels(*own, tokens).set(ratio)
        if pool := report["offload"]:
            self.resident.labels(*own).set(pool["resident"])
            for key, counter in self.counters.items():
                counter.labels(*own).inc(max(0, pool[key] - before.get(key, 0)))


def _gauge(name: str, meaning: str, *labels: str) -> prometheus_client.Gauge:
    return prometheus_client.Gauge(
        f"vllm_moe_{name}", meaning, (*LABELS, *labels), multiprocess_mode="mostrecent"
    )


instruments = functools.cache(Instruments)  # a name can be registered only once


class Statistics:
    def __init__(self, engine: Any) -> None:
        self.engine, self.published = weakref.proxy(engine), False
        self._pending: futures.Future[None] | None = None
        self.reports: list[dict[str, Any]] = []
        self._logged = dict.fromkeys(COUNTERS, 0)
        self._asking = asyncio.Lock()

    @property
    def may_change(self) -> bool:
        return not self.reports or any(each["offload"] for each in self.reports)

    def publish(self) -> None:
        # Several API servers share one registry.
        self.published = getattr(self.engine.engine_core, "client_index", 0) == 0
        with contextlib.suppress(RuntimeError):  # outside a loop, only the periodic refresh is left
            self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
            instruments().source = weakref.ref(self)
            # With several API servers, as data parallelism has by default, a scrape does not reach this one.
            self._pending = asyncio.run_coroutine_threadsafe(self.refresh(), self._loop)

    async def refresh(self) -> None:
        async with self._asking:
            if not (self.published and self.may_change) or self.engine.errored:
                return
            before = [each["offload"] for each in self.reports]
            self.reports = await self._ask_every_engine()
            for report, pool in itertools.zip_longest(self.reports, before):
                instruments().show(self.engine.model_config.served_model_name, report, pool or {})

    async def _ask_every_engine(self) -> list[dict[str, Any]]:
        """vLLM's own `collective_rpc` returns only the first engine's answer."""
        client, call = self.engine.engine_core, ("collective_rpc", "moe_plugin_report", None, (), None)
        answers = await asyncio.gather(
            *(client._call_utility_async(*call, engine=each) for each in client.core_engines)
        )
        return [report for reports in answers for report in reports]

    def refresh_from_another_thread(self) -> None:
        if self.may_change and threading.current_thread() is not self._thread and self._loop.is_running():
            with _scraping:
                if self._pending is None or self._pending.done():
                    self._pending = asyncio.run_coroutine_threadsafe(self.refresh(), self._loop)
            futures.wait([self._pending], SCRAPE_SECONDS)

    def log(self) -> None:
        totals = {
            key: sum(each["offload"][key] for each in self.reports if each["offload"]) for key in COUNTERS
        }
        hits, misses, copied = (totals[key] - self._logged[key] for key in COUNTERS)
        if hits + misses:
            logger.info(
                "moe plugin: expert hit rate: %.1f%%, %s copied", 100 * hits / (hits + misses), gib(copied)
            )
        self._logged = totals
