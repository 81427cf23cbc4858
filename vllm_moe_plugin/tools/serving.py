"""Time a layer as it would serve: the start-up race chooses its kernels, and the clock starts at the gate."""

import functools
import importlib.util
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from tqdm import tqdm

from ..ops import Experts, Routing
from ..ops.backends.base import ANY_COUNT, KernelConfig, Tiles
from ..ops.backends.plan import Plan
from ..ops.backends.prepared import BACKENDS
from ..ops.measure.bench import PLUGIN, ROUTINGS, Contender, Forward, Result, Workload, bench
from ..ops.measure.timing import time_side_by_side
from ..ops.spec import Work
from ..plan.guard import races_of, run_races
from ..plan.layer import Tables
from ..plan.plan import plan
from ..plan.race import Rival
from ..plan.record import LayerRecord
from ..runners import Platform


class _TunedFiles(Rival):
    """vLLM's tiles enter the race as when serving. vLLM itself is timed afterwards, beside the winner."""

    def tuned_tiles(self, record: LayerRecord, tokens: int) -> Tiles | None:
        from ..integrations.vllm.tuned import tuned_tiles

        return tuned_tiles(record.shape, tokens)


def routing_of(record: LayerRecord) -> Routing:
    return record.routing or Routing(record.shape.top_k)


class Served:
    def __init__(self, work: Workload, platform: Platform, backend: str, token_counts: Sequence[int]) -> None:
        self.work, self.platform, first = work, platform, work.copies[0]
        self.record = LayerRecord.plain(work.shape, work.routing, selection_bias=work.bias is not None)
        planned = plan(self.record, platform.profile, backend)
        if planned.objection:
            raise ValueError(f"the layer is left to vLLM: {planned.objection.reason}")
        rival = _TunedFiles() if work.device.type == "cuda" and importlib.util.find_spec("vllm") else Rival()
        races = races_of(platform, self.record, Tables(first, work.bias), planned, rival, ANY_COUNT)
        wanted = {planned.at(tokens).last for tokens in token_counts}
        self.plan = Plan(tuple(run_races([race for race in races if race.span.last in wanted], timed=True)))

    def contender(self, kernel: KernelConfig) -> Contender:
        alone = Plan.only(kernel, self.record.work, self.platform.profile)

        def prepare(experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
            layer = self.platform.prepare(self.record, Tables(experts, bias), alone)
            return self.platform.as_served(lambda x, logits: layer.forward(x, logits)[0])

        return prepare

    def launch_times(self, blank: Result) -> list[Result]:
        """Each launch alone, on what those before it have written."""
        from ..ops.backends.triton import launch

        work, backend, kernel = self.work, BACKENDS["triton"], self.plan.at(blank.tokens).kernels[0]
        router: Any = backend.prepare_router(work.routing, None)
        turns = []
        for experts, x in zip(
            work.copies, work.batches(blank.tokens, blank.routing == "skewed"), strict=False
        ):
            bound: Any = backend.prepare(
                experts, Work.of(experts, work.shape.top_k, x.dtype), self.platform.profile, kernel
            )
            routed = router.launch(work.logits(x), work.bias)
            choice = routed.arguments["weights"], routed.arguments["ids"]
            launches = list(bound.launches(x, *choice, torch.empty_like(x), routed))
            launch.run(launches, work.device)
            calls = [functools.partial(launch.run, [each], work.device) for each in launches]
            turns.append([functools.partial(work.logits, x), *calls])
        names = ["gate", *(each.name for each in launches)]
        timings = time_side_by_side(list(zip(*turns, strict=True)), work.device)
        return [
            Result(blank.model, blank.format, blank.tokens, blank.routing, f"launch: {name}", timing=timing)
            for name, timing in zip(names, timings, strict=True)
        ]


def timed_points(
    model: str,
    record: LayerRecord,
    platform: Platform,
    backend: str,
    rivals: Mapping[str, Contender],
    token_counts: Sequence[int],
    routings: Sequence[str] = ROUTINGS,
    candidates: bool = False,
    launches: bool = False,
) -> Iterator[list[Result]]:
    work = Workload(record.shape, routing_of(record), platform.device)
    served = Served(work, platform, backend, token_counts)
    prepared = {name: functools.cache(each) for name, each in rivals.items()}  # a rival copies the weights
    for tokens in token_counts:
        span = served.plan.at(tokens)
        if not span.kernels:
            yield from (
                [Result(model, work.shape.formats, tokens, kind, PLUGIN, span.reason)] for kind in routings
            )
            continue
        ranked = span.kernels if candidates else span.kernels[:1]
        ours = {f"{PLUGIN} {index + 1}" if index else PLUGIN: kernel for index, kernel in enumerate(ranked)}
        contenders = {name: served.contender(kernel) for name, kernel in ours.items()}
        for point in bench(model, work, contenders | prepared, [tokens], routings):
            point = [replace(each, kernel=_described(ours.get(each.contender))) for each in point]
            yield point + (served.launch_times(point[0]) if launches else [])


def _described(kernel: KernelConfig | None) -> str:
    if kernel is None:
        return ""
    return f"{kernel}: {kernel.tiles.up}; {kernel.tiles.down}" if kernel.tiles else str(kernel)


def collected(points: Iterable[list[Result]], total: int) -> tuple[list[Result], BaseException | None]:
    """What was timed, and what stopped the run if it did not finish."""
    results: list[Result] = []
    try:
        # On Gaudi each point compiles its own graph.
        with torch._dynamo.config.patch(recompile_limit=1 << 16), torch.no_grad():
            for point in tqdm(points, "Timing", total, unit="point"):
                results += point
    except (KeyboardInterrupt, Exception) as error:
        if not results:
            raise
        print(f"vllm-moe: stopped early by {error!r}; these are the points so far", file=sys.stderr)
        return results, error
    return results, None
