"""The workers' reports, as Prometheus metrics and a periodic log line.

Workers are asked between steps, and at most once a minute unless they have a pool. A step does no work
for it.
"""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any

import prometheus_client

from ...plan.memory import gib
from ...settings import logger

SCRAPE_SECONDS = 2  # then a scrape gets the last figures, as during a long prefill
STALE_SECONDS = 60  # without a pool, only a reload changes the figures
COUNTERS = {
    "hits": ("vllm_moe_offload_hits", "Experts that a layer needed and found on the card."),
    "misses": ("vllm_moe_offload_misses", "Experts that a layer needed from host memory."),
    "bytes_copied": ("vllm_moe_offload_copied_bytes", "Bytes of experts copied from host memory."),
}
WorkerReport = dict[str, Any]  # as `state.worker_report` makes it
LABELS = ("model_name", "engine", "rank")
_scraping = threading.Lock()


class Instruments:
    """The process's gauges and counters. A scrape refreshes them first."""

    def __init__(self) -> None:
        # The registry collects in order, so this refreshes those below.
        prometheus_client.REGISTRY.register(self)  # type: ignore[arg-type]
        self.source: Callable[[], EngineMetrics | None] = lambda: None  # weak, so that an engine can go
        self.layers = _gauge("layers", "MoE layers, by the back end that runs them.", "backend")
        self.draft = _gauge("draft_layers", "The same, for the model that drafts tokens.", "backend")
        self.left = _gauge(
            "upstream_layers", "MoE layers left to vLLM at some token counts.", "tokens", "reason"
        )
        self.ratio = _gauge(
            "guard_time_ratio", "The plugin's time over vLLM's, as timed at start-up.", "tokens"
        )
        self.check = _gauge("check_seconds", "What the start-up check took; 0 if all of it was stored.")
        self.not_compared = _gauge(
            "not_compared_layers", "MoE layers that could not be compared with their checkpoint.", "reason"
        )
        self.version = _gauge("plugin_info", "The plugin's version.", "version")
        self.resident = _gauge("offload_resident_ratio", "The share of the experts that the card holds.")
        self.counters = {key: prometheus_client.Counter(*about, LABELS) for key, about in COUNTERS.items()}

    def describe(self) -> Iterable[prometheus_client.Metric]:
        return ()

    def collect(self) -> Iterable[prometheus_client.Metric]:
        if (source := self.source()) is not None:
            source.refresh_from_another_thread()
        return ()

    def show(self, model: str, report: WorkerReport, before: WorkerReport | None) -> None:
        own = model, report["engine"], report["rank"]
        self.version.labels(*own, report["version"]).set(1)
        self.check.labels(*own).set(report["check_seconds"])
        for each in before["not_compared"] if before else ():
            self.not_compared.labels(*own, each["reason"]).set(0)
        for each in report["not_compared"]:
            self.not_compared.labels(*own, each["reason"]).set(each["layers"])
        for backend, count in report["layers"].items():
            self.layers.labels(*own, backend).set(count)
        for backend, count in report["draft_layers"].items():
            self.draft.labels(*own, backend).set(count)
        for each in report["upstream"]:
            self.left.labels(*own, each["tokens"], each["reason"]).set(each["layers"])
        for tokens, ratio in report["time_ratios"].items():
            self.ratio.labels(*own, tokens).set(ratio)
        pool = report["offload"]
        if pool:
            self.resident.labels(*own).set(pool["resident"])
            for key, counter in self.counters.items():
                counter.labels(*own).inc(max(0, pool[key] - (before["offload"][key] if before else 0)))


def _gauge(name: str, meaning: str, *labels: str) -> prometheus_client.Gauge:
    return prometheus_client.Gauge(
        f"vllm_moe_{name}", meaning, (*LABELS, *labels), multiprocess_mode="mostrecent"
    )


instruments = functools.cache(Instruments)  # a name can be registered only once


class EngineMetrics:
    """One engine's latest reports."""

    def __init__(self, engine: Any) -> None:
        self.engine = weakref.proxy(engine)
        self.published = False
        self._asked_at = 0.0
        self._pending: futures.Future[None] | None = None
        self.reports: list[WorkerReport] = []
        self._logged = dict.fromkeys(COUNTERS, 0)
        self._asking = asyncio.Lock()

    @property
    def may_change(self) -> bool:
        return not self.reports or any(each["offload"] for each in self.reports)

    @property
    def is_stale(self) -> bool:
        return self.may_change or time.monotonic() - self._asked_at > STALE_SECONDS

    def publish(self) -> None:
        # Several API servers share one registry.
        self.published = getattr(self.engine.engine_core, "client_index", 0) == 0
        with contextlib.suppress(RuntimeError):  # outside a loop, only the periodic refresh is left
            self._loop = asyncio.get_running_loop()
            self._thread = threading.current_thread()
            instruments().source = weakref.ref(self)
            # With several API servers, as data parallelism has by default, a scrape does not reach this one.
            self._pending = asyncio.run_coroutine_threadsafe(self.refresh(), self._loop)

    async def refresh(self) -> None:
        async with self._asking:
            if not (self.published and self.is_stale) or self.engine.errored:
                return
            earlier = self.reports
            self.reports = await self._ask_every_engine()
            self._asked_at = time.monotonic()
            for report, before in itertools.zip_longest(self.reports, earlier):
                instruments().show(self.engine.model_config.served_model_name, report, before)

    async def _ask_every_engine(self) -> list[WorkerReport]:
        """vLLM's own `collective_rpc` returns only the first engine's answer."""
        client = self.engine.engine_core
        call = "collective_rpc", "moe_plugin_report", None, (), None
        answers = await asyncio.gather(
            *(client._call_utility_async(*call, engine=each) for each in client.core_engines)
        )
        return [report for reports in answers for report in reports]

    def refresh_from_another_thread(self) -> None:
        if self.is_stale and threading.current_thread() is not self._thread and self._loop.is_running():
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
