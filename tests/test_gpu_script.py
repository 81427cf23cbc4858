"""A rehearsal of ci/gpu.py in the interpreter, so that no GPU time goes on the script's own faults."""

import argparse
import json
import sys

import pytest
import torch

from ci import gpu, gpu_checks
from tests.real_vllm import config_for
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launch, launches
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.measure import bench
from vllm_moe_plugin.ops.measure.samples import MODELS
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan import race
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import Host, Rocm, platform_on
from vllm_moe_plugin.tools import main, serving, survey
from vllm_moe_plugin.tools.rivals import vllm_layer

CPU = torch.device("cpu")
TINY = Shape(4, 32, 32, 2), Routing(2, "sigmoid", True, 2, 1)
CHECKS = [
    ("reference", TINY, lambda it: gpu_checks.matches_reference(it, (1, 70))),
    ("repeats", TINY, lambda it: gpu_checks.repeats_bit_for_bit(it, [3], runs=2)),
    pytest.param(
        ("replays", TINY, lambda it: gpu_checks.replays_with_new_routes(it, 2, 2)),
    ),
    ("candidates", TINY, lambda it: gpu_checks.every_candidate_is_right(it, (1, 3))),
    ("fence", TINY, lambda it: gpu_checks.stays_inside_its_output(it, (2, 66))),
    ("offload", TINY, lambda it: gpu_checks.offloads_bit_for_bit(it, (1, 66), 1)),
    ("last expert", TINY, lambda it: gpu_checks.reaches_the_last_expert(it, [1])),
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check[0])
def test_a_check_passes_and_can_fail(check, monkeypatch):
    assert gpu.run_checks([check], CPU) == {check[0]: "ok"}
    run = launch.run

    def with_noise(launches, device):
        run(launches := list(launches), device)
        if launches[-1].name not in ("router", "plan", "admit", "stage"):
            last = launches[-1].arguments
            (last.get("out") or last["stage"].target).data.normal_()

    monkeypatch.setattr(launch, "run", with_noise)
    assert "AssertionError" in gpu.run_checks([check], CPU)[check[0]]


def test_every_listed_layer_can_be_built():
    listed = list(gpu.all_checks(list(gpu.MODELS), gpu.FORMATS, torch.float8_e4m3fn))
    layers = {name: gpu_checks.Layer(*layer, torch.device("meta")) for name, layer, _ in listed}
    assert len(layers) == len(listed) and layers["weights past 2^31 elements"].experts.gate_up.numel() > 2**31


@pytest.fixture
def small(monkeypatch):
    """The standard layers' formats, at sizes that the interpreter can run. No time is real."""

    def once(contenders, *_, **__):
        for first, *_ in contenders:
            first()
        return [Timing(2.0 + place, 1, 9) for place in range(len(contenders))]

    monkeypatch.setitem(MODELS, "tiny", (Shape(4, 256, 256, 2), Routing(2)))
    monkeypatch.setattr(bench, "ROTATED_BYTES", 100_000)
    monkeypatch.setattr(survey, "measure_ceilings", lambda *_: bench.Ceilings(1000, 1))
    for module in (bench, race, serving):
        monkeypatch.setattr(module, "time_side_by_side", once)
    return monkeypatch


def test_the_survey_runs_to_its_table_on_a_cpu(small, capsys, tmp_path):
    small.setattr(Host, "surveyed", ((("tiny", "bf16"), ("tiny", "Q4_K")), (1, 4)))
    assert main(["survey", "--plot", str(tmp_path / "times.png")]) == 0
    out = capsys.readouterr().out
    assert out.count("| tiny |") == 4 and "4 of 4 points" in out and (tmp_path / "times.png").stat().st_size
    assert "transformers eager | 3.0 | 1.50 |" in out and f"{'█' * 16}|{'█' * 8} 1.50x" in out


def test_the_survey_keeps_its_budget(small, capsys):
    small.setattr(Host, "surveyed", ((("tiny", "bf16"),), (1, 4)))
    assert survey.survey(platform_on(CPU), "torch", argparse.Namespace(budget=0, json=False, plot=None)) == 0
    assert "1 of 2 points" in capsys.readouterr().out


@pytest.mark.parametrize("broken", [False, True])
def test_the_survey_is_rehearsed_on_the_triton_kernels(small, capsys, broken):
    formats = ["bf16"] if broken else [format for _, format in Rocm.surveyed[0]]
    small.setattr(Host, "surveyed", ([("tiny", format) for format in formats], (4,)))
    small.setattr(Host, "trial_sizes", lambda *_: [4])
    if broken:
        small.setattr(launches.BoundExperts, "__call__", lambda _, x, *rest, **__: x)
    assert (
        survey.survey(platform_on(CPU), "triton", argparse.Namespace(budget=600, json=True, plot=None))
        == broken
    )
    ours = [each for each in json.loads(capsys.readouterr().out)["results"] if each["contender"] == "plugin"]
    assert [each["format"] for each in ours] == formats
    assert all("wrong" in each["problem"] if broken else "triton grouped" in each["kernel"] for each in ours)


def test_the_winner_is_timed_with_each_candidate_and_each_launch(small):
    shape, card = Shape(4, 32, 16, 1), Rocm(PROFILES["gfx1151"], CPU)
    record = LayerRecord.plain(shape, Routing(1))
    small.setattr(TritonBackend, "compile", lambda *_: None)
    # The last to be offered is the fastest.
    small.setattr(
        race, "time_side_by_side", lambda runs, *_, **__: [Timing(9 - n, 0, 0) for n in range(len(runs))]
    )
    small.setattr(race.Race, "_with_best_pair", lambda _, trials, rounds: trials)
    (point,) = serving.timed_points("tiny", record, card, "triton", {}, [1], ["even"], True, True)
    names = [each.contender.removeprefix("launch: ") for each in point]
    assert (
        names[:2] == ["plugin", "plugin 2"] and "grouped" in point[0].kernel and "vector" in point[1].kernel
    )
    assert names[-5:] == ["gate", "route_and_schedule", "grouped_up", "grouped_down", "sum_slots"]


def test_the_start_up_race_is_rehearsed(small):
    config_for()
    small.setattr(vllm_layer, "_one_rank", lambda: None)
    check = ("race", (Shape(4, 32, 32, 2), Routing(2)), lambda it: gpu_checks.races_real_vllm(it, (1, 5)))
    assert "vLLM was not timed" in gpu.run_checks([check], CPU)["race"]
    small.setattr(Host, "can_time", lambda _: True)
    assert gpu.run_checks([check], CPU) == {"race": "ok"}


def test_the_summary():
    def result(tokens, contender, ratio, gb_s=1.0):
        return bench.Result("m", "bf16", tokens, "even", contender, "", 0, Timing(200, 0, 0), ratio, gb_s)

    results = [
        result(1, "vLLM", 2),
        result(64, "vLLM", 0.5),
        result(1, "plugin", 1, 800),
        result(2, "plugin", 1),
    ]
    assert survey.summary(results, bench.Ceilings(1000, 1)) == {
        "bf16 decode beside vLLM, geometric mean": 1,
        "bf16 decode beside vLLM, worst": 0.5,
        "bf16 decode, least share of copy bandwidth": 0.8,
    }


def test_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "there is no GPU here" in capsys.readouterr().err
