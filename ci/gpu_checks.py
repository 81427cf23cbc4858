"""What only a GPU can show. A check raises AssertionError, and takes sizes so that a CPU can rehearse it."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from vllm_moe_plugin.ops import Experts, Routing, route, run_experts
from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.backends.prepared import Prepared
from vllm_moe_plugin.ops.backends.routers import BoundRouter
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launch, tuning
from vllm_moe_plugin.ops.backends.triton.cards import profile_of
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.measure import tune
from vllm_moe_plugin.ops.measure.bench import Workload
from vllm_moe_plugin.ops.measure.compare import (
    ROUTING_TOLERANCE,
    routing_error,
    row_error,
    spread_rows,
    tolerance,
)
from vllm_moe_plugin.ops.measure.offload import on_host
from vllm_moe_plugin.ops.measure.samples import Sampler
from vllm_moe_plugin.ops.measure.timing import capture
from vllm_moe_plugin.ops.offload import Pool
from vllm_moe_plugin.ops.spec import Shape, Work

Batch = tuple[torch.Tensor, torch.Tensor]  # x and logits


class Layer:
    def __init__(self, shape: Shape, routing: Routing, device: torch.device) -> None:
        self.shape, self.routing, self.device, self.sampler = shape, routing, device, Sampler(device)
        self.experts: Experts = self.sampler.experts(shape)
        self.bias = self.sampler.normal(shape.experts) / 10 if routing.scoring == "sigmoid" else None
        work = Work.of(self.experts, shape.top_k, DTYPES[shape.dtype])
        self.prepared = Prepared(self.experts, Plan.of(TritonBackend(), work, profile_of(device)))
        self.router = BoundRouter(TritonBackend(), routing)

    def batch(self, tokens: int) -> Batch:
        x = self.sampler.normal(tokens, self.shape.hidden, dtype=DTYPES[self.shape.dtype])
        return x, self.sampler.logits(tokens, self.shape.experts, skewed=True)

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return route(logits, self.routing, self.bias, "triton")

    def __call__(self, x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """As the fast path runs it, with the default tiles."""
        return self.router.joined_with(self.prepared, x, logits, self.bias)[0]

    def limit(self, tokens: int) -> float:
        in_fp8 = default_tiles(self.shape, tokens, profile_of(self.device)).fp8_activations
        return tolerance(DTYPES[self.shape.dtype], in_fp8)

    def verify(
        self, out: torch.Tensor, x: torch.Tensor, logits: torch.Tensor, rows: int = 256, limit: float = 0
    ) -> None:
        tokens = len(x)
        out, x, logits = (spread_rows(each, rows) for each in (out, x, logits))
        weights, ids = self.choose(logits)
        error = routing_error(weights, ids, logits, self.routing, self.bias)
        assert error <= ROUTING_TOLERANCE, f"router error {error:.3g} at {tokens} tokens"
        error = row_error(out, run_experts(x, self.experts, weights, ids, "reference"))
        assert error <= (limit or self.limit(tokens)), f"experts error {error:.3g} at {tokens} tokens"


def matches_reference(layer: Layer, token_counts: Sequence[int]) -> None:
    for batch in map(layer.batch, token_counts):
        layer.verify(layer(*batch), *batch)


@contextlib.contextmanager
def poisoned_scratch() -> Iterator[None]:
    """Otherwise a kernel that reads too early may find the right answer, left by the call before."""
    empty = torch.Tensor.new_empty

    def poisoned(*args: Any, **options: Any) -> torch.Tensor:
        tensor = empty(*args, **options)
        if tensor.dtype == torch.bool:
            return tensor
        return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield


def repeats_bit_for_bit(layer: Layer, token_counts: Sequence[int], runs: int = 20) -> None:
    for tokens in token_counts:
        batches = layer.batch(tokens), layer.batch(tokens)
        with poisoned_scratch():
            firsts = [layer(*batch) for batch in batches]
            for batch, first in list(zip(batches, firsts, strict=True)) * (runs - 1):
                assert torch.equal(layer(*batch), first), f"at {tokens} tokens"
        error = row_error(layer(*(each[:1] for each in batches[0])), firsts[0][:1])
        assert error <= layer.limit(tokens), f"a token alone is {error:.3g} from itself among {tokens}"


def every_candidate_is_right(layer: Layer, token_counts: Sequence[int]) -> None:
    """All that the guard may choose between, not only the default."""
    card, work = profile_of(layer.device), layer.prepared.plan.work
    for x, logits in map(layer.batch, token_counts):
        for kernel in TritonBackend().candidates(work, card, len(x)):
            with poisoned_scratch():
                out = TritonBackend().prepare(layer.experts, work, card, kernel)(x, *layer.choose(logits))
            layer.verify(out, x, logits, limit=tolerance(x.dtype, bool(kernel.activation_quant)))


def replays_with_new_routes(layer: Layer, tokens: int, replays: int = 512) -> None:
    """Capture itself fails on a host read-back. Every replay must equal the same call made eagerly."""
    x, logits = layer.batch(tokens)
    out = torch.empty_like(x)
    replay = capture([lambda: out.copy_(layer(x, logits))], layer.device)
    for turn in range(replays):
        for held, new in zip((x, logits), layer.batch(tokens), strict=True):
            held.copy_(new)
        replay()
        assert torch.equal(out, layer(x, logits)), f"replay {turn} differs from the eager call"
    layer.verify(out, x, logits)


def stays_inside_its_output(layer: Layer, token_counts: Sequence[int]) -> None:
    """With default tiles, on ordinary routes and with every token on the same experts."""
    card = profile_of(layer.device)
    for tokens, crowded in itertools.product(token_counts, (False, True)):
        x, logits = layer.batch(tokens)
        logits = logits[:1].expand_as(logits) if crowded else logits
        fenced = x.new_full((tokens + 2, x.shape[1] + 128), 77)
        out, tiles = fenced[1:-1, 64:-64], default_tiles(layer.shape, tokens, card)
        bound = BoundExperts(layer.experts, layer.shape, card, tiles)
        launch.run(bound.launches(x, *layer.choose(logits), out), layer.device)
        layer.verify(out, x, logits, rows=2)
        out.fill_(77)
        assert (fenced == 77).all(), f"wrote outside the output at {tokens} tokens"


def reaches_the_last_expert(layer: Layer, token_counts: Sequence[int]) -> None:
    for x, logits in map(layer.batch, token_counts):
        logits[:, -1] = 30
        layer.verify(layer(x, logits), x, logits)


def launches_few_kernels(layer: Layer, token_counts: Sequence[int]) -> None:
    """Counted by the device's own profiler, so fills and copies show too."""
    for batch in map(layer.batch, token_counts):
        layer(*batch)
        with profile(activities=[ProfilerActivity.CUDA]) as run:
            layer(*batch)
            torch.cuda.synchronize()
        names = [event.name for event in run.events() or () if event.device_type.name == "CUDA"]
        tokens = len(batch[0])
        assert 0 < len(names) <= (4 if tokens <= 16 else 5 if tokens <= 64 else 7), (
            f"{tokens} tokens: {names}"
        )


