"""Living beside vllm-gaudi and INC."""

from dataclasses import replace

import pytest
import torch
from vllm.platforms import current_platform

from tests.families import build
from tests.quantised import save_fp8
from tests.real_vllm import Block, load, on_plugin, step
from tests.samples import assert_close
from tests.stand_ins import vllm_gaudi
from vllm_moe_plugin import entry, patches
from vllm_moe_plugin.integrations.vllm.startup import adopt
from vllm_moe_plugin.ops import Routing

pytestmark = pytest.mark.seam


@pytest.fixture(autouse=True)
def on_stand_in(gaudi, monkeypatch):
    if gaudi.device == "hpu":
        pytest.skip("these layers are built on the CPU")
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "hpu")


@pytest.fixture(params=["vllm-gaudi first", "moe first"])
def both_plugins(request, config):
    patches.undo(["layers"])
    with pytest.MonkeyPatch.context() as monkeypatch:
        package = vllm_gaudi.install(monkeypatch)
        order = [package.register_ops, entry.register][:: 1 if request.param.startswith("vllm") else -1]
        with monkeypatch.context() as platform:
            platform.setattr(type(current_platform), "device_name", "hpu")
            for register in order * 2:
                register()
        patches.apply_for_loading()
        yield package
        patches.undo(["layers"])
    patches.apply(["layers"])


def test_one_rank_takes_our_router_and_the_hpu_op(config, both_plugins, gaudi):
    bias = torch.randn(8)
    block = Block(config, renormalize=False, scoring_func="sigmoid", e_score_correction_bias=bias).adopted()
    x = block.tokens(9)
    gaudi.calls.clear()
    assert_close(block(x), block.expected(x, routing=Routing(2, "sigmoid", False), bias=bias))
    assert (both_plugins.forward_calls, len(gaudi.calls)) == (0, 1)


@pytest.mark.parametrize("change", [dict(dp_size=2), dict(sp_size=2), dict(pcp_size=2)], ids=str)
def test_dispatch_stays_on_vllm_gaudis_forward(config, both_plugins, change):
    """It fails if the fast path is taken under sequence parallelism."""
    block = Block(config)
    settings, one_rank = block.experts.moe_config, block.experts.moe_config.moe_parallel_config
    settings.moe_parallel_config = replace(one_rank, **change)
    assert on_plugin(block.adopted()) == [False]
    settings.moe_parallel_config = one_rank
    with step(config):
        assert len(block(block.tokens(8))) == 8
    assert both_plugins.forward_calls == 1


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("first", [None, 0, 4], ids=["whole", "rank 0", "rank 1"])
def test_incs_converted_op_is_looked_up_on_each_call(config, gaudi, compiled, first):
    block = Block(config).adopted()
    layer, x, options = block.layer, block.tokens(9), {}
    if first is not None:
        rows = torch.arange(8) - first
        layer._expert_map = options["expert_map"] = rows.where((rows >= 0) & (rows < 4), -1)
        layer.w13_weight.data, layer.w2_weight.data = layer.w13_weight[:4], layer.w2_weight[:4]
    run, expected = gaudi.compile(block) if compiled else block, block.expected(x, **options)
    assert_close(run(x), expected)
    layer.moe_op = vllm_gaudi.ConvertedOp(layer, first or 0)
    assert_close(run(x), expected)


def test_an_option_that_incs_op_would_drop_is_an_error(config):
    block = Block(config, activation="swiglustep").adopted()
    block.layer.moe_op = vllm_gaudi.ConvertedOp(block.layer)
    with pytest.raises(RuntimeError, match=r"w13_weight is an empty placeholder.*QUANT_CONFIG"):
        block(block.tokens(9))


def fp8_layer(tmp_path, layout):
    twin = save_fp8(
        build("olmoe", hidden_size=128, intermediate_size=128, num_experts=3).bfloat16(), tmp_path, layout
    )
    model, config = load(tmp_path, dtype="bfloat16")
    return model.model.layers[0].mlp, config, twin.model.layers[0].mlp


def test_block_scales_are_found_under_vllm_gaudis_name(tmp_path):
    block, config, twin = fp8_layer(tmp_path, "compressed block")
    parameters = block.experts.routed_experts._parameters
    for name in ("w13_weight_scale", "w2_weight_scale"):
        parameters[f"{name}_inv"] = parameters.pop(name)
    adopt(block, config, required=True)
    x = torch.randn(1, 9, 128).bfloat16()
    assert_close(block(x), twin(x))


def test_each_expert_keeps_its_own_static_scale(tmp_path, gaudi, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    block, config, _ = fp8_layer(tmp_path, "static tensor")
    layer, scales = block.experts.routed_experts, torch.tensor([0.01, 0.02, 0.04])
    layer.moe_op, layer.w2_input_scale.data = vllm_gaudi.VllmMixtureOfExpertsOp(layer), scales
    adopt(block, config, required=True)
    block(torch.randn(1, 9, 128).bfloat16())
    assert torch.equal(torch.stack(gaudi.calls[-1][1].d_scale_intermediate_hidden_states), scales)
