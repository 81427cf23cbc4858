"""Beside vllm-gaudi's MoE methods: a stand-in for them, or under `ci/gaudi CHECKOUT` the real ones."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from vllm.platforms import current_platform

from tests import real_inc, real_vllm_gaudi
from tests.producers import PRODUCERS, mxfp4
from tests.quantised import FP8_LAYOUTS
from tests.real_vllm import Block, config_for, step
from tests.rocm.layers import Checkpoint, Layer
from tests.samples import assert_close
from tests.stand_ins import vllm_gaudi, vllm_gaudi_methods
from vllm_moe_plugin import settings
from vllm_moe_plugin.integrations.vllm import judging, startup
from vllm_moe_plugin.integrations.vllm.upstream.faults import known_fault
from vllm_moe_plugin.ops import Experts, IntWeight, Routing, route, run_experts
from vllm_moe_plugin.ops.measure import contest
from vllm_moe_plugin.ops.measure.compare import row_error
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.runners import Gaudi, platform_on


@pytest.fixture(autouse=True)
def on_gaudi(gaudi, monkeypatch):
    with step(config_for()):
        real_vllm_gaudi.install() if real_vllm_gaudi.CHECKOUT else vllm_gaudi_methods.install(monkeypatch)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    monkeypatch.setattr(type(current_platform), "device_name", "hpu")
    monkeypatch.setattr(startup, "platform_on", lambda device, _, eager: platform_on(device, "hpu", eager))


def adopted(block):
    with step(block.config):
        startup.adopt(block, block.config)
    return block.experts._moe_plugin


def assert_right(block, rounded=False):
    x, logits = block.batch_of(9)
    with step(block.config):
        assert_close(block.experts(x, logits), block.expected(x, logits), fp8_activations=rounded)


# With a scale for each tensor, vllm-gaudi's own code fails as INC converts the layer.
@pytest.mark.parametrize(
    ("layout", "converted"),
    [
        each
        for each in itertools.product(["bf16", *FP8_LAYOUTS], [False, True])
        if each != ("static tensor", True)
    ],
)
def test_its_methods_are_adopted_and_equal_the_checkpoint(layout, converted, tmp_path, monkeypatch):
    if converted:
        monkeypatch.setenv("QUANT_CONFIG", "given")
    block = Layer(layout)
    if converted and (layout == "bf16" or real_vllm_gaudi.CHECKOUT):
        if layout == "bf16":
            vllm_gaudi.detach(block)
        real_inc.convert_all(block, tmp_path)
    assert type(block.layer.quant_method).__name__.startswith("HPU")
    assert adopted(block).whole, block.experts._moe_plugin.plan
    assert_right(block, rounded=converted or layout != "bf16")


@pytest.mark.parametrize(
    ("producer", "setting", "overload"),
    [
        ("CT W4A16", {settings.BACKEND: "hpu"}, "int4_fused_weights"),
        ("CT W4A16", {settings.REENCODE: "fp8"}, "fp8_fused_weights_dynamic"),
        ("AWQ", {}, "int4_fused_weights"),
        ("GPTQ symmetric", {}, "int4_fused_weights"),
        ("store_dtype", {}, "mxfp4_fused_weights"),
        ("store_dtype", {settings.REENCODE: "fp8"}, "fp8_fused_weights_dynamic"),
    ],
)
def test_four_bit_experts_reach_intels_overloads(producer, setting, overload, gaudi, monkeypatch):
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    engine = dict(quantization=f"{producer.split()[0].lower()}_hpu") if producer[0] in "AG" else {}
    block = Checkpoint(*PRODUCERS[producer][1:], engine=engine)
    assert adopted(block).whole
    assert_right(block, rounded="fp8" in overload)
    assert gaudi.calls[-1][0] == overload


def test_gpt_oss_stays_in_mxfp4(gaudi):
    from vllm.model_executor.layers.quantization.mxfp4 import GptOssMxfp4Config

    options = dict(quant_config=GptOssMxfp4Config(), activation="swigluoai", has_bias=True)
    block = Block(config_for(dtype="bfloat16"), hidden=256, width=256, **options)
    block.before, layer = [], block.layer
    for table, scales in (
        (layer.w13_weight, layer.w13_weight_scale),
        (layer.w2_weight, layer.w2_weight_scale),
    ):
        stored, values = mxfp4(torch.randn(table.shape[0] * table.shape[1], 256) / 16)
        table.copy_(stored["weight"].view_as(table))
        scales.copy_(stored["weight_scale"].view_as(scales))
        block.before.append(values.unflatten(0, table.shape[:2]).bfloat16())
    biases, x = dict(gate_up_bias=layer.w13_bias.clone(), down_bias=layer.w2_bias.clone()), block.tokens(9)
    with step(block.config):
        layer.quant_method.process_weights_after_loading(layer)
        assert type(layer.quant_method).__name__.startswith("HPU") and adopted(block).whole
        assert_close(block(x), expected(block, x, activation="swigluoai", interleaved=True, **biases))
    assert gaudi.calls[-1][0] == "bias_mxfp4_fused_weights"


def test_its_integer_experts_are_left_by_name(monkeypatch):
    monkeypatch.setattr(judging, "_upstream_has_kernel", lambda _: True)  # as outside CPU mode
    assert (
        "vllm-gaudi repacks integer experts"
        in adopted(Checkpoint(*PRODUCERS["CT W4A16"][1:])).plan.objection.reason
    )


def block_with(**options):
    block = Block(config_for(dtype="bfloat16"), **options)
    block.before = block.layer.w13_weight.clone(), block.layer.w2_weight.clone()
    with step(block.config):
        block.layer.quant_method.process_weights_after_loading(block.layer)
    return block


def expected(block, x, routing=Routing(2), bias=None, **options):  # noqa: B008
    return run_experts(
        x, Experts(*block.before, **options), *route(block.gate(x)[0], routing, bias), "reference"
    )


MINIMAX_M3 = dict(activation="swigluoai_uninterleave", swiglu_limit=7.0, swiglu_alpha=1.702, swiglu_beta=1.0)


def with_a_bug():
    return mock.patch("vllm_moe_plugin.ops.backends.hpu.run_op", side_effect=ValueError("a new bug"))


@pytest.mark.parametrize(
    ("options", "keywords"),
    [(dict(swiglu_limit=0.5), dict(limit=0.5)), (MINIMAX_M3, dict(activation="swigluoai"))],
    ids=["clamped SiLU", "MiniMax-M3"],
)
def test_clamps_run_on_the_fused_op(options, keywords, gaudi):
    block = block_with(**options)
    x = block.tokens(9)
    with step(block.config):
        assert adopted(block).whole
        assert_close(block(x), expected(block, x, **keywords))
    assert gaudi.calls[-1][0] == "bias_fused_weights"


def test_a_fault_gives_back_a_layer_that_it_computes_rightly():
    block = block_with(**MINIMAX_M3)
    x = block.tokens(9)
    with step(block.config), with_a_bug():
        theirs = block(x)
        assert "a new bug" in adopted(block).plan.objection.reason
        assert torch.equal(block(x), theirs)


def sigmoid_of_the_best(gating_output, **_):
    scores, ids = gating_output.topk(1)
    return scores.float().sigmoid(), ids.int()


# The layer's options, and how to compute what they mean.
KNOWN_FAULTS = {
    "drop its clamp": (dict(swiglu_limit=0.5), dict(limit=0.5)),
    "route it by a plain softmax": (dict(renormalize=False), dict(routing=Routing(2, renormalize=False))),
    "weigh its experts' outputs": (
        dict(top_k=1, apply_router_weight_on_input=True, custom_routing_function=sigmoid_of_the_best),
        dict(routing=Routing(1, "sigmoid", False), weight_on_input=True),
    ),
}


@pytest.mark.parametrize("fault", KNOWN_FAULTS)
def test_what_it_is_known_to_get_wrong_is_never_left_to_it(fault):
    options, meaning = KNOWN_FAULTS[fault]
    block = block_with(**options)
    x = block.tokens(9)
    assert fault in known_fault(block.layer)
    with step(block.config):
        assert row_error(block(x), expected(block, x, **meaning)) > 0.15
        with with_a_bug():
            assert adopted(block).plan.backend == "torch"
            assert_close(block(x), expected(block, x, **meaning))


def test_under_data_parallelism_a_clamp_stops_start_up(monkeypatch):
    block = block_with(swiglu_limit=0.5)
    monkeypatch.setattr(block.experts.moe_config.moe_parallel_config, "dp_size", 2)
    with pytest.raises(settings.PluginError, match=r"dp_size is 2\. .* vllm-gaudi would drop its clamp"):
        adopted(block)


def test_zero_points_are_unpacked_once(gaudi):
    block = Checkpoint(*PRODUCERS["AWQ"][1:], engine=dict(quantization="awq_hpu"))
    assert adopted(block).whole
    with mock.patch.object(IntWeight, "zeros", side_effect=AssertionError):
        assert_right(block)


@pytest.mark.parametrize("has_its_op", [False, True])
def test_ungated_integer_experts_stay_with_its_own_op(has_its_op, monkeypatch):
    monkeypatch.setenv(settings.BACKEND, "hpu")
    monkeypatch.setenv("VLLM_WNA16_NATIVE_INT4_MOE", str(int(has_its_op)))
    config = config_for(dtype="bfloat16", scheme=PRODUCERS["CT W4A16"][1])
    ungated = dict(activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))
    block = Block(config, hidden=256, width=128, quant_config=config.quant_config, **ungated)
    assert type(block.layer.quant_method).__name__.startswith("HPU") == has_its_op


@pytest.mark.parametrize(("options", "stays_ours"), [({}, False), (dict(renormalize=False), True)])
def test_it_wins_by_speed_only_where_it_is_measured_right(options, stays_ours, monkeypatch):
    def timed(contenders, *_, **__):
        return [Timing(2 if place else 1, 0, 0) for place in reversed(range(len(contenders)))]

    monkeypatch.setattr(Gaudi, "can_time", lambda _: True)
    monkeypatch.setattr(contest, "time_side_by_side", timed)
    assert adopted(block_with(**options)).whole == stays_ours


def test_under_data_parallelism_its_dispatch_takes_our_routing(monkeypatch):
    bias, routing = torch.randn(8), Routing(2, "sigmoid", False, scale=1.5)
    options = dict(scoring_func="sigmoid", renormalize=False, routed_scaling_factor=1.5)
    block = block_with(e_score_correction_bias=bias, **options)
    x, layer = block.tokens(9), block.layer
    run = functools.partial(layer.forward_monolithic, x=x, router_logits=block.gate(x)[0])
    monkeypatch.setattr(block.experts.moe_config.moe_parallel_config, "dp_size", 2)
    with step(block.config):
        assert row_error(run(), expected(block, x, routing, bias)) > 0.3
        assert "the plugin's router chooses" in adopted(block).plan.objection.reason
        assert_close(run(), expected(block, x, routing, bias))
