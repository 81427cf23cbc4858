import pytest
import torch

from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.ops.testing import bench, timing

CPU, SHAPE = torch.device("cpu"), Shape(8, 64, 32, 2)


@pytest.fixture
def work(monkeypatch):
    monkeypatch.setattr(bench, "ROTATED_BYTES", 200_000)
    return bench.Workload(SHAPE, Routing(2), CPU)


def doubled(*layer):
    return lambda *batch: 2 * bench.plugin("torch")(*layer)(*batch)


def absent(*layer):
    raise NotImplementedError("not installed")


def test_results_are_checked_before_they_are_timed(work, monkeypatch):
    times = [timing.Timing(2.0, 1, 3), timing.Timing(5.0, 4, 6)]
    monkeypatch.setattr(bench, "time_side_by_side", lambda calls, *_: times[: len(calls)])
    contenders = dict(plugin=bench.plugin("torch"), wrong=doubled, right=bench.plugin("reference"), no=absent)
    even, skewed = bench.bench("tiny", work, contenders, [1])
    ours, wrong, right, missing = even
    assert (wrong.timing, wrong.problem[:5], missing.problem) == (None, "wrong", "not installed")
    assert (ours.ratio, right.ratio, skewed[0].routing) == (1, 2.5, "skewed")
    values = 2 * 3 * 64 * 32  # two experts of three matrices
    assert (ours.gb_s, ours.tflops) == (2 * values / 2e3, 2 * values / 2e6)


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
    rows = next(bench.bench("m", work, {bench.PLUGIN: bench.plugin("torch"), "AITER": cannot_shuffle}, [1]))
    assert [each.problem for each in rows] == ["", "fails: AssertionError: width 48"]
