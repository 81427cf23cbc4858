"""A rehearsal of ci/gpu.py in the interpreter, so that no GPU time goes on the script's own faults."""

import argparse
import functools
import json
import sys
from dataclasses import replace

import pytest
import torch

from ci import binaries, gpu, gpu_checks, whole_model
from ci.gpu_checks import Check
from tests.real_vllm import config_for
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launch, launches
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.measure import contest, timing
from vllm_moe_plugin.ops.measure.samples import MODELS
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan import race
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import Host, Rocm, platform_on
from vllm_moe_plugin.tools import main
from vllm_moe_plugin.tools.bench import results, survey, vllm_layer
from vllm_moe_plugin.tools.bench.harness import Extras, Harness
from vllm_moe_plugin.tools.bench.results import Ceilings, Result

CPU = torch.device("cpu")
HOST = platform_on(CPU)
TINY = binaries.small_record("bf16", HOST, Shape(8, 32, 32, 2), grouped=True)
NO_GATE = LayerRecord.plain(TINY.shape)
CHECKS = [
    Check("reference", TINY, lambda it: gpu_checks.matches_reference(it, (1, 70))),
    Check("repeats", TINY, lambda it: gpu_checks.repeats_bit_for_bit(it, [3], runs=2)),
    Check("replays", TINY, lambda it: gpu_checks.replays_with_new_routes(it, 2, 2)),
    Check("candidates", TINY, lambda it: gpu_checks.every_candidate_is_right(it, (1, 3))),
    Check("fence", TINY, lambda it: gpu_checks.stays_inside_its_output(it, (2, 66))),
    Check("offload", TINY, lambda it: gpu_checks.offloads_bit_for_bit(it, (1, 66), 1)),
    Check("last expert", NO_GATE, lambda it: gpu_checks.reaches_the_last_expert(it, [1])),
    Check("projection", TINY, lambda it: gpu_checks.projects(it, (1, 3))),
    Check("mailbox", TINY, gpu_checks.hands_misses_over),
]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check[0])
def test_a_check_passes_and_can_fail(check, monkeypatch):
    assert check.outcome(HOST) == "ok"
    run = launch.run

    def with_noise(launches, device):
        run(launches := list(launches), device)
        last = launches[-1].arguments
        if "out" in last or "stage" in last:
            (last["out"] if "out" in last else last["stage"].target).data.normal_()

    monkeypatch.setattr(launch, "run", with_noise)
    assert "AssertionError" in check.outcome(HOST)


def test_every_listed_layer_can_be_built(monkeypatch):
    card = Rocm(PROFILES["gfx950"], torch.device("meta"))
    monkeypatch.setattr(card, "spare_bytes", lambda: 100 << 30)
    listed = list(gpu.all_checks(list(gpu.MODELS), gpu.FORMATS, card))
    layers = {name: Harness(record, card, "triton").layer for name, record, _ in listed}
    assert len(layers) == len(listed)
    assert layers["weights past 2^31 elements"].experts.matrices[0].data.numel() > 2**31


@pytest.fixture
def small(monkeypatch):
    """The standard layers' formats, at sizes that the interpreter can run. No time is real."""

    def once(contenders, *_, **__):
        return [Timing(2.0 + place, 1, 9) for place in range(len(contenders))]

    monkeypatch.setitem(MODELS, "tiny", (Shape(4, 256, 256, 2), Routing(2)))
    monkeypatch.setattr(timing, "COLD_BYTES", 100_000)
    for module in (survey, gpu):
        monkeypatch.setattr(module, "measure_ceilings", lambda *_: Ceilings(1000, 1))
    monkeypatch.setattr(contest, "time_side_by_side", once)
    return monkeypatch


