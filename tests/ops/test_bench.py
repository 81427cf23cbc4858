import pytest
import torch

from tests.samples import contender
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.measure import bench, timing
from vllm_moe_plugin.ops.spec import Shape

CPU, SHAPE = torch.device("cpu"), Shape(8, 64, 32, 2)


@pytest.fixture
def work(monkeypatch):
    monkeypatch.setattr(bench, "ROTATED_BYTES", 200_000)
    return bench.Workload(SHAPE, Routing(2), CPU)


def doubled(*layer):
    return lambda *batch: 2 * contender("torch")(*layer)(*batch)


def absent(*layer):
    raise NotImplementedError("not installed")


def test_results_are_checked_before_they_are_timed(work, monkeypatch):
    times = [timing.Timing(2.0, 1, 3), timing.Timing(5.0, 4, 6)]
    monkeypatch.setattr(bench, "time_side_by_side", lambda calls, *_: times[: len(calls)])
    contenders = dict(plugin=contender("torch"), wrong=doubled, right=contender("reference"), no=absent)
    even, skewed = bench.bench("tiny", work, contenders, [1])
    ours, wrong, right, missing = even
    assert (wrong.timing, wrong.problem[:5], missing.problem) == (None, "wrong", "not installed")
    assert (ours.ratio, right.ratio, skewed[0].routing) == (1, 2.5, "skewed")
    values = 2 * 3 * 64 * 32  # two experts of three matrices
    assert (ours.gb_s, ours.tflops) == (2 * values / 2e3, 2 * values / 2e6)


def test_the_gate_is_timed_and_skews_the_routes(monkeypatch):
    monkeypatch.setattr(bench, "ROTATED_BYTES", 1)
    work = bench.Workload(Shape(64, 256, 32, 2), Routing(2), CPU)
    even, skewed = (work.choose(work.batches(512, each)[0])[1] for each in (False, True))
    assert (even < 4).float().mean() < 0.15 and (skewed < 4).float().mean() > 0.5
    gates, logits = [], work.logits
    monkeypatch.setattr(work, "logits", lambda x: gates.append(1) or logits(x))

    def timing_once(calls, *_):
        gates.clear()
        calls[0][0]()
        assert gates == [1]
        return [timing.Timing(1, 1, 1)]

    monkeypatch.setattr(bench, "time_side_by_side", timing_once)
    assert next(bench.bench("m", work, {bench.PLUGIN: contender("torch")}, [1]))[0].timing


def test_weights_rotate(work):
    assert len({copy.matrices[1].data.data_ptr() for copy in work.copies}) == len(work.batches(1)) > 1


def test_times_are_per_call_and_alternate(monkeypatch):
    order = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(order))
    contenders = [[lambda: order.append(1)] * 2, [lambda: order.append(3)]]
    assert timing.time_side_by_side(contenders, CPU, samples=2) == [(1e6,) * 3, (3e6,) * 3]
    assert order[-6:] == [1, 1, 3, 3, 1, 1]


def test_a_rival_that_fails_to_set_up_is_reported_in_its_row(monkeypatch):
    def cannot_shuffle(*_):
        raise AssertionError("width 48")

    monkeypatch.setattr(bench, "ROTATED_BYTES", 1000)
    work = bench.Workload(Shape(4, 32, 48, 2), Routing(2), torch.device("cpu"))
    rows = next(bench.bench("m", work, {bench.PLUGIN: contender("torch"), "AITER": cannot_shuffle}, [1]))
    assert [each.problem for each in rows] == ["", "fails: AssertionError: width 48"]
