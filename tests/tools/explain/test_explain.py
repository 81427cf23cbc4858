"""Will it act on my model, and does the model fit?"""

from pathlib import Path

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.producers import PRODUCERS
from tests.tools.explain.asking import QWEN_EXPERTS, QWEN_OTHERS, layer_of

pytestmark = pytest.mark.xdist_group("explain")  # they share a child, and are in the order of their cards
R1 = Path(__file__).parents[2] / "stored/deepseek-r1.json"
GIB = 1 << 30
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
AWQ = PRODUCERS["AWQ"][1]


def test_r1_on_eight_mi300x(cli):
    report = cli("explain", R1, "--device", "gfx942", "--tp", 8, "--json")
    layer = layer_of(report)
    assert (layer["count"], layer["path"], layer["backend"]) == (58, "fast path", "triton")
    assert layer["router"] == "sigmoid top-8, from 4 of 8 groups, selection bias, renormalised"
    assert layer["experts"] == "256 on this rank, hidden size 7168, width 256, silu"
    assert layer["format"] == "fp8_block128 (e4m3fnuz) weights, bf16 activations"
    assert layer["by vLLM"] == "shared experts, output scale 2.5"
    first, *_, last = layer["kernels"]
    assert (first["kernel"], first["source"]) == ("triton vector, whole block", "default")
    assert last["kernel"] == "triton grouped, FP8 activations"
    words = report["command"].split()
    served = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words[3:])
    assert words[:2] == ["vllm", "serve"] and served.tensor_parallel_size == 8
    assert served.max_model_len == report["memory"]["context_tokens"]


@pytest.mark.parametrize("flags", [("--dp", 8), ("--dp", 8, "--ep", 8)])
def test_data_parallelism_divides_only_the_experts(cli, flags):
    memory = cli("explain", R1, "--device", "gfx942", *flags, "--json")["memory"]
    assert memory["expert_bytes"] == pytest.approx(58 * 256 * 3 * 7168 * 2048 / 8, rel=0.03)
    # 17.1 billion, of which the two vocabulary tables stay in 16 bits.
    assert memory["other_weight_bytes"] == pytest.approx(17.1e9 + 2 * 129280 * 7168, rel=0.03)


def test_attention_that_needs_a_card_is_counted(explain):
    memory = explain("--device", "MI300X", "--json", family="glm_moe_dsa")["memory"]
    assert memory["other_weight_bytes"] == pytest.approx(35.6 * GIB, rel=0.01)


def test_deepseek_v4(explain):
    stored = dict(expert_dtype="fp4", quantization_config=FP8 | dict(scale_fmt="ue8m0"))
    found = explain("--device", "MI300X", "--json", family="deepseek_v4", **stored)["layers"]
    assert {(each["path"], each["format"]) for each in found} == {
        ("fast path", "mxfp4 weights, bf16 activations")
    }


@pytest.mark.parametrize(
    ("scheme", "plain"),
    [
        (FP8 | dict(ignored_layers=["model.layers.1.mlp.experts"]), 1),
        (PRODUCERS["GPTQ symmetric"][1] | dict(dynamic={r"-:.*layers\.[01]\..*": {}}), 2),
        (PRODUCERS["CT W4A16"][1] | dict(ignore=["re:.*gate$", r"re:.*\.3\.mlp.*"]), 1),
    ],
)
def test_layers_that_a_checkpoint_leaves_unquantised(explain, scheme, plain):
    found = explain("--device", "MI300X", "--json", quantization_config=scheme, num_hidden_layers=4)["layers"]
    assert {each["format"].startswith("bf16"): each["count"] for each in found} == {
        True: plain,
        False: 4 - plain,
    }


def test_it_says_when_activations_stay_wider_and_when_aiter_competes(explain):
    nvfp4 = PRODUCERS["CT NVFP4"][1] | dict(ignore=["re:.*self_attn.*", "re:.*gate$", "lm_head"])
    assert "rounds them to FP4; the plugin keeps bf16" in explain(
        "--device", "MI300X", quantization_config=nvfp4
    )
    shuffled = layer_of(explain("--device", "MI300X", "--aiter", "--json"))
    assert shuffled["format"].startswith("aiter_bf16") and shuffled["rival"].startswith("AITER")


def test_a_layer_that_is_left_still_has_its_memory(explain, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "off")
    report = explain("--device", "MI300X", "--json")
    assert layer_of(report)["path"] == "left to vLLM" and report["memory"]["fits"]


@pytest.mark.parametrize(
    ("flags", "changes", "said"),
    [
        (("--tp", 3), {}, "attention heads (32) must be divisible"),
        (("--tp", 8), dict(quantization_config=FP8, moe_intermediate_size=640), "not divisible"),
        (("--max-model-len", 10**6), {}, "max_position_embeddings=40960"),
        ((), dict(num_local_experts=4, num_experts=4), "chooses 8 experts for a token, of 4"),
        ((), dict(quantization_config=FP8 | dict(weight_block_size=[128])), "block size"),
        ((), dict(quantization_config=dict(quant_method="hqq")), "hqq"),
        ((), dict(hidden_size="2048"), "hidden_size"),
        (
            (),
            dict(model_type="llama", architectures=["LlamaForCausalLM"], num_experts=0, num_local_experts=0),
            "is dense",
        ),
    ],
)
def test_what_serving_would_refuse(explain, flags, changes, said):
    assert said in explain("--device", "MI300X", *flags, status=2, **changes)


