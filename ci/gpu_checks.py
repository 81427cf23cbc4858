"""Checks of real binaries. Each raises AssertionError, and takes sizes so that a CPU can rehearse it."""

import contextlib
import itertools
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from vllm_moe_plugin import settings
from vllm_moe_plugin.ops import run_experts
from vllm_moe_plugin.ops.backends.base import KernelConfig
from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launch, tuning
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.measure.compare import row_error, row_errors, spread_rows, tolerance
from vllm_moe_plugin.ops.measure.offload import on_host
from vllm_moe_plugin.ops.measure.timing import capture
from vllm_moe_plugin.ops.offload import OffloadedRun, Pool, handover, protocol
from vllm_moe_plugin.ops.spec import Work
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import Platform
from vllm_moe_plugin.tools.bench.harness import Harness
from vllm_moe_plugin.tools.tune import search


class Check(NamedTuple):
    """This pairs a check with the block to run it on."""

    name: str
    record: LayerRecord
    run: Callable[[Harness], None]

    def outcome(self, platform: Platform) -> str:
        """Run the check, and return "ok" or the traceback."""
        try:
            with torch.no_grad():
                self.run(Harness(self.record, platform, "triton"))
        except Exception:
            return traceback.format_exc()
        return "ok"


def _default(harness: Harness, tokens: int) -> KernelConfig:
    return harness.plan.at(tokens).kernels[0]


def _assert_near(actual: torch.Tensor, expected: torch.Tensor, limit: float) -> None:
    error = row_error(actual, expected)
    assert error <= limit, f"error {error:.3g} at {len(actual)} rows, and the limit is {limit:g}"


@contextlib.contextmanager
def poisoned_scratch() -> Iterator[None]:
    """Fill new memory with NaN. Or a kernel that reads too early may find the last call's answer."""
    empty = torch.Tensor.new_empty

    def poisoned(*args: Any, **options: Any) -> torch.Tensor:
        tensor = empty(*args, **options)
        if tensor.dtype == torch.bool:
            return tensor
        return tensor.fill_(torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)

    with mock.patch.object(torch.Tensor, "new_empty", poisoned):
        yield


def matches_reference(harness: Harness, token_counts: Sequence[int]) -> None:
    """Check the default kernel against the reference, at each token count."""
    for tokens in token_counts:
        with poisoned_scratch():
            fault = harness.check(tokens).fault
        assert not fault, fault


def every_candidate_is_right(harness: Harness, token_counts: Sequence[int]) -> None:
    """Check all that the race may choose between, not only the default."""
    for tokens in token_counts:
        for kernel in harness.plan.at(tokens).kernels:
            with poisoned_scratch():
                fault = harness.check(tokens, kernel).fault
            assert not fault, f"{kernel}, {kernel.tiles}: {fault}"


def repeats_bit_for_bit(harness: Harness, token_counts: Sequence[int], runs: int = 20) -> None:
    """Check that the same batch always gives the same bits.

    Two batches take turns, so that what one leaves behind would show in the other.
    """
    for tokens in token_counts:
        trial = harness.trial(_default(harness, tokens))
        batches = [trial.batch(tokens), trial.batch(tokens)]
        with poisoned_scratch():
            firsts = [trial.run(batch).out for batch in batches]
            for batch, first in list(zip(batches, firsts, strict=True)) * (runs - 1):
                assert torch.equal(trial.run(batch).out, first), f"at {tokens} tokens"


def replays_with_new_routes(harness: Harness, tokens: int, replays: int = 512) -> None:
    """Check that each replay of a graph equals the same call made eagerly.

    Capture itself fails on a host read-back.
    """
    trial = harness.trial(_default(harness, tokens))
    batch = trial.batch(tokens)
    out = torch.empty_like(batch.x)
    replay = capture([lambda: out.copy_(trial.run(batch).out)], harness.platform.device)
    for turn in range(replays):
        new = trial.batch(tokens)
        batch.x.copy_(new.x)
        batch.logits.copy_(new.logits)
        replay()
        assert torch.equal(out, trial.run(batch).out), f"replay {turn} differs from the eager call"
    fault = trial.check(batch).fault
    assert not fault, fault


