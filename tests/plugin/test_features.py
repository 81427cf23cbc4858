"""What other families and vLLM's features ask of a layer: computed correctly, or left to upstream by name."""

import enum
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tests.real_vllm import Block, on_plugin, step
from tests.samples import assert_close
from vllm_moe_plugin.integrations.vllm import judging
from vllm_moe_plugin.ops import Experts, Routing, route, run_experts
from vllm_moe_plugin.settings import PluginError


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")


def by_hand(block, x, weights, ids, activate):
    layer = block.layer
    projected = torch.einsum("th,tknh->tkn", x, layer.w13_weight[ids.long()])
    return torch.einsum("tk,tki,tkhi->th", weights, activate(projected), layer.w2_weight[ids.long()])


def halves(formula):
    return lambda projected: formula(*projected.chunk(2, -1))


ACTIVATIONS = {
    "DeepSeek V4, GLM-5 next": (
        dict(swiglu_limit=1.0),
        halves(lambda g, u: F.silu(g.clamp(max=1)) * u.clamp(-1, 1)),
    ),
    "Step 3.5": (dict(activation="swiglustep"), halves(lambda g, u: F.silu(g).clamp(max=7) * u.clamp(-7, 7))),
    "MiniMax M3": (
        dict(activation="swigluoai_uninterleave", swiglu_limit=2.0, swiglu_alpha=1.5, swiglu_beta=1.0),
        halves(lambda g, u: g.clamp(max=2) * (1.5 * g.clamp(max=2)).sigmoid() * (u.clamp(-2, 2) + 1)),
    ),
    "Kimi K3": (
        dict(activation="situ", activation_situ_beta=2.0, activation_situ_linear_beta=3.0),
        halves(lambda g, u: 2 * (g / 2).tanh() * g.sigmoid() * 3 * (u / 3).tanh()),
    ),
    "Gemma 4": (dict(activation="gelu_tanh"), halves(lambda g, u: F.gelu(g, approximate="tanh") * u)),
    "Nemotron-H": (
        dict(activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None)),
        lambda projected: projected.relu() ** 2,
    ),
}


@pytest.mark.parametrize("family", ACTIVATIONS)
def test_activations(config, family):
    options, activate = ACTIVATIONS[family]
    block = Block(config, **options).adopted()
    x = 4 * block.tokens(7)
    assert on_plugin(block) == [True]
    assert_close(block(x), by_hand(block, x, *route(block.gate(x)[0], Routing(2)), activate))


ROUTERS = {
    "DeepSeek V3.2, GLM-5": (
        dict(scoring_func="sigmoid", use_grouped_topk=True, num_expert_group=2, topk_group=1),
        Routing(2, "sigmoid", True, 2, 1, 1.5),
    ),
    "DeepSeek V4": (dict(scoring_func="sqrtsoftplus"), Routing(2, "sqrtsoftplus", scale=1.5)),
    "Step 3.5, MiniMax": (
        dict(scoring_func="sigmoid", renormalize=False),
        Routing(2, "sigmoid", False, scale=1.5),
    ),
}


@pytest.mark.parametrize("family", ROUTERS)
def test_routers_with_a_selection_bias(config, family):
    (options, routing), bias = ROUTERS[family], torch.randn(8) / 2
    block = Block(config, e_score_correction_bias=bias, routed_scaling_factor=1.5, **options).adopted()
    x = block.tokens(7)
    assert block.experts._moe_plugin.kernels.record.routing == routing
    assert_close(block(x), block.expected(x, routing=routing, bias=bias))


def test_deepseek_v4_hash_routing_feeds_our_experts(config):
    table, input_ids = torch.rand(50, 8).topk(2).indices.int(), torch.arange(7)
    block = Block(config, scoring_func="sqrtsoftplus", hash_indices_table=table).adopted()
    x = block.tokens(7)
    weights = F.softplus(block.gate(x)[0]).sqrt().gather(1, table[:7].long())
    expected = by_hand(block, x, F.normalize(weights, 1), table[:7], halves(lambda g, u: F.silu(g) * u))
    assert on_plugin(block) == [True]
    with step(config):
        assert_close(block.experts(x, x, input_ids), expected)


