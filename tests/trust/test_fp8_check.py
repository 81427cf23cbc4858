"""The start-up check of FP8 activations passes what plain rounding does, and little more."""

from dataclasses import replace

import pytest
import torch

from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.ops import Experts, Fp8Weight, run_experts
from vllm_moe_plugin.ops.backends.base import KernelConfig
from vllm_moe_plugin.ops.backends.triton import launches
from vllm_moe_plugin.ops.backends.triton.cards import INTERPRETER
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.measure.compare import FP8_ACTIVATION_TOLERANCE, row_error
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan.layer import Tables
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.plan.subject import Subject
from vllm_moe_plugin.plan.trial import Trial
from vllm_moe_plugin.runners import Host

SIZE = 128


def trial_of(outlier, static):
    """One neuron of each expert is `outlier` times the rest."""

    def in_fp8(values, input_scale):
        scale = values.abs().amax(2) / 448
        codes = (values / scale[:, :, None]).to(torch.float8_e4m3fn)
        return Fp8Weight(codes, scale, None, torch.tensor(input_scale) if static else None)

    up, down = torch.randn(4, 2 * SIZE, SIZE) / SIZE**0.5, torch.randn(4, SIZE, SIZE) / SIZE**0.5
    up[:, [0, SIZE]] *= outlier
    experts = Experts(in_fp8(up, 1 / 64), in_fp8(down, outlier**2 / 32))
    shape = Shape.of(experts, 2, torch.bfloat16)
    tiles = replace(default_tiles(shape, 72, INTERPRETER), fp8_activations=True)
    kernel = KernelConfig("triton", tiles.form, tiles, activation_quant="static" if static else "dynamic")
    return Trial(
        Host(INTERPRETER, torch.device("cpu")),
        LayerRecord.plain(shape),
        Subject(Tables(experts, None)),
        kernel,
    )


@pytest.fixture(autouse=True)
def as_on_a_card():
    with rounding_as_hardware():
        yield


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_dominant_neuron_is_no_fault(static, seed):
    torch.manual_seed(seed)
    trial = trial_of(outlier=30, static=static)
    batch = trial.batch(72)
    result = trial.run(batch)
    exact = run_experts(batch.x, trial.source.experts(), result.weights, result.ids, "reference")
    assert row_error(result.out, exact) > FP8_ACTIVATION_TOLERANCE
    assert trial.check(batch).fault == ""


@pytest.mark.parametrize("static", [False, True])
def test_a_result_that_is_a_fifteenth_too_large_is_a_fault(static, monkeypatch):
    right = launches.BoundExperts.__call__
    monkeypatch.setattr(
        launches.BoundExperts, "__call__", lambda *given, **named: right(*given, **named) * 16 / 15
    )
    trial = trial_of(outlier=1, static=static)
    assert "experts are wrong" in trial.check(trial.batch(72)).fault
