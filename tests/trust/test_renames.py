"""Rename each attribute of vLLM's that the plugin reads: it may stop, but no output changes in silence."""

import contextlib
import random
import sys
from unittest import mock

import pytest
import torch
from vllm.model_executor.layers.fused_moe import (
    FusedMoEConfig,
    FusedMoEMethodBase,
    FusedMoEParallelConfig,
    RoutedExperts,
)
from vllm.model_executor.layers.fused_moe.expert_map_manager import ExpertMapManager
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.runner.shared_experts import SharedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP

from tests.producers import PRODUCERS
from tests.real_vllm import Block, config_for, on_plugin, step
from tests.rocm.layers import Checkpoint, Layer
from tests.samples import assert_close
from vllm_moe_plugin.integrations.vllm.startup import adopt
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.measure.compare import row_error, tolerance

KINDS = (
    *(FusedMoEConfig, FusedMoEParallelConfig, RoutedExperts, MoERunner, FusedMoERouter),
    *(FusedMoEMethodBase, ExpertMapManager, SharedExperts, LinearBase),
)
TABLES_OF_NAMES = ("__dict__", "_parameters", "_buffers")
TORCHS_OWN = frozenset(dir(torch.nn.Module()))


@contextlib.contextmanager
def watching(renamed=None):
    """Note what the plugin reads. To it alone, `renamed`, a class and a name, is under another name."""
    reads = set()

    def is_plugins(depth):
        return sys._getframe(depth + 1).f_globals["__name__"].startswith("vllm_moe_plugin")

    def spy_on(kind):
        def look_up(self, name):
            if not is_plugins(1):
                return object.__getattribute__(self, name)
            if (kind, name) == renamed:
                raise AttributeError(name)
            if name not in TORCHS_OWN:
                reads.add((kind, name))
            found = object.__getattribute__(self, name)
            if name in TABLES_OF_NAMES:
                reads.update(
                    (kind, key) for key in found if key.startswith(("w13_", "w2_")) or "block" in key
                )
                if renamed and renamed[0] is kind and renamed[1] in found:
                    return {f"{key}_2027" if key == renamed[1] else key: each for key, each in found.items()}
            return found

        def look_further(self, name):
            if (kind, name) == renamed and is_plugins(1):
                raise AttributeError(name)
            return torch.nn.Module.__getattr__(self, name)

        members = dict(__getattribute__=look_up)
        if issubclass(kind, torch.nn.Module):
            members["__getattr__"] = look_further
        return mock.patch.multiple(kind, **members)

    with contextlib.ExitStack() as stack:
        for kind in KINDS:
            stack.enter_context(spy_on(kind))
        yield reads


def served(block, config, run):
    with step(config):
        adopt(block, config)
        return run(), on_plugin(block)


def grouped_with_a_shared_expert(config):
    bias = torch.randn(8) / 2
    groups = dict(use_grouped_topk=True, num_expert_group=4, topk_group=2)
    with step(config):
        shared = DeepseekV2MLP(64, 32, "silu", reduce_results=False, prefix=f"shared.{random.random()}")
    options = dict(scoring_func="sigmoid", routed_scaling_factor=2.5, e_score_correction_bias=bias)
    block = Block(config, swiglu_limit=0.5, has_bias=True, shared_experts=shared, **groups, **options)
    x = block.tokens(9)
    biases = dict(gate_up_bias=block.layer.w13_bias, down_bias=block.layer.w2_bias)
    with step(config):
        routing = Routing(2, "sigmoid", True, 4, 2, 2.5)
        expected = block.expected(x, routing=routing, bias=bias, limit=0.5, **biases) + shared(x)
    return *served(block, config, lambda: block(x)), expected


def biased_with_weights_on_the_input(config):
    bias = torch.randn(8) / 2
    options = dict(scoring_func="sigmoid", renormalize=False, routed_scaling_factor=2.5)
    block = Block(config, top_k=1, e_score_correction_bias=bias, apply_router_weight_on_input=True, **options)
    x = block.tokens(9)
    expected = block.expected(
        x, routing=Routing(1, "sigmoid", False, scale=2.5), bias=bias, weight_on_input=True
    )
    return *served(block, config, lambda: block(x)), expected


def quantised(producer):
    def scenario(_):
        block = Checkpoint(*PRODUCERS[producer][1:]) if producer in PRODUCERS else Layer(producer)
        x, logits = block.batch_of(9)
        return *served(block, block.config, lambda: block.experts(x, logits)), block.expected(x, logits)

    return scenario


SCENARIOS = {
    "grouped": grouped_with_a_shared_expert,
    "biased": biased_with_weights_on_the_input,
    **{each: quantised(each) for each in ("block", "AWQ", "CT W4A16 asymmetric", "CT NVFP4", "Quark MXFP4")},
}


@pytest.mark.parametrize(
    "scenario",
    [each if each == "grouped" else pytest.param(each, marks=pytest.mark.slow) for each in SCENARIOS],
)
def test_no_output_changes_in_silence(scenario):
    config = config_for()
    with watching() as reads:
        out, is_ours, expected = SCENARIOS[scenario](config)
    assert is_ours == [True] and len(reads) > 50
    assert_close(out, expected)

    silent = []
    for renamed in sorted(reads, key=str):
        torch.manual_seed(0)
        try:
            with watching(renamed):
                out, _, expected = SCENARIOS[scenario](config)
        except Exception:
            continue  # start-up stops, at the latest in vLLM's profile run
        if row_error(out, expected) > tolerance(out.dtype):
            silent.append(renamed)
    assert silent == []
