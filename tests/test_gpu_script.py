"""A rehearsal of ci/gpu.py in the interpreter, so that no GPU time goes on the script's own faults."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from ci import gpu, gpu_checks
from tests.samples import assert_close
from tests.stand_ins import moe_c
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.ops import Routing, run_experts
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.ops.testing import bench
from vllm_moe_plugin.ops.testing.samples import in_format
from vllm_moe_plugin.ops.testing.timing import Timing
from vllm_moe_plugin.tools.rivals import gguf_source, vllm_source

CPU = torch.device("cpu")
TINY = Shape(4, 32, 32, 2), Routing(2, "sigmoid", True, 2, 1)
CHECKS = [
    ("reference", TINY, lambda it: gpu_checks.matches_reference(it, (1, 70))),
    ("repeats", TINY, lambda it: gpu_checks.repeats_bit_for_bit(it, [3], runs=2)),
    pytest.param(
        ("replays", TINY, lambda it: gpu_checks.replays_with_new_routes(it, 2, 2)),
        marks=pytest.mark.fault(row=21),
    ),
    ("candidates", TINY, lambda it: gpu_checks.every_candidate_is_right(it, (1, 3))),
    ("fence", TINY, lambda it: gpu_checks.stays_inside_its_output(it, (2, 66))),
    ("offload", TINY, lambda it: gpu_checks.offloads_bit_for_bit(it, (1, 66), 1)),
    ("last expert", TINY, lambda it: gpu_checks.reaches_the_last_expert(it, [1])),
]


def package(name):
    return Path(importlib.util.find_spec(name).origin).parent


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


@pytest.mark.parametrize(
    ("format", "tokens", "routing"),
    [
        ("fp16", 1, Routing(2)),
        ("fp16", 9, Routing(2, "sigmoid", True, 2, 1, 2.5)),
        ("fp8", 3, Routing(2)),
        ("fp8_block128", 3, Routing(2)),
        ("Q8_0", 2, Routing(2)),
    ],
)
def test_the_baselines_compute_the_same_layer(format, tokens, routing, monkeypatch):
    layer = gpu_checks.Layer(in_format(Shape(8, 128, 128, 2, "fp16"), format), routing, CPU)
    described, (x, logits) = (layer.experts, routing, layer.bias), layer.batch(tokens)
    with moe_c.loaded(package("vllm")), rounding_as_hardware():
        if format == "Q8_0":
            monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # its launcher refuses the interpreter
            forward = gguf_source.baseline(package("vllm_gguf_plugin"), False, *described)
        else:
            forward = vllm_source.baseline(
                vllm_source.cut_from(package("vllm"), PROFILES["sm_90"]), *described
            )
        out = forward(x, logits)
    assert_close(out, run_experts(x, layer.experts, *layer.choose(logits), "reference"), "fp8" in format)


def test_vllm_gets_its_tuned_config():
    tuned, default = (
        vllm_source.config_for(
            vllm_source.cut_from(package("vllm"), PROFILES["sm_90"], name),
            gpu_checks.Layer(*gpu.MODELS["mixtral-8x7b"], torch.device("meta")).experts,
            2,
            1,
        )
        for name in ("NVIDIA H200", "unknown")
    )
    assert tuned != default


def test_the_summary():
    def result(tokens, contender, ratio, gb_s=1.0):
        return bench.Result("m", "bf16", tokens, "even", contender, "", 0, Timing(200, 0, 0), ratio, gb_s)

    results = [
        result(1, "vLLM", 2),
        result(64, "vLLM", 0.5),
        result(1, "plugin", 1, 800),
        result(2, "plugin", 1),
    ]
    assert gpu.summary(results, bench.Ceilings(1000, 1)) == {
        "bf16 decode beside vLLM, geometric mean": 1,
        "bf16 decode beside vLLM, worst": 0.5,
        "bf16 decode, least share of copy bandwidth": 0.8,
    }


def test_no_gpu(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpu"])
    with pytest.raises(SystemExit):
        gpu.main()
    assert "there is no GPU here" in capsys.readouterr().err
