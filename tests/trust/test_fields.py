"""vLLM has no option that the plugin has not seen, and one that it gains leaves the layer by name."""

import ast
import dataclasses
import inspect
from pathlib import Path

import pytest
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEParallelConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.router import router_factory
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tests.real_vllm import Block, config_for, on_plugin, step
from vllm_moe_plugin.integrations.vllm import judging, serving, upstream
from vllm_moe_plugin.integrations.vllm.upstream import fields

pytestmark = pytest.mark.seam
# Each reaches a field of the config, the experts, the router or the runner, or chooses one's class.
FACTORY = frozenset(
    """
    num_experts top_k hidden_size intermediate_size intermediate_pad params_dtype renormalize use_grouped_topk
    num_expert_group topk_group quant_config tp_size dp_size pcp_size prefix custom_routing_function router
    scoring_func routed_scaling_factor swiglu_limit swiglu_alpha swiglu_beta activation_situ_beta
    activation_situ_linear_beta qat_activation_key e_score_correction_bias apply_router_weight_on_input
    activation enable_eplb num_redundant_experts has_bias is_sequence_parallel reduce_results ckpt_names
    is_fused_checkpoint_transposed n_shared_experts fuse_shared_experts shared_expert_prefix
    router_logits_dtype gate shared_experts shared_expert_gate routed_input_transform routed_output_transform
    routed_scale_mode apply_routed_scale_to_output zero_expert_type hash_indices_table bias_vl
    image_sentinel_lo runner_cls runner_args routed_experts_cls moe_config_cls routed_experts_args
    skip_padding intermediate_size_unpadded
    """.split()  # noqa: SIM905
)
ROUTER_ARGUMENTS = {"GroupedTopKRouter": (2, 1), "AiterSharedRoutedFusedMoERouter": (1,)}


def test_the_config_the_factory_and_the_routers_have_no_new_field(config):
    for kind, known in ((FusedMoEConfig, fields.CONFIG), (FusedMoEParallelConfig, fields.PARALLEL_CONFIG)):
        assert {each.name for each in dataclasses.fields(kind)} <= known
    assert inspect.signature(FusedMoEFactory).parameters.keys() <= FACTORY
    for name, known in fields.ROUTERS.items():
        with step(config):
            router = getattr(router_factory, name)(2, 8, *ROUTER_ARGUMENTS.get(name, ()))
        assert fields.attribute_names(router) <= known
    block = Block(config)
    assert block.layer.unknown_options == block.experts.unknown_options == ()


def with_a_new_option(monkeypatch, kind, method):
    """As a later release might set it, in that method."""
    found = getattr(kind, method)

    def setting_it(self, *args, **kwargs):
        found(self, *args, **kwargs)
        self.new_option = 2

    monkeypatch.setattr(kind, method, setting_it)


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        (FusedMoEConfig, "__post_init__"),
        (RoutedExperts, "update_expert_map_info"),
        (MoERunner, "__init__"),
        (router_factory.FusedTopKRouter, "__init__"),
    ],
)
def test_a_new_option_leaves_the_layer_by_name(kind, method, monkeypatch, log):
    config = config_for()
    monkeypatch.setattr(judging, "_upstream_has_kernel", lambda _: True)  # as on a GPU
    with_a_new_option(monkeypatch, kind, method)
    assert on_plugin(Block(config).adopted()) == [False]
    assert f"does not know {kind.__name__}.new_option" in log[-1]


def test_a_new_tensor_leaves_the_layer_by_name(config, monkeypatch, log):
    monkeypatch.setattr(judging, "_upstream_has_kernel", lambda _: True)
    block = Block(config)
    block.layer.register_buffer("w2_rotation", block.tokens(8))
    assert on_plugin(block.adopted()) == [False] and "does not know the tensor w2_rotation" in log[-1]


def test_no_read_has_a_default():
    sources = [path for package in (upstream, serving) for path in Path(package.__file__).parent.glob("*.py")]
    calls = [
        (path.name, node)
        for path in sources
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr"
    ]
    assert calls and not [(name, node.lineno) for name, node in calls if len(node.args) > 2]
