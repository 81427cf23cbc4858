"""What the machine and the options of `vllm serve` do to the answer."""

import json
from pathlib import Path

import pytest
from transformers import Qwen3Config

from tests.producers import PRODUCERS
from tests.tools.explain.asking import QWEN_EXPERTS, layer_of, served_with
from tests.tools.explain.checkpoints_of_2026 import CHECKPOINTS
from vllm_moe_plugin.plan.memory import likely_hit_rates
from vllm_moe_plugin.settings import RESIDENT

pytestmark = pytest.mark.xdist_group("explain")  # they share a child, and are in the order of their cards
GIB = 1 << 30
R1 = Path(__file__).parents[2] / "stored/deepseek-r1.json"
RADEON = "--device", "RX 7900 XTX", "--json"
STRIX_HALO = "--device", "Strix Halo", "--json"
MI300X = "--device", "MI300X", "--json"
WITH_ATTENTION = dict(ignore=["re:.*gate$", "lm_head"])
INT4 = PRODUCERS["CT W4A16"][1] | WITH_ATTENTION


def test_a_desktop_keeps_some_of_its_card_and_is_not_served_to_the_network(explain):
    report = explain(*RADEON, quantization_config=INT4)
    served = served_with(report)
    memory = report["memory"]
    assert (served.host, served.max_num_seqs) == ("127.0.0.1", 4)
    assert memory["usable_bytes"] == int(24 * GIB * served.gpu_memory_utilization)
    assert 22 * GIB < memory["usable_bytes"] <= 22.5 * GIB

    flags = "--gpu-memory-utilization", 1, "--max-num-seqs", 256
    crowded = explain(*RADEON, *flags, "--max-model-len", served.max_model_len, quantization_config=INT4)
    assert crowded["memory"]["usable_bytes"] == 24 * GIB and served_with(crowded).max_num_seqs == 256
    fp32_logits = 252 * 151936 * 4
    assert crowded["memory"]["working_bytes"] - memory["working_bytes"] >= fp32_logits


@pytest.mark.parametrize("producer", ["CT W4A16", "CT W4A16 asymmetric", "GPTQ symmetric", "AWQ"])
def test_four_bit_experts_are_counted_once(explain, producer):
    """vLLM gives their tables a second name. On this card it also shuffles the symmetric ones."""
    scheme = PRODUCERS[producer][1] | WITH_ATTENTION | dict(dynamic={"-:.*gate$": {}})
    report = explain(*RADEON, quantization_config=scheme, num_hidden_layers=2)
    assert layer_of(report)["path"] == "fast path"
    assert 4 < 16 * report["memory"]["expert_bytes"] / (QWEN_EXPERTS * 2 / 48) < 4.7


def test_an_fp8_cache_is_half_the_size(explain):
    flags = *RADEON, "--max-model-len", 32768
    wide = explain(*flags, num_hidden_layers=4)
    narrow = explain(*flags, "--kv-cache-dtype", "fp8", num_hidden_layers=4)
    saved = 32768 * 4 * 2 * 4 * 128  # tokens, layers, keys and values, heads, their size
    assert wide["memory"]["working_bytes"] - narrow["memory"]["working_bytes"] == pytest.approx(1.1 * saved)
    assert served_with(narrow).kv_cache_dtype == "fp8"


def test_each_sequence_of_a_hybrid_model_needs_a_block(cli, tmp_path):
    """vLLM refuses to start with fewer blocks than sequences."""
    folder = CHECKPOINTS["Qwen3.6-35B-A3B"].saved(tmp_path)
    memory = cli("explain", folder, *RADEON, "--max-num-seqs", 256)["memory"]
    block = 10 * 32 * 128 * 128 * 4  # layers in a group, heads, keys by values, bytes
    assert memory["working_bytes"] > 256 * block + 1.5 * GIB


def test_an_mtp_draft_is_one_more_layer(cli, tmp_path):
    folder = CHECKPOINTS["GLM-4.7-Flash"].saved(tmp_path)
    draft = dict(method="mtp", num_speculative_tokens=1)
    alone = cli("explain", folder, *RADEON)["memory"]
    report = cli("explain", folder, *RADEON, "--speculative-config", json.dumps(draft))
    memory = report["memory"]
    experts = 65 * 3 * 2048 * 1536 * 2  # with the shared one; its vocabulary tables are the target's
    assert alone["draft_bytes"] == 0 and experts < memory["draft_bytes"] < 1.1 * experts
    assert memory["resident_share"] < alone["resident_share"] - experts / memory["host_bytes"]
    assert served_with(report).speculative_config == draft


