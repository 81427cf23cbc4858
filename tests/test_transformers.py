"""experts_implementation="vllm_moe"."""

import subprocess
import sys

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

import vllm_moe_plugin
from tests.families import PROMPTS, build
from tests.samples import assert_close
from vllm_moe_plugin.integrations import transformers as integration

TOKENS = torch.tensor(PROMPTS[:1])


@pytest.fixture(autouse=True)
def registered():
    vllm_moe_plugin.register_transformers()


def ours(family, **changes):
    (model := build(family, **changes)).set_experts_implementation("vllm_moe")
    return model


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_from_pretrained_in_place_and_compiled(family, tmp_path, monkeypatch):
    (twin := build(family)).save_pretrained(tmp_path)
    model, seen, run = (
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="vllm_moe"),
        [],
        integration.run_experts,
    )
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert_close(compiled(TOKENS, use_cache=False).logits[0], twin(TOKENS).logits[0])
        monkeypatch.setattr(integration, "run_experts", lambda *given: seen.append(given[1]) or run(*given))
        for _ in range(2):
            assert_close(model(TOKENS).logits[0], twin(TOKENS).logits[0])
            for each in (model, twin):
                each.model.layers[0].mlp.experts.down_proj.neg_()
    assert seen[-1].down.data_ptr() == model.model.layers[1].mlp.experts.down_proj.data_ptr()


def test_moved_weights_are_freed():
    (model := ours("mixtral"))(TOKENS)
    old = StorageWeakRef(model.model.layers[0].mlp.experts.down_proj.untyped_storage())
    model.to(torch.float16)
    assert old.expired()


def test_fp8_experts_are_refused_by_name():
    from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS

    with pytest.raises(ValueError, match=r"Linear holds FP8 weights.*grouped_mm"):
        ALL_FP8_EXPERTS_FUNCTIONS.get_interface("vllm_moe", None)(torch.nn.Linear(1, 1))
    ours("mixtral")(TOKENS)


def test_gradients_are_refused():
    with pytest.raises(ValueError, match=r"MixtralExperts needs gradients.*no_grad"):
        ours("mixtral").requires_grad_()(TOKENS)


@pytest.mark.parametrize(
    "gate",
    [
        lambda both: torch.nn.functional.mish(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1],
        lambda both: torch.nn.functional.silu(both.chunk(2, -1)[1]) * both.chunk(2, -1)[0],
        lambda both: torch.nn.functional.silu(both[..., ::2]) * both[..., 1::2],
        lambda both: torch.nn.functional.silu(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1].clamp(max=300),
    ],
    ids=["another function", "up first", "interleaved", "a distant clamp"],
)
def test_an_unproven_activation_is_refused(gate):
    (model := ours("mixtral")).model.layers[1].mlp.experts._apply_gate = gate
    with pytest.raises(ValueError, match="MixtralExperts has an activation that equals none"):
        model(TOKENS)


def test_other_ranks_ids_contribute_nothing():
    module = ours("mixtral").model.layers[0].mlp.experts
    x, ids, weights = torch.randn(2, 64), torch.tensor([[1, 4], [4, 3]]), torch.rand(2, 2)
    expected = build("mixtral").model.layers[0].mlp.experts(x, ids % 4, weights * (ids < 4))
    module._is_expert_parallel = True
    assert_close(module(x, ids, weights), expected)


@pytest.mark.slow
def test_it_needs_no_vllm():
    code = (
        "import sys; sys.modules.update(vllm=None); import vllm_moe_plugin; "
        "vllm_moe_plugin.register_transformers(); from tests.test_transformers import *; "
        "ours('olmoe')(TOKENS)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
