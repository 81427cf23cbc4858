"""What the loader cannot serve is refused before a weight is read, or is left to vllm-gguf-plugin."""

from unittest import mock

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.gguf import deepseek_v4
from tests.gguf.converter import convert
from tests.gguf.vocabularies import Vocabulary, save_byte_level
from tests.gguf_files import save_gguf, tiny
from tests.real_vllm import config_for, load
from vllm_moe_plugin.integrations.gguf.file import GgufFile, opened
from vllm_moe_plugin.integrations.gguf.loader import refusals
from vllm_moe_plugin.integrations.gguf.loader.weights import Weights
from vllm_moe_plugin.integrations.gguf.model.families import config_of
from vllm_moe_plugin.integrations.gguf.model.layout import Layout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            dict(enable_eplb=True, enable_expert_parallel=True, tensor_parallel_size=2),
            "is GGUF, whose experts EPLB cannot move; drop --enable-eplb",
        ),
        (dict(load_format="dummy"), "is GGUF, and --load-format is dummy"),
        (dict(quantization="fp8"), "is GGUF, and --quantization is fp8"),
    ],
)
def test_options_that_rule_gguf_out(options, message, path):
    save_gguf(tiny("qwen3_moe"), path)
    unread = mock.patch.multiple(GgufFile, stored=None, decoded=None, downloaded=None)
    with unread, pytest.raises(ValueError, match=message):
        config_for(path, **options)


def test_the_flags_for_vllm_gguf_plugin_still_pass(path):
    flags = dict(load_format="gguf", quantization="gguf", config_format="gguf", tokenizer=str(path))
    assert config_for(save_gguf(tiny("qwen3_moe"), path), **flags).load_config.load_format == "moe_gguf"


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek_v4")
    saved = deepseek_v4.save_original(folder / "original")
    converted = saved.converted(folder / "model.gguf")
    return converted, deepseek_v4.as_antirezs(converted, saved.twin, folder / "his.gguf", "IQ2XXS-w2Q2K")


def test_deepseek_v4_is_one_model_in_both_writers_files(v4):
    converters, his = (Layout(opened(each)) for each in v4)
    assert his.config == converters.config and his.config["num_hidden_layers"] == 5
    assert his.origins.keys() == converters.origins.keys() and not his.drafting


def test_deepseek_v4_is_refused_in_cpu_mode(v4):
    with pytest.raises(ValueError, match=r"is DeepSeek V4, and its attention .* not in CPU mode"):
        config_for(v4[1])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("swiglu_clamp_exp", [1.0, 1.0, 7.0, 1.0, 1.0], "vLLM has one positive limit for all experts"),
        ("swiglu_clamp_shexp", [7.0] * 5, "vLLM has one positive limit for all experts"),
        ("attention.compress_ratios", [0, 0, 4, 64, 4], "each layer needs 0, 4 or 128"),
        ("attention.compress_ratios", [0, 0, 4], "each layer needs 0, 4 or 128"),
        ("expert_gating_func", 2, "which the plugin cannot honour"),
    ],
)
def test_deepseek_v4_keys_that_vllm_cannot_follow(key, value, message, v4):
    file = opened(v4[0])
    file.values[f"deepseek4.{key}"] = value
    with pytest.raises(ValueError, match=f"{key} = .*{message}"):
        config_of(file)


def test_deepseek_v4_heads_of_another_size(v4):
    config = config_of(opened(v4[0])) | dict(head_dim=256)
    with mock.patch.object(refusals, "current_platform"):
        assert "256 wide with 64 rotary, where vLLM's kernels take 512" in refusals._missing_for_deepseek_v4(
            config
        )


def test_a_hash_table_with_an_id_past_the_experts(v4, path):
    name = "blk.1.ffn_gate_tid2eid.weight"
    data = bytearray(v4[1].read_bytes())
    data[opened(v4[1]).tensor(name).start] = deepseek_v4.EXPERTS
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"has {name} with ids outside its 8 experts"):
        Weights(Layout(opened(path)))._values(name)


def test_antirezs_mtp_file_is_no_model(path):
    writer = gguf.GGUFWriter(path, "deepseek4")
    writer.add_tensor("mtp.0.ffn_down_exps.weight", torch.ones(2, 32, 32).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    with pytest.raises(ValueError, match="holds only a draft's layers"):
        config_for(path)


def test_a_dense_file_is_vllm_gguf_plugins(tmp_path):
    size = save_byte_level(Vocabulary(), tmp_path)
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    twin = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=size, **sizes))
    twin.save_pretrained(tmp_path)
    path = convert(tmp_path, tmp_path / "M-Q8_0.gguf", "--outtype", "q8_0", splitting="llama-bpe")
    model, config = load(path)
    assert config.load_config.load_format == "gguf"
    assert type(model.model.layers[0].mlp.down_proj.quant_method).__name__ == "GGUFLinearMethod"