def test_timings_come_first_are_written_at_once_and_are_not_repeated(small, tmp_path):
    small.setattr(Host, "trial_sizes", lambda _, first, *rest: [first])
    path, done = tmp_path / "gpu.json", []
    options = gpu.parser().parse_args(["--models", "tiny", "--formats", "bf16", "--tokens", "16", "1"])

    def steps(stop_at):
        for step in gpu.all_steps(options, HOST):
            if step.name == stop_at:
                raise KeyboardInterrupt
            yield step._replace(run=lambda step=step: done.append(step.name) or step.run())

    for stop_at, written in (
        ("tiny bf16 16", ["tiny bf16 1"]),
        ("tiny bf16", ["tiny bf16 1", "tiny bf16 16"]),
    ):
        with pytest.raises(KeyboardInterrupt):
            gpu.run_steps(steps(stop_at), gpu.resumed(path, HOST), path)
        assert list(json.loads(path.read_text())["timings"]) == written
    assert done == ["bf16", "tiny bf16 1", "tiny bf16 16"]
    assert "bf16 decode beside transformers eager, worst" in json.loads(path.read_text())["summary"]
    assert [step.section for step in gpu.all_steps(options, HOST)][-4:] == ["tokens_per_second"] * 4

    path.write_text(json.dumps({"revision": "another"}))
    with pytest.raises(SystemExit, match="name another --out"):
        gpu.resumed(path, HOST)


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [True, False])
def test_a_whole_model_is_timed(monkeypatch, capfd, plugin):
    sizes = dict(num_hidden_layers=4, hidden_size=64, num_experts=8, num_experts_per_tok=2, vocab_size=10_240)
    heads = dict(num_attention_heads=2, linear_num_key_heads=2, linear_num_value_heads=2)
    monkeypatch.setattr(whole_model, "RANDOM_MODEL", whole_model.RANDOM_MODEL | sizes | heads)
    monkeypatch.setattr(whole_model, "NEW_TOKENS", 4)
    assert whole_model.tokens_per_second(None, 2, plugin) > 0
    assert ("moe plugin: 4/4 layers on" in "".join(capfd.readouterr())) == plugin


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
        small.setattr(TritonBackend, "can_fuse", lambda *_: False)
    assert (
        survey.survey(platform_on(CPU), "triton", argparse.Namespace(budget=600, json=True, plot=None))
        == broken
    )
    ours = [each for each in json.loads(capsys.readouterr().out)["results"] if each["contender"] == "plugin"]
    assert [each["format"] for each in ours] == formats
    assert all("wrong" in each["problem"] if broken else "triton grouped" in each["kernel"] for each in ours)


def test_the_winner_is_timed_with_each_candidate_and_each_launch(small):
    card = Rocm(PROFILES["gfx1151"], CPU)
    record = binaries.small_record("bf16", card, Shape(4, 32, 16, 1))
    record = replace(record, block=replace(record.block, shared=None, shared_gate=False))
    small.setattr(TritonBackend, "compile", lambda *_: None)
    small.setattr(timing, "MOST_TURNS", 1)
    small.setattr(race.Race, "_best_pair", lambda _, ranked, clock: ranked[0])
    harness = Harness(record, card, "triton", timed=True)
    (point,) = harness.points("tiny", {}, [1], ["even"], Extras(candidates=True, launches=True))
    names = [each.contender.removeprefix("launch: ") for each in point]
    assert names[:2] == ["plugin", "plugin 2"] and "vector, whole block" in point[0].kernel
    assert any("grouped" in each.kernel for each in point) and "whole" not in point[-4].kernel
    assert names[-3:] == ["gate_and_route", "vector_up", "vector_down"]


def test_the_start_up_race_is_rehearsed(small):
    config_for()
    small.setattr(vllm_layer, "_one_rank", lambda: None)
    record = binaries.small_record("bf16", HOST, Shape(4, 32, 32, 2))
    check = Check("race", record, functools.partial(gpu_checks.races_real_vllm, token_counts=(1, 5)))
    assert "vLLM was not timed" in check.outcome(HOST)
    small.setattr(Host, "can_time", lambda _: True)
    assert check.outcome(HOST) == "ok"


def test_the_summary():
    def result(tokens, contender, ratio, gb_s=1.0):
        return Result("m", "bf16", tokens, "even", contender, "", 0, Timing(200, 0, 0), ratio, gb_s)

    points = [
        result(1, "vLLM", 2),
        result(64, "vLLM", 0.5),
        result(1, "plugin", 1, 800),
        result(2, "plugin", 1),
    ]
    assert results.summary(points, Ceilings(1000, 1)) == {
        "bf16 decode beside vLLM, geometric mean": 1,
        "bf16 decode beside vLLM, worst": 0.5,
        "bf16 decode, least share of copy bandwidth": 0.8,
    }


def test_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "there is no GPU here" in capsys.readouterr().err
