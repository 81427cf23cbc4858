"""It takes the names that `vllm serve` takes, and chooses the parsers by the chat template."""

import json
import os
import subprocess
import sys

import pytest

from tests.gguf.hub import REPOSITORY, serving
from tests.gguf_files import save_gguf, tiny
from tests.tools.explain.asking import layer_of, served_with
from vllm_moe_plugin.tools.config import located

pytestmark = pytest.mark.xdist_group("explain")
RADEON = "--device", "RX 7900 XTX", "--json"
CALLS = "{% if tools %}<tool_call>{% endif %}"
THINKS = CALLS + "{% if add_generation_prompt %}<think>{% endif %}"


def save_two_types(folder, **sizes):
    def add_template(writer):
        writer.add_chat_template(THINKS)

    for kind in ("Q4_0", "Q8_0"):
        save_gguf(
            tiny("qwen3_moe", **sizes), folder / f"Tiny-{kind}.gguf", {"_exps": kind}, extra=add_template
        )


def test_a_folder_and_a_type(cli, tmp_path, monkeypatch):
    (tmp_path / "my models").mkdir()
    save_two_types(tmp_path / "my models")
    monkeypatch.chdir(tmp_path)
    report = cli("explain", "my models:Q8_0", *RADEON)
    served = served_with(report)
    assert layer_of(report)["format"].startswith("Q8_0") and served.model_tag == "my models:Q8_0"
    assert (served.tool_call_parser, served.reasoning_parser) == ("hermes", "qwen3")
    assert layer_of(cli("explain", "my models", *RADEON))["format"].startswith("Q")
    assert "Tiny-Q4_0.gguf" in cli("explain", "my models:Q5_K_M", *RADEON, status=2)


@pytest.mark.parametrize(
    "name",
    [
        f"{REPOSITORY}:Q8_0",
        pytest.param(f"{REPOSITORY}/Tiny-Q8_0.gguf", marks=pytest.mark.slow),
        pytest.param(REPOSITORY, marks=pytest.mark.slow),
    ],
)
def test_only_the_header_of_a_file_on_the_hub_is_read(tmp_path, name):
    with serving(tmp_path / "repository") as hub:
        save_two_types(hub.folder, moe_intermediate_size=4096)
        environment = dict(HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path / "hf"), HF_HUB_DISABLE_TELEMETRY="1")
        command = [sys.executable, "-m", "vllm_moe_plugin", "explain", name, *RADEON]
        report = json.loads(subprocess.check_output(command, env=os.environ | environment))
        ((file, sent),) = hub.sent.items()
        assert sent < (hub.folder / file).stat().st_size / 4
    assert report["memory"]["fits"] and served_with(report).model_tag == name
    assert layer_of(report)["format"].split()[0] in file
    assert not list((tmp_path / "hf").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("file", "content", "expected"),
    [
        ("chat_template.jinja", THINKS, ("hermes", "qwen3")),
        ("tokenizer_config.json", json.dumps(dict(chat_template=CALLS)), ("hermes", "")),
        (
            "tokenizer_config.json",
            json.dumps(dict(chat_template=[dict(name="tool_use", template="<function=")])),
            ("qwen3_coder", ""),
        ),
        ("tokenizer_config.json", "{}", (None, "")),
    ],
    ids=["thinks", "instruct", "named templates", "no template"],
)
def test_the_parsers_follow_the_template(explain, tmp_path, file, content, expected):
    (tmp_path / file).write_text(content)
    served = served_with(explain(*RADEON, num_hidden_layers=1))
    assert (served.tool_call_parser, served.reasoning_parser) == expected
    assert served.enable_auto_tool_choice == bool(served.tool_call_parser)


def test_mistrals_own_format(cli, tmp_path):
    """Some of Mistral Large 3's sizes, in a folder with no config.json."""
    params = dict(dim=7168, n_layers=2, hidden_dim=16384, n_heads=128, n_kv_heads=128, vocab_size=131072)
    params |= dict(q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64)
    params |= dict(head_dim=192, v_head_dim=128, norm_eps=1e-6, rope_theta=1e4, max_position_embeddings=32768)
    params["llama_4_scaling"] = dict(original_max_position_embeddings=8192, beta=0.1)
    params["moe"] = dict(num_experts=128, num_experts_per_tok=4, expert_hidden_dim=4096, num_shared_experts=1)
    params["moe"] |= dict(first_k_dense_replace=1, route_every_n=1, routed_scale=1.0)
    (tmp_path / "params.json").write_text(json.dumps(params))
    (tmp_path / "consolidated.safetensors").write_bytes(b"\x02" + bytes(7) + b"{}")
    report = cli("explain", tmp_path, *RADEON, "--dtype", "bf16")
    assert layer_of(report)["experts"].startswith("128 on this rank, hidden size 7168, width 4096")


def test_a_name_that_only_vllm_can_look_up_is_passed_on():
    for name in ("s3://bucket/model", "owner/model"):
        assert located(name) == name