def test_a_files_text_stays_text(explain):
    said = explain("--device", "MI300X", status=2, quantization_config=dict(quant_method="\x1b[2J"))
    assert "\x1b" not in said and r"\x1b[2j" in said.lower()


def test_a_model_that_does_not_fit(explain, monkeypatch):
    radeon = "--device", "rx 7900 xtx"
    found = explain(*radeon, "--max-model-len", 4096, "--json")
    memory = found["memory"]
    assert (layer_of(found)["path"], memory["host_bytes"]) == ("fast path, offloaded", QWEN_EXPERTS)
    assert not memory["fits"]
    assert memory["other_weight_bytes"] == pytest.approx(QWEN_OTHERS, rel=0.01)
    room = memory["usable_bytes"] - QWEN_OTHERS - memory["working_bytes"]
    assert memory["resident_share"] == pytest.approx(room / QWEN_EXPERTS - 2 / 48, abs=0.002)
    longer = explain(*radeon, "--max-model-len", 8192, "--json")["memory"]
    cache = 4096 * 48 * 2 * 4 * 128 * 2  # tokens, layers, keys and values, heads, their size, bytes
    assert longer["working_bytes"] - memory["working_bytes"] == pytest.approx(1.1 * cache, rel=0.01)
    said = explain(*radeon)
    answer, _, command, *_ = said.splitlines()
    assert "offloaded, and 8,192 tokens of context. They take 54.0 GiB of host memory" in answer
    assert command.startswith("VLLM_MOE_PLUGIN_RESIDENT=auto vllm serve")
    assert "does not fit" not in said and "BLOCK_M" not in said
    assert "BLOCK_M" in explain(*radeon, "--tokens", 1)
    assert layer_of(explain(*radeon, "--ep", 4, "--json"))["path"] == "fast path"
    for share, path in {
        "auto": "fast path, offloaded",
        "20%": "fast path, offloaded",
        "0.5": "does not fit",
    }.items():
        monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", share)
        assert layer_of(explain(*radeon, "--json"))["path"] == path


def test_the_longest_context_is_the_last_that_fits(explain):
    card = "--device", "gfx1100", "--memory", 68, "--json"
    longest = explain(*card)["memory"]["longest_context"]
    assert 1024 < longest < 40960
    assert [explain(*card, "--max-model-len", longest + more)["memory"]["fits"] for more in (0, 1024)] == [
        True,
        False,
    ]


def test_offloaded_gpt_oss_is_not_padded(explain):
    report = explain(
        "--device", "gfx1100", "--json", family="gpt_oss", quantization_config=dict(quant_method="mxfp4")
    )
    assert report["memory"]["host_bytes"] == pytest.approx(56.7 * GIB, rel=0.005)
    assert layer_of(report)["path"] == "fast path, offloaded" and report["command"]


@pytest.mark.parametrize(
    ("name", "target", "gib"),
    [
        ("AMD Instinct mi325x", "gfx942", 256),
        ("Radeon RX 7900 XT", "gfx1100", 20),
        ("RX 7800 XT", "gfx1101", 16),
        ("gfx1101", "gfx1101", 16),
        ("gfx1153", "gfx1153", 0),
        ("Gaudi 3", "gaudi3", 128),
        ("GFX950", "gfx950", 288),
    ],
)
def test_a_card_by_its_name(name, target, gib):
    from vllm_moe_plugin.runners import platform_named

    assert (platform_named(name).profile.name, platform_named(name).card_bytes) == (target, gib << 30)


def test_r1_on_eight_gaudi_3(cli):
    layer = layer_of(cli("explain", R1, "--device", "gaudi3", "--ep", 8, "--tokens", 1, 512, "--json"))
    assert (layer["backend"], layer["experts"]) == (
        "hpu",
        "32 on this rank, hidden size 7168, width 2048, silu",
    )
    assert [each["kernel"] for each in layer["kernels"]] == ["hpu fp8_fused_weights_dynamic"] * 2


def test_what_gaudi_would_refuse(explain, monkeypatch):
    report = explain("--device", "gaudi3", "--json", quantization_config=PRODUCERS["Quark int8"][1])
    assert (layer_of(report)["path"], report["command"]) == ("refused", None)
    monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", "0.5")
    assert "cannot read host memory" in explain("--device", "gaudi3", status=2)


def test_a_size_that_is_unknown_is_said_to_be(explain, cli):
    assert "is not known, since a size is not; pass --memory" in explain("--device", "cpu")
    said = cli("explain", "qwen3-30b-a3b", "--device", "gfx942")
    assert "one layer of this shape" in said and "vllm serve" not in said


def test_gaudi_widens_gpt_oss_unless_told_and_inc_makes_fp8(cli, tmp_path, monkeypatch):
    from transformers import GptOssConfig

    options = dict(architectures=["GptOssForCausalLM"], quantization_config=dict(quant_method="mxfp4"))
    GptOssConfig(num_hidden_layers=2, **options).save_pretrained(tmp_path)
    report = cli("explain", tmp_path, "--device", "gaudi3", "--json")
    assert report["memory"]["expert_bytes"] == pytest.approx(2 * 128 * 3 * 2880 * 2880 * 2, rel=0.15)
    assert "fp8_fused_weights" in cli(
        "explain", "deepseek-v3-tp8", "--device", "gaudi3", "--inc", "--tokens", 1
    )
    assert "name a Gaudi" in cli("explain", "deepseek-v3-tp8", "--device", "gfx942", "--inc", status=2)
