"""Each named family, loaded by vLLM, gives transformers' MoE block output with the plugin on every layer."""

import pytest
import torch

from tests.families import FAMILIES, build
from tests.real_vllm import load, on_plugin, step
from tests.samples import assert_close

# Families that the plugin was not written for. No code asks for a model's name.
UNLISTED = {
    "minimax_m2": dict(
        num_local_experts=6, head_dim=32, rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True
    ),
    "dots1": dict(FAMILIES["glm4_moe"], topk_method="noaux_tc", scoring_func="sigmoid"),
}


def blocks_of(model):
    return [module for module in model.modules() if "experts" in module._modules]


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("family", [*FAMILIES, *UNLISTED])
def test_blocks_match_transformers(family, backend, tmp_path, monkeypatch, log):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", backend)
    theirs = build(family, **UNLISTED.get(family, {}))
    theirs.save_pretrained(tmp_path)
    ours, config = load(tmp_path)
    assert on_plugin(ours) == [True, True], log
    assert log[:2] == [
        "moe plugin: 2/2 layers equal the checkpoint",
        f"moe plugin: 2/2 layers on {backend} (cpu)",
    ]
    for block, twin in zip(blocks_of(ours), blocks_of(theirs), strict=True):
        x = torch.randn(1, 9, 64)
        with step(config):
            out = block(x.clone() if type(block).__module__.startswith("transformers") else x[0].clone())
        expected = twin(x)
        out, expected = (each[0] if isinstance(each, tuple) else each for each in (out, expected))
        assert_close(out.reshape(9, 64), expected.reshape(9, 64))
