"""The harness under `bench`, `survey`, `check` and `ci.gpu`."""

from dataclasses import replace

import pytest
import torch

from tests.samples import contender
from vllm_moe_plugin.ops.measure import contest, timing
from vllm_moe_plugin.ops.measure.samples import block_of
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan import subject
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import platform_on
from vllm_moe_plugin.tools.bench.harness import Harness

CPU, SHAPE = torch.device("cpu"), Shape(8, 64, 32, 2)


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 200_000)


@pytest.fixture
def clocks(monkeypatch):
    """Gives the contenders 2 µs, then 5, and lists how each round was timed."""
    rounds = []

    def side_by_side(calls, *_, graphed):
        rounds.append((calls, graphed))
        return [timing.Timing(2.0, 1, 3), timing.Timing(5.0, 4, 6)][: len(calls)]

    monkeypatch.setattr(contest, "time_side_by_side", side_by_side)
    return rounds


def harness(shape=SHAPE, block=None):
    return Harness(replace(LayerRecord.plain(shape), block=block), platform_on(CPU), "torch", timed=True)


def doubled(*layer):
    return lambda batch: 2 * contender("torch")(*layer)(batch)


def absent(*layer):
    raise NotImplementedError("not installed")


def cannot_shuffle(*layer):
    raise AssertionError("width 48")


def test_results_are_checked_before_they_are_timed(clocks):
    rivals = dict(wrong=doubled, right=contender("reference"), no=absent, AITER=cannot_shuffle)
    even, skewed = harness().points("tiny", rivals, [1])
    ours, wrong, right, missing, failed = even
    assert (wrong.timing, wrong.problem[:5], missing.problem) == (None, "wrong", "not installed")
    assert failed.problem == "fails: AssertionError: width 48"
    assert (ours.ratio, right.ratio, skewed[0].routing) == (1, 2.5, "skewed")
    values = 2 * 3 * 64 * 32  # two experts of three matrices
    assert (ours.gb_s, ours.tflops) == (2 * values / 2e3, 2 * values / 2e6)


def test_a_rival_that_leaves_out_the_shared_expert_is_wrong(clocks):
    def routed_only(layer, whole):
        gate_only = subject.Surroundings(replace(layer.block, shared=None))
        return contender("torch")(layer, replace(whole, surroundings=gate_only))

    block = block_of("qwen3.5-35b-a3b", SHAPE, ranks=8)
    rivals = dict(part=routed_only, whole=contender("torch"))
    ours, part, whole = next(harness(block=block).points("tiny", rivals, [4]))
    assert part.problem.startswith("wrong") and whole.timing
    assert ours.tflops == 2 * 4 * 3 * 64 * (2 * 32 + 64) / 2e6


def test_the_gate_is_timed_and_skews_the_routes(clocks, monkeypatch):
    bench = harness(Shape(64, 256, 32, 2))
    even, skewed = (bench.layer.choose(bench.layer.batches(512, each)[0])[1] for each in (False, True))
    assert (even < 4).float().mean() < 0.15 and (skewed < 4).float().mean() > 0.5
    next(bench.points("m", {}, [1]))
    gates, linear = [], subject.F.linear
    monkeypatch.setattr(
        subject.F, "linear", lambda x, weight, *rest: gates.append(weight) or linear(x, weight)
    )
    clocks[-1][0][0][0]()
    assert [each.shape for each in gates] == [(64, 256)]


def test_long_batches_are_timed_eagerly_as_they_are_served(clocks):
    graphed = {}
    for tokens in (512, 513):
        next(harness().points("m", {}, [tokens]))
        graphed[tokens] = clocks[-1][1]
    assert graphed == {512: True, 513: False}


def test_weights_rotate():
    layer = harness().layer
    assert (
        len({experts.matrices[1].data.data_ptr() for experts, _ in layer.copies}) == len(layer.batches(1)) > 1
    )
    assert len({block.gate.weight.data_ptr() for _, block in layer.copies}) == len(layer.copies)


def test_times_are_per_call_and_alternate(monkeypatch):
    order = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(order))
    contenders = [[lambda: order.append(1)] * 2, [lambda: order.append(3)]]
    assert timing.time_side_by_side(contenders, CPU, samples=2) == [(1e6,) * 3, (3e6,) * 3]
    assert order[-6:] == [1, 1, 3, 3, 1, 1]


def test_a_call_that_waits_for_the_card_is_never_captured(monkeypatch):
    """As the GGUF plugin's path does with unquantised experts."""
    mode, captures = ["default"], []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: mode[0])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda new: mode.__setitem__(0, new))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: captures.append(1))

    def reads_back():
        if mode == ["error"]:
            raise RuntimeError("called a synchronizing CUDA operation")

    entrant = contest.Entrant("it", lambda: "", lambda: [reads_back])
    standings = contest.contest([entrant], contest.Clock(torch.device("cuda")))
    assert "synchronizing" in standings.faults[entrant].reason
    assert (captures, mode) == ([], ["default"])
