"""Every family that uses transformers' experts interface equals the default, or is refused by name."""

import importlib
import inspect
from pathlib import Path

import pytest
import torch
import transformers

import vllm_moe_plugin
from tests.samples import assert_close
from vllm_moe_plugin.integrations import transformers as integration

pytestmark = pytest.mark.slow
FILES = {
    path.parent.name: path.stem
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    if "@use_experts_implementation" in path.read_text()
}
REFUSED = {
    "ergo": "ErgoExperts has an activation with weights",
    "inkling2": "Inkling2Experts has an activation that equals none",
    "inkling2_loop": "Inkling2LoopExperts has an activation that equals none",
    "muse_spark": "MuseSparkExperts normalises",
}
# Sizes that attention depends on stay as they are, so only a few layers of a narrow model are built.
SMALL = dict(vocab_size=256, vocab_size_per_layer_input=256, hidden_size_per_layer_input=8, num_layers=2)
SMALL |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 8)
SMALL |= dict.fromkeys(("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "zero_expert_num"), 2)
SMALL |= dict(n_group=1, topk_group=1, first_k_dense_replace=0, enable_moe_block=True, pad_token_id=0)
CHANGES = {
    "bailing_hybrid": dict(num_experts=64, num_local_experts=64),
    "deepseek_ocr2": dict(mlp_layer_types=["sparse"] * 4),
    "diffusion_gemma": dict(moe_intermediate_size=32),
    "dots1": dict(n_shared_experts=1),
    "glm4v_moe": dict(head_dim=128),
    "hunyuan_v1_moe": dict(head_dim=32),
    "kolibri1_1": dict(index_layers=[]),
    "lfm2_moe": dict(layer_types=["full_attention"] * 4),
    "qwen3_omni_moe": dict(head_dim=128),
    "qwen4_exp": dict(layer_types=["linear_attention"] * 4),
    "step3p7": dict(sliding_window=8),
    "zaya": dict(num_experts_per_tok=1),
}


def text_model_of(family):
    module = importlib.import_module(f"transformers.models.{family}.{FILES[family]}")
    own = [
        each for each in vars(module).values() if inspect.isclass(each) and each.__module__ == module.__name__
    ]
    for ending in ("ForCausalLM", "TextModel", "ForTokenClassification"):
        if found := [each for each in own if each.__name__.endswith(ending)]:
            return found[0]


def tiny(family):
    kind = text_model_of(family)
    default = kind.config_class().get_text_config()
    given = default.to_dict()
    layers, heads = given.get("num_hidden_layers"), given["num_attention_heads"]
    changes = {key: value for key, value in SMALL.items() if key in given}
    for key, value in given.items():
        if key.endswith(("intermediate_size", "ffn_hidden_size", "intermediate_size_mlp")):
            changes[key] = [32] * len(value) if isinstance(value, list) else 32
        elif isinstance(value, list) and len(value) == layers:
            changes[key] = value[:4]
    if given.get("per_layer_config"):
        changes["per_layer_config"] = {
            key: each for key, each in given["per_layer_config"].items() if int(key) < 4
        }
    changes |= dict(
        hidden_size=8 * heads if given.get("head_dim") else given["hidden_size"], num_hidden_layers=4
    )
    model = (
        kind(type(default)(**given | changes | CHANGES.get(family, {}))).float().eval().requires_grad_(False)
    )
    for name, tensor in model.named_parameters():
        if "experts" in name:
            tensor.normal_(std=0.3)
    return model


@pytest.mark.parametrize("family", FILES)
def test_family(family, monkeypatch):
    vllm_moe_plugin.register_transformers()
    model, tokens, calls, run = tiny(family), torch.tensor([[5, 17, 99, 3, 42]]), [], integration.run_experts
    monkeypatch.setattr(integration, "run_experts", lambda *given: calls.append(1) or run(*given))
    expected = model(tokens, use_cache=False)[0]
    model.set_experts_implementation("vllm_moe")
    if family in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[family]):
            model(tokens, use_cache=False)
    else:
        assert_close(model(tokens, use_cache=False)[0][0], expected[0])
        assert calls