def stays_inside_its_output(harness: Harness, token_counts: Sequence[int]) -> None:
    """Check that the kernels are right, and write nothing outside their output.

    The default tiles run on ordinary routes, and with every token on the same experts.
    """
    layer = harness.layer
    card = harness.platform.profile
    for tokens, crowded in itertools.product(token_counts, (False, True)):
        batch = layer.batches(tokens, skewed=True)[0]
        if crowded:
            batch.logits.copy_(batch.logits[:1].clone())
        fenced = batch.x.new_full((tokens + 2, layer.shape.hidden + 128), 77)
        out = fenced[1:-1, 64:-64]
        tiles = default_tiles(layer.shape, tokens, card)
        choice = layer.choose(batch, "triton")
        BoundExperts(layer.experts, layer.shape, card, tiles)(batch.x, *choice, out)
        x, weights, ids = (spread_rows(each, 2) for each in (batch.x, *choice))
        expected = run_experts(x, layer.experts, weights, ids, "reference")
        _assert_near(spread_rows(out, 2), expected, tolerance(x.dtype, tiles.fp8_activations))
        out.fill_(77)
        assert (fenced == 77).all(), f"wrote outside the output at {tokens} tokens"


def reaches_the_last_expert(harness: Harness, token_counts: Sequence[int]) -> None:
    """Check the result when every token chooses the last expert.

    The block must have no gate, so that its logits can be chosen.
    """
    assert harness.layer.stored == harness.record.shape.experts, "the card is too small for this check"
    for tokens in token_counts:
        trial = harness.trial(_default(harness, tokens))
        batch = trial.batch(tokens)
        batch.logits[:, -1] = 30
        fault = trial.check(batch).fault
        assert not fault, fault


def launches_few_kernels(harness: Harness, most_launches: dict[int, int]) -> None:
    """Count a whole block's launches with the device's own profiler, so that fills and copies show too."""
    for tokens, most in most_launches.items():
        trial = harness.trial(_default(harness, tokens))
        batch = trial.batch(tokens)
        trial.run_whole_block(batch)
        with profile(activities=[ProfilerActivity.CUDA]) as run:
            trial.run_whole_block(batch)
            torch.cuda.synchronize()
        names = [event.name for event in run.events() or () if event.device_type.name == "CUDA"]
        assert 0 < len(names) <= most, f"{tokens} tokens: {names}"


def projects(harness: Harness, token_counts: Sequence[int]) -> None:
    """Run one GEMM alone, as LoRA and GGUF's dense matrices do."""
    table = harness.layer.experts.matrices[0]
    dtype = DTYPES[harness.record.shape.dtype]
    project = TritonBackend().prepare_projection(table, None, dtype, harness.platform.profile)
    for tokens in token_counts:
        x = harness.layer.batches(tokens)[0].x
        rows = torch.arange(tokens, dtype=torch.int32, device=x.device)[:, None] % table.shape[0]
        expected = table.decode(rows[:, 0].long(), torch.float32) @ x.float()[:, :, None]
        _assert_near(project(x, rows), expected[:, :, 0], tolerance(dtype))


def hands_misses_over(harness: Harness) -> None:
    """Post a token's misses and answer for the CPU. Then post again, and let the wait run out."""
    layer = harness.layer
    device = harness.platform.device
    batch = layer.batches(1)[0]
    weights, ids = layer.choose(batch)
    box = protocol.contents_for(layer.shape.hidden, device)
    status = torch.ones(3, dtype=torch.int32, device=device)
    nothing_held = torch.full((layer.shape.experts,), -1, dtype=torch.int32, device=device)

    def posted_and_collected(answered: bool) -> torch.Tensor:
        """Post the token, and return ones plus what is collected. The CPU's answer is twos."""
        launch.run([handover.posting(box, status, 0, nothing_held, None, batch.x, weights, ids)], device)
        assert torch.equal(box.rows[:1, : ids.shape[1]], ids.cpu()), "other experts were posted"
        assert torch.equal(box.x[0], batch.x[0].float().cpu()), "another token was posted"
        box.sums.fill_(2)
        if answered:
            box.header[protocol.ANSWERED] = box.header[protocol.POSTED]
        out = torch.ones_like(batch.x)
        launch.run([handover.collecting(box, status, out, 0.01)], device)
        return out

    assert (posted_and_collected(answered=True) == 3).all(), "the CPU's sum was not added"
    assert posted_and_collected(answered=False).isnan().all(), "a wait that ran out went unnoticed"


