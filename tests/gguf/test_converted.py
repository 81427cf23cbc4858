"""What llama.cpp's converter writes loads as the original's safetensors do. None of this needs a build."""

import functools
import re

import pytest
import torch

from tests import llama_cpp
from tests.gguf.converter import Refused
from tests.gguf.loaded import assert_same_weights, weights_of
from tests.gguf.originals import ORIGINALS, save_original
from tests.real_vllm import config_for, load
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model.families import FAMILIES, config_of

FUSES_EXPERTS = ("qwen3-next", "qwen3.5", "gemma-4")  # the converter fails on the others
IN_PARTS = ("--split-max-tensors", "12", "--no-tensor-first-split")
ROUNDING = {"f32": 0.0, "f16": 0.001, "bf16": 0.004, "q8_0": 0.01}

# Every option of the converter, by where it is tested or why it need not be.
CHANGE_THE_LAYOUT = {
    *("--outtype", "--fuse-qkv", "--fuse-gate-up-exps", "--mistral-format"),
    *("--split-max-tensors", "--split-max-size", "--no-tensor-first-split"),
    *("--mtp", "--no-nextn"),  # test_drafts.py
    "--fp8-as-q8",
}
GIVE_NO_MODEL = {"--bigendian", "--vocab-only", "--mmproj", "--dspark", "--ple-only"}
CHANGE_NO_TENSOR = {
    *("--outfile", "--model-name", "--metadata", "--remote", "--verbose", "--dry-run", "--no-lazy"),
    *("--use-temp-file", "--print-supported-models", "--disable-mistral-community-chat-template"),
}
ARE_FOR_OTHER_MODELS = {"--no-ple", "--sentence-transformers-dense-modules", "--target-model-dir"}


def fusing(name):
    return ("--fuse-qkv", "--fuse-gate-up-exps") if name in FUSES_EXPERTS else ("--fuse-qkv",)


def load_original(name, saved, **options):
    # vLLM's class for GLM-4.7-Flash has no attention for CPU mode. The model is a DeepSeek V3.
    as_deepseek = dict(
        architectures=["DeepseekV3ForCausalLM"], topk_method="noaux_tc", scoring_func="sigmoid"
    )
    return load(saved.folder, hf_overrides=as_deepseek if name == "glm-4.7-flash" else {}, **options)


@pytest.fixture(scope="module")
def expected(original):
    return functools.cache(lambda name: weights_of(load_original(name, original(name))[0]))


def test_every_option_of_the_converter_is_known():
    source = llama_cpp.source("convert_hf_to_gguf.py").read_text()
    options = set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', source))
    assert options == CHANGE_THE_LAYOUT | GIVE_NO_MODEL | CHANGE_NO_TENSOR | ARE_FOR_OTHER_MODELS


@pytest.mark.slow
def test_every_architecture_has_an_original(original, tmp_path):
    written = {opened(original(name).converted(tmp_path / f"{name}.gguf")).architecture for name in ORIGINALS}
    assert written | {"deepseek4"} == FAMILIES.keys()  # which has test_deepseek_v4.py


