"""The reference is held to transformers' own MoE blocks."""

import importlib

import pytest
import torch

from tests.samples import assert_close
from vllm_moe_plugin.ops import Experts, Routing, route, run_experts

SIZES = dict(hidden_size=48, intermediate_size=24, moe_intermediate_size=24, num_experts_per_tok=3)
GROUPS = dict(n_routed_experts=12, n_group=4, topk_group=2, routed_scaling_factor=2.5, n_shared_experts=1)


def block(module, config, kind, seed, **options):
    classes = importlib.import_module(f"transformers.models.{module}.modeling_{module}")
    torch.manual_seed(seed)
    built = getattr(classes, kind)(getattr(classes, config)(**SIZES, **options))
    for tensor in built.state_dict().values():
        tensor.normal_(std=0.3)
    return built.eval().requires_grad_(False), torch.randn(2, 9, 48)


def reference(x, experts, logits, routing, bias=None):
    return run_experts(x, experts, *route(logits, routing, bias, "reference"), "reference")


def table(built):
    return Experts(built.experts.gate_up_proj, built.experts.down_proj)


@pytest.mark.parametrize("seed", range(3))
class TestBlocks:
    def test_mixtral(self, seed):
        built, x = block("mixtral", "MixtralConfig", "MixtralSparseMoeBlock", seed)
        assert_close(reference(x, table(built), x @ built.gate.weight.T, Routing(3)), built(x))

    def test_olmoe(self, seed):
        built, x = block("olmoe", "OlmoeConfig", "OlmoeSparseMoeBlock", seed, num_experts=13)
        routing = Routing(3, renormalize=False)
        assert_close(reference(x, table(built), x @ built.gate.weight.T, routing), built(x))

    def test_deepseek_v2(self, seed):
        options = dict(GROUPS, topk_method="group_limited_greedy", num_attention_heads=4)
        built, x = block("deepseek_v2", "DeepseekV2Config", "DeepseekV2Moe", seed, **options)
        routed = reference(x, table(built), x @ built.gate.weight.T, Routing(3, "softmax", False, 4, 2, 2.5))
        assert_close(routed + built.shared_experts(x), built(x))

    def test_deepseek_v3(self, seed):
        built, x = block("deepseek_v3", "DeepseekV3Config", "DeepseekV3MoE", seed, **GROUPS)
        routing, bias = Routing(3, "sigmoid", True, 4, 2, 2.5), built.gate.e_score_correction_bias
        routed = reference(x, table(built), x @ built.gate.weight.T, routing, bias)
        assert_close(routed + built.shared_experts(x), built(x))

    def test_gpt_oss(self, seed):
        built, x = block("gpt_oss", "GptOssConfig", "GptOssMLP", seed, num_local_experts=6)
        theirs, x = built.experts, 3 * x
        biases = dict(gate_up_bias=theirs.gate_up_proj_bias, down_bias=theirs.down_proj_bias)
        experts = Experts(
            theirs.gate_up_proj.mT, theirs.down_proj.mT, "swigluoai", interleaved=True, **biases
        )
        logits = x @ built.router.weight.T + built.router.bias
        assert_close(reference(x, experts, logits, Routing(3)), built(x)[0])

    def test_llama4(self, seed):
        built, x = block("llama4", "Llama4TextConfig", "Llama4TextMoe", seed, num_local_experts=6)
        experts = Experts(built.experts.gate_up_proj.mT, built.experts.down_proj.mT, weight_on_input=True)
        routed = reference(x, experts, x @ built.router.weight.T, Routing(3, "sigmoid", False))
        assert_close(routed + built.shared_expert(x), built(x)[0].reshape(x.shape))


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_scores_so_small_that_the_divisors_floor_counts(backend):
    built, x = block("deepseek_v3", "DeepseekV3Config", "DeepseekV3MoE", 0, **GROUPS)
    x = x[0] / 4
    x[:, 0] = 1
    built.gate.weight[:, 0] = -46  # a sigmoid of about 1e-20
    bias = built.gate.e_score_correction_bias
    _, expected, expected_ids = built.gate(x)
    weights, ids = route(x @ built.gate.weight.T, Routing(3, "sigmoid", True, 4, 2, 2.5), bias, backend)
    assert torch.equal(ids.sort().values, expected_ids.int().sort().values) and expected.sum(1).max() < 2.4
    assert_close(weights.gather(1, ids.argsort()), expected.gather(1, expected_ids.argsort()))