def races_real_vllm(harness: Harness, token_counts: Sequence[int]) -> None:
    """Start a server's one block: vLLM's own is adopted, raced, and then called."""
    from vllm.config import CUDAGraphMode, set_current_vllm_config
    from vllm.forward_context import set_forward_context

    from vllm_moe_plugin import patches
    from vllm_moe_plugin.integrations.vllm.startup import adopt
    from vllm_moe_plugin.integrations.vllm.state import attach
    from vllm_moe_plugin.tools.bench.vllm_layer import build

    layer = harness.layer
    problem = patches.apply_for_loading()
    assert problem is None, problem
    runner, config = build(
        layer.experts, layer.routing, layer.bias, DTYPES[layer.shape.dtype], block=layer.block
    )
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    config.compilation_config.max_cudagraph_capture_size = 512
    model = torch.nn.ModuleDict({"experts": runner})
    with _fresh_cache(), set_current_vllm_config(config):
        adopt(model, config)
        report = attach(model).report
        assert report is not None
        print(*report.lines, sep="\n")
        (plan,) = report.plans
        assert not any(span.wrong or span.disputed or span.unsettled for span in plan.spans), plan
        if plan.backend or plan.spans[0].upstream_us:  # or vLLM has a layout that only it reads
            assert all(span.upstream_us for span in plan.spans), "vLLM was not timed in every range"
        for tokens in token_counts:
            batch = layer.batches(tokens)[0]
            with set_forward_context(None, config):
                out = runner(batch.x, batch.x)
            # The median, since two gates may round a near tie in different ways.
            error = float(row_errors(out, layer.expected(batch)).median())
            assert error <= tolerance(out.dtype, bool(layer.shape.fp8_encoding)), f"{error:.3g} at {tokens}"


def tunes_and_resumes(harness: Harness, seconds: float) -> None:
    """Check that an interrupted search goes on where it stopped, and that its best tiles are right."""
    shape = harness.record.shape
    card = harness.platform.profile
    race = search.racing(Harness(harness.record, harness.platform, "triton", timed=True))
    with _fresh_cache(), search.screening(shape, card) as screen:
        *_, interrupted = itertools.islice(search.tune(shape, card, [16], seconds, screen, race), 4)
        *_, last = search.tune(shape, card, [16], seconds, screen, race)
        assert last.tried[:3] == interrupted.tried
        assert len(set(last.tried)) == len(last.tried)
        assert len(last.tried) > 3
        assert (last.tuned_us or 0) <= (last.default_us or 0)
        matches_reference(Harness(harness.record, harness.platform, "triton"), [16])
    tuning.forget()


@contextlib.contextmanager
def _fresh_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, {settings.CACHE: cache}):
        yield


def offloads_bit_for_bit(harness: Harness, token_counts: Sequence[int], replays: int) -> None:
    """Check that offloaded experts give the same bits as those on the card.

    Three layers share a pool, in a graph with new routes and then with copies on the second stream.
    """
    layer = harness.layer
    device = harness.platform.device
    tables = [layer.experts, *(layer.sampler.experts(layer.shape) for _ in range(2))]
    pool = Pool([on_host(each, device.type == "cuda") for each in tables], layer.shape.experts, device)
    for memory in (*pool.staging, pool.partitions[0].memory):
        memory.fill_(0xFF)
    work = Work.of(layer.experts, layer.shape.top_k, DTYPES[layer.shape.dtype])
    runs = [
        OffloadedRun(each, Plan.of(TritonBackend(), work, harness.platform.profile)) for each in pool.layers
    ]

    def check(tokens: int) -> None:
        batch = layer.batches(tokens)[0]
        outs = batch.x.new_empty(len(tables), *batch.x.shape)

        def step() -> None:
            for out, run in zip(outs, runs, strict=True):
                out.copy_(run(batch.x, *layer.choose(batch, "triton")))

        replay = capture([step], device)
        for call in [replay] * replays + [step]:
            batch.logits.copy_(layer.sampler.logits(*batch.logits.shape))
            call()
            expected = [
                run_experts(batch.x, each, *layer.choose(batch, "triton"), "triton") for each in tables
            ]
            assert torch.equal(outs, torch.stack(expected)), f"offloaded layers differ at {tokens} tokens"

    for tokens in token_counts:
        check(tokens)