def races_real_vllm(layer: Layer, token_counts: Sequence[int]) -> None:
    """The start-up of a server, for one layer: vLLM's own layer is adopted, raced, and then called."""
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    from vllm_moe_plugin import patches
    from vllm_moe_plugin.integrations.vllm.adopt import adopt
    from vllm_moe_plugin.integrations.vllm.report import REPORT
    from vllm_moe_plugin.tools.rivals.vllm_layer import build

    assert (problem := patches.apply(["runner"])) is None, problem
    runner, config = build(layer.experts, layer.routing, layer.bias, DTYPES[layer.shape.dtype])
    model = torch.nn.ModuleList([runner])
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_CACHE=cache),
        set_current_vllm_config(config),
        torch.no_grad(),
    ):
        adopt(model, config)
        print(*(report := vars(model)[REPORT]).lines, sep="\n")
        (plan,) = report.plans
        assert not any(span.wrong or span.unsettled for span in plan.spans), plan
        if plan.backend or plan.spans[0].upstream_us:  # or vLLM has a layout that only it reads
            assert all(span.upstream_us for span in plan.spans), "vLLM was not timed in every range"
        for x, logits in map(layer.batch, token_counts):
            with set_forward_context(None, config):
                layer.verify(
                    runner(x, logits), x, logits, limit=tolerance(x.dtype, bool(layer.shape.fp8_encoding))
                )


def tunes_and_resumes(layer: Layer, seconds: float) -> None:
    card = profile_of(layer.device)
    race = tune.racing(Workload(layer.shape, layer.routing, layer.device), card)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, VLLM_MOE_PLUGIN_CACHE=cache),
        tune.screening(layer.shape, card) as screen,
    ):
        *_, interrupted = itertools.islice(tune.tune(layer.shape, card, [16], seconds, screen, race), 4)
        *_, last = tune.tune(layer.shape, card, [16], seconds, screen, race)
        assert last.tried[:3] == interrupted.tried and len(set(last.tried)) == len(last.tried) > 3
        assert (last.tuned_us or 0) <= (last.default_us or 0)
        matches_reference(layer, [16])
    tuning.forget()


def offloads_bit_for_bit(layer: Layer, token_counts: Sequence[int], replays: int) -> None:
    """Three layers share a pool, in a graph with new routes and then with copies on the second stream."""
    layers = [layer.experts, *(layer.sampler.experts(layer.shape) for _ in range(2))]
    pool = Pool(
        [on_host(each, layer.device.type == "cuda") for each in layers], layer.shape.experts, layer.device
    )
    for memory in (*pool.staging, pool.partitions[0].memory):
        memory.fill_(0xFF)
    work = Work.of(layer.experts, layer.shape.top_k, DTYPES[layer.shape.dtype])
    runs = [each.prepare(Plan.of(TritonBackend(), work, profile_of(layer.device))) for each in pool.layers]
    for tokens in token_counts:
        x, logits = layer.batch(tokens)
        outs = x.new_empty(len(layers), *x.shape)

        def step(x: torch.Tensor = x, logits: torch.Tensor = logits, outs: torch.Tensor = outs) -> None:
            for out, run in zip(outs, runs, strict=True):
                out.copy_(run(x, *layer.choose(logits)))

        for call in [capture([step], layer.device)] * replays + [step]:
            logits.copy_(layer.sampler.logits(*logits.shape))
            call()
            expected = [run_experts(x, each, *layer.choose(logits), "triton") for each in layers]
            assert torch.equal(outs, torch.stack(expected)), f"offloaded layers differ at {tokens} tokens"