def test_a_whole_model_as_the_draft_and_a_draft_with_no_weights(explain, tmp_path, monkeypatch):
    sizes = dict(num_hidden_layers=28, hidden_size=1024, intermediate_size=3072, tie_word_embeddings=True)
    heads = dict(num_attention_heads=16, num_key_value_heads=8, max_position_embeddings=40960)
    Qwen3Config(architectures=["Qwen3ForCausalLM"], **sizes, **heads).save_pretrained(tmp_path / "0.6B")
    monkeypatch.chdir(tmp_path)

    def memory_with(**draft):
        flags = "--speculative-config", json.dumps(draft | dict(num_speculative_tokens=2))
        return explain(*RADEON, *flags, "--max-model-len", 4096, num_hidden_layers=2)["memory"]

    small = memory_with(method="draft_model", model="0.6B")
    ngram = memory_with(method="ngram", prompt_lookup_max=3)
    assert small["draft_bytes"] == pytest.approx(2 * 0.6e9, rel=0.02) and ngram["draft_bytes"] == 0
    its_cache = 4096 * 28 * 2 * 8 * 128 * 2
    assert small["working_bytes"] - ngram["working_bytes"] == pytest.approx(1.1 * its_cache, rel=0.01)


def test_a_smaller_pool_is_never_modelled_as_faster(explain):
    gpt_oss = dict(family="gpt_oss", quantization_config=dict(quant_method="mxfp4"))
    tight, roomy = (explain(*RADEON, "--host-memory", free, **gpt_oss)["memory"] for free in (56, 128))
    assert tight["resident_share"] < 0.1 < roomy["resident_share"]
    assert max(each["hit_rate"] for each in tight["modelled_tokens_per_second"]) < 0.2
    for way in ("copy", "cpu"):
        assert tight["modelled_tokens_per_second"][-1][way] < roomy["modelled_tokens_per_second"][-1][way]


@pytest.mark.parametrize(("share", "measured"), [(0.375, 0.623), (0.5, 0.755)])
def test_no_hit_rate_is_above_granites_on_prose(share, measured):
    assert measured - 0.02 < max(likely_hit_rates(share)) <= measured


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        (dict(rope_theta=None, rope_parameters=None), "rope_theta = null"),
        (dict(rope_parameters=dict(rope_type="default", rope_theta=None)), "rope_theta = null"),
        (dict(rope_parameters=dict(rope_type="default", rope_theta="1e6")), 'rope_theta = "1e6"'),
        (dict(head_dim="128"), 'head_dim = "128"'),
    ],
)
def test_the_value_that_vllm_fails_on_is_named(explain, changes, named):
    said = explain(*RADEON, status=2, num_hidden_layers=1, harmless=None, also_harmless="7", **changes)
    assert named in said and "harmless" not in said and "card" not in said


def test_shared_memory_is_never_offloaded_to(explain):
    report = explain(*STRIX_HALO, "--memory", 64)
    assert report["command"] is None and report["memory"]["modelled_tokens_per_second"] == []
    assert "does not fit" in report["answer"] and "memory is the host's" in report["answer"]
    assert report["memory"]["usable_bytes"] <= 54 * GIB


def test_shared_memory_takes_a_short_context_rather_than_none(explain):
    report = explain(*STRIX_HALO, "--memory", 79, num_key_value_heads=32)
    assert 0 < served_with(report).max_model_len < 8192 and RESIDENT not in report["command"]


def test_dense_matrices_that_vllm_has_no_kernel_for_are_named(explain):
    scheme = PRODUCERS["CT NVFP4 weight-only"][1]
    small = dict(num_hidden_layers=1)
    said = explain(*STRIX_HALO, status=2, quantization_config=scheme | WITH_ATTENTION, **small)
    assert "quantises dense matrices too, such as model.layers.0.self_attn.qkv_proj" in said
    only_experts = scheme | dict(ignore=[*WITH_ATTENTION["ignore"], "re:.*self_attn.*"])
    assert explain(*STRIX_HALO, quantization_config=only_experts, **small)["command"]


def test_a_share_that_serving_refuses_has_no_command(cli, monkeypatch):
    monkeypatch.setenv(RESIDENT, "0.0001")
    report = cli("explain", R1, *MI300X)
    assert (layer_of(report)["path"], report["command"]) == ("refused", None)
    assert "a token needs 8 in a layer; use at least 0.00054" in report["answer"]


@pytest.mark.parametrize("backend", ["mori_high_throughput", "deepep_low_latency"])
def test_another_all_to_all_leaves_the_layers_to_vllm(explain, backend):
    flags = "--dp", 2, "--ep", 2, "--aiter", "--all2all-backend", backend
    report = explain(*MI300X, *flags, num_hidden_layers=2)
    layer = layer_of(report)
    assert layer["path"] == "left to vLLM" and backend in layer["reason"]
    served = served_with(report)
    assert (served.all2all_backend, served.host, served.max_num_seqs) == (backend, None, None)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--kv-cache-dtype", "fp7"), "fp7"),
        (("--all2all-backend", "pigeon"), "allgather_reducescatter"),
        (("--speculative-config", '{"method": "guess", "num_speculative_tokens": 1}'), "guess"),
    ],
)
def test_a_bad_option(explain, flags, said):
    assert said in explain(*MI300X, *flags, status=2, num_hidden_layers=1)


def test_an_option_that_a_bare_shape_cannot_honour(cli):
    assert "--max-num-seqs needs a whole model" in cli("explain", "olmoe", "--max-num-seqs", 2, status=2)
