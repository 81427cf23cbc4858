from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe.runner import moe_runner

from tests.real_vllm import Block, config_for, on_plugin, step
from tests.samples import assert_close
from vllm_moe_plugin.ops import Routing, route

pytestmark = pytest.mark.seam


@pytest.fixture
def lookups():
    """Upstream's entry finds its layer by name, in the forward context."""
    with mock.patch.object(moe_runner, "get_layer_from_name", wraps=moe_runner.get_layer_from_name) as spy:
        yield spy


def shared_expert(dtype=torch.float32):
    return torch.nn.Linear(64, 64, dtype=dtype)


@pytest.mark.parametrize("size", [(5,), (2, 3), (0,)])
def test_one_rank_needs_no_name_and_no_forward_context(config, lookups, size):
    block = Block(config).adopted()
    x = block.tokens(*size)
    torch.testing.assert_close(block(x), block.expected(x))
    assert not lookups.called


@pytest.mark.parametrize("mode", ["ROUTER", "OUTPUT", "OUTPUT_FP16_GUARD"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shared", [False, True])
def test_the_routed_scale_is_applied_once(mode, dtype, shared):
    """It fails if the routed scale is applied twice or never."""
    modes = getattr(moe_runner, "RoutedScaleMode", None)
    scaling = (
        dict(routed_scale_mode=modes[mode]) if modes else dict(apply_routed_scale_to_output=mode != "ROUTER")
    )
    mlp, config = shared_expert(getattr(torch, dtype)) if shared else None, config_for(dtype=dtype)
    groups = dict(use_grouped_topk=True, num_expert_group=4, topk_group=2)
    block = Block(config, shared_experts=mlp, routed_scaling_factor=2.5, **groups, **scaling)
    x = block.tokens(9)
    with step(config):
        upstream = block(x.clone())
    expected = block.expected(x, routing=Routing(2, "softmax", True, 4, 2, 2.5)) + (mlp(x) if shared else 0)
    guarded = mode == "OUTPUT_FP16_GUARD" or (mode == "OUTPUT" and not modes)
    if guarded and shared and dtype == "float16":
        expected = expected / 2.5  # the decoder layer makes up for it
    assert on_plugin(block.adopted()) == [True]
    assert_close(block(x), expected)
    assert_close(block(x), upstream)


def test_a_custom_routing_function_feeds_our_experts(config):
    routing = Routing(2, "sigmoid", False, scale=3)

    def choose(hidden_states, gating_output, topk, renormalize):
        return route(-gating_output, routing)

    block = Block(config, custom_routing_function=choose).adopted()
    x = block.tokens(5)
    assert on_plugin(block) == [True]
    assert_close(block(x), block.expected(x, -block.gate(x)[0], routing))


@pytest.mark.parametrize("in_place", [True, False])
def test_reloaded_weights_take_effect(config, in_place):
    bias = torch.nn.Parameter(torch.zeros(8), False)
    block = Block(config, e_score_correction_bias=bias, scoring_func="sigmoid").adopted()
    x = block.tokens(5)
    block(x)
    for owner, name in ((block.layer, "w13_weight"), (block.layer, "w2_weight"), (block.gate, "weight")):
        new = torch.randn_like(getattr(owner, name))
        getattr(owner, name).copy_(new) if in_place else setattr(owner, name, torch.nn.Parameter(new, False))
    bias.normal_()
    assert_close(block(x), block.expected(x, routing=Routing(2, "sigmoid"), bias=bias))


def test_routed_experts_are_captured(config):
    block, captured = Block(config).adopted(), []
    block.experts.router.set_capture_fn(captured.append)
    x = block.tokens(5)
    block(x)
    assert [each.tolist() for each in captured] == [block.gate(x)[0].topk(2).indices.tolist()]


@pytest.mark.parametrize("name", ["w13_weight", "w2_weight"])
def test_an_emptied_weight_is_named(config, name):
    block = Block(config).adopted()
    getattr(block.layer, name).data = torch.empty(0)
    with pytest.raises(RuntimeError, match=rf"model.layers.0.mlp.experts.{name} is an empty placeholder"):
        block(block.tokens(2))


def test_logits_of_the_wrong_width_are_named(config):
    """It fails if the gate is skipped or stale after FP8 conversion."""
    block = Block(config, owns_gate=False).adopted()
    x = block.tokens(2)
    with pytest.raises(ValueError, match=r"layers.0.mlp.experts got router logits of width 64, for 8"):
        block.experts(x, x)