@pytest.mark.parametrize("family", ["phimoe.phimoe_routing_function", "cohere2_moe.token_choice_with_bias"])
def test_models_own_routing_functions_feed_our_experts(config, family):
    module, name = family.split(".")
    function = getattr(__import__(f"vllm.model_executor.models.{module}", fromlist=[name]), name)
    block = Block(config, custom_routing_function=function, renormalize=False).adopted()
    x = block.tokens(7)
    weights, ids = function(x, block.gate(x)[0], 2, False)
    assert on_plugin(block) == [True]
    assert_close(block(x), by_hand(block, x, weights, ids, halves(lambda g, u: F.silu(g) * u)))


def test_longcat_identity_experts(config):
    bias = torch.zeros(12)
    options = dict(zero_expert_type="identity", e_score_correction_bias=bias, renormalize=False)
    block = Block(config, hidden=256, owns_gate=False, **options).adopted()
    x, logits = block.tokens(7), torch.randn(7, 12)
    weights, ids = route(logits, Routing(2, renormalize=False))
    table = Experts(block.layer.w13_weight, block.layer.w2_weight)
    expected = run_experts(x, table, weights, ids.where(ids < 8, -1)) + x * (weights * (ids >= 8)).sum(
        1, True
    )
    assert on_plugin(block) == [True]
    with step(config):
        assert_close(block.experts(x, logits), expected)


def test_nemotron_latent_experts(config):
    narrow, widen, shared = (torch.nn.Linear(*sizes) for sizes in ((96, 64), (64, 96), (96, 96)))
    transforms = dict(routed_input_transform=narrow, routed_output_transform=widen, shared_experts=shared)
    block = Block(config, owns_gate=False, **transforms).adopted()
    x, logits = torch.randn(7, 96), torch.randn(7, 8)
    assert on_plugin(block) == [True]
    assert_close(block.experts(x, logits), widen(block.expected(narrow(x), logits)) + shared(x))


class KimiRunner(MoERunner):
    pass


class OwnExperts(RoutedExperts):
    pass


def stored_by(name):
    return lambda block: setattr(
        block.layer.quant_method, "__class__", type(name, (type(block.layer.quant_method),), {})
    )


def taken_by_aiter(block):
    method = block.layer.quant_method
    method.__class__ = type(type(method).__name__, (type(method).__base__,), dict(is_monolithic=False))
    method.unquantized_backend = enum.Enum("KernelConfig", "AITER").AITER


def with_deepep(block):
    settings, change = block.experts.moe_config, dict(all2all_backend="deepep_low_latency")
    settings.moe_parallel_config = replace(settings.moe_parallel_config, dp_size=2, use_ep=True, **change)


@pytest.mark.parametrize(
    ("options", "change", "reason"),
    [
        (dict(runner_cls=KimiRunner), None, "its own runner, KimiRunner"),
        (dict(routed_experts_cls=OwnExperts), None, "its own experts, OwnExperts"),
        (dict(shared_expert_gate=torch.nn.Linear(64, 1)), None, "shared experts are fused"),  # Qwen3-Next
        (dict(experts=40, top_k=33), None, "top_k is 33, and the limit is 32"),
        (dict(swiglu_alpha=1.5), None, "alpha is 1.5, but silu takes limit"),
        ({}, with_deepep, "--all2all-backend is deepep_low_latency"),
        ({}, taken_by_aiter, "AITER has taken the weights"),
        ({}, stored_by("ModelOptMxFp8FusedMoE"), "no decoder for the weights of ModelOptMxFp8FusedMoE"),
        ({}, stored_by("AutoAWQMoEMethod"), "no decoder for the weights of AutoAWQMoEMethod"),
    ],
)
def test_left_to_upstream(config, options, change, reason, log, monkeypatch):
    monkeypatch.setattr(judging, "_upstream_has_kernel", lambda _: True)  # as on a GPU
    block = Block(config, **options)
    if change:
        change(block)
    assert on_plugin(block.adopted()) == [False]
    assert "0/1 layers on" in log[0] and "1/1 layers left to vLLM" in log[1] and reason in log[1]
    with pytest.raises(PluginError, match=f"no layer can use it: .*{reason}"):
        block.adopted(required=True)