@pytest.mark.parametrize("name", ORIGINALS)
def test_a_file_with_every_option_at_once(name, original, expected, path):
    first_part = original(name).converted(path, *fusing(name), *IN_PARTS, "--outtype", "q8_0")
    model, _ = load(first_part)
    assert any(hasattr(each, "packed_0") for each in model.modules())
    assert_same_weights(weights_of(model), expected(name), ROUNDING["q8_0"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ORIGINALS)
@pytest.mark.parametrize(
    "options",
    [
        *(("--outtype", each) for each in ROUNDING),
        ("--fuse-qkv",),
        ("--fuse-gate-up-exps",),
        ("--split-max-size", "200K"),
    ],
    ids=" ".join,
)
def test_a_file_with_each_option_alone(name, options, original, expected, path):
    if options == ("--fuse-gate-up-exps",) and name not in FUSES_EXPERTS:
        with pytest.raises(Refused, match="FFN_GATE_UP_EXP"):
            original(name).converted(path, *options)
        return
    model, _ = load(original(name).converted(path, *options))
    assert_same_weights(weights_of(model), expected(name), ROUNDING.get(options[-1], 0.0))


def test_the_comparison_sees_swapped_rows(expected):
    spoiled = dict(expected("olmoe"))
    name = "model.layers.1.self_attn.qkv_proj.weight"
    spoiled[name] = spoiled[name][[1, 0, *range(2, len(spoiled[name]))]]
    with pytest.raises(AssertionError, match=name):
        assert_same_weights(spoiled, expected("olmoe"), ROUNDING["q8_0"])


@pytest.mark.parametrize("name", ["qwen3-next", "qwen3.5"])
def test_the_header_lists_the_linear_layers(name, original, path):
    file = opened(original(name).converted(path))
    assert file.option("attention.recurrent_layers") == [True, False, True, False]  # the last is the draft
    assert config_of(file)["layer_types"] == original(name).twin.config.layer_types


@pytest.mark.seam
def test_mistral_large_3_has_no_gain_on_its_scores(original, path):
    """With YaRN's gain, the scale would be 1.845 times this."""
    model, config = load(original("mistral-large-3").converted(path))
    attention = model.model.layers[0].self_attn
    assert attention.scaling == pytest.approx(32**-0.5)
    assert attention.rotary_emb.cos_sin_cache.abs().max() == pytest.approx(1)
    assert config.model_config.hf_config.llama_4_scaling == dict(
        beta=0.1, original_max_position_embeddings=32
    )


@pytest.mark.seam
def test_kimi_k2_keeps_its_rope_and_its_routing(original, path):
    ours, _ = load(original("kimi-k2").converted(path))
    theirs, _ = load_original("kimi-k2", original("kimi-k2"))
    attention, expected = (each.model.layers[1].self_attn for each in (ours, theirs))
    assert attention.scaling == pytest.approx(expected.scaling)
    torch.testing.assert_close(attention.rotary_emb.cos_sin_cache, expected.rotary_emb.cos_sin_cache)
    config = ours.config
    assert config.model_type == theirs.config.model_type == "kimi_k2"
    assert (config.scoring_func, config.n_group, config.routed_scaling_factor) == ("sigmoid", 1, 2.827)


@pytest.mark.parametrize(
    ("option", "message"),
    [("--bigendian", "is big-endian"), ("--vocab-only", "has no tensor token_embd.weight")],
)
def test_a_file_that_is_no_model_for_this_machine(option, message, original, path):
    with pytest.raises(ValueError, match=message):
        config_for(original("olmoe").converted(path, option))


@pytest.mark.slow
def test_ternary_experts_are_refused(tmp_path, path):
    saved = save_original("olmoe", tmp_path / "original", hidden_size=256, intermediate_size=256)
    with pytest.raises(ValueError, match=r"exps\.weight in TQ2_0; use a file whose experts are in"):
        config_for(saved.converted(path, "--outtype", "tq2_0"))


@pytest.mark.slow
def test_fp8_stored_as_q8_0(tmp_path, path):
    from tests.gguf.converter import convert
    from tests.quantised import save_fp8

    saved = save_original("olmoe", tmp_path / "original", hidden_size=256, intermediate_size=128)
    twin = save_fp8(saved.twin, saved.folder)
    model, _ = load(convert(saved.folder, path, "--fp8-as-q8", splitting="olmo"))
    assert opened(path).expert_types(0) == ["Q8_0"] * 3
    found = weights_of(model)["model.layers.1.mlp.experts.routed_experts.w2_weight"]
    expected = twin.model.layers[1].mlp.experts.down_proj
    assert (found - expected).norm() <= ROUNDING["q8_0"] * expected.norm()
