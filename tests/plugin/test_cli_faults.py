"""Bad and awkward input to the command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, Qwen3MoeConfig

from tests.producers import PRODUCERS
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.torch import cpu
from vllm_moe_plugin.ops.measure import samples
from vllm_moe_plugin.ops.spec import Shape, make_activation
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.tools import layers, main

COMMAND = str(Path(sys.executable).with_name("vllm-moe"))
FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])


@pytest.fixture
def saved(tmp_path):
    def save(folder="model", **changes):
        config = Qwen3MoeConfig(num_hidden_layers=1, architectures=["Qwen3MoeForCausalLM"]).to_dict()
        (folder := tmp_path / folder).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return save


@pytest.fixture
def built(monkeypatch):
    """In place of the child that builds the model, where the config alone decides."""
    record = LayerRecord(Shape(128, 2048, 640, 8), make_activation("silu", True, False), Routing(8))
    monkeypatch.setattr(layers, "_inspect", lambda *_: layers.Built([layers.Layer(record)]))


def test_a_models_folder_is_never_imported_from_and_its_name_is_no_markup(saved):
    folder = saved("[/x] :smile:")
    for name in ("torch", "multiprocessing", "json"):
        (folder / f"{name}.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONSAFEPATH"}
    for arguments in (["explain", folder], ["audit", "olmoe", "--tokens", "1"]):
        done = subprocess.run(
            [COMMAND, *arguments, "--device", "gfx942"],
            cwd=folder,
            env=environment | {"TTY_COMPATIBLE": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and str(arguments[1]) in done.stdout, done.stderr
    assert not (folder / "ran").exists()


def test_experts_that_do_not_divide_are_split_as_vllm_splits_them(cli, monkeypatch):
    monkeypatch.setitem(
        samples.MODELS, "grouped", (Shape(256, 64, 32, 8), samples.MODELS["deepseek-v3-tp8"][1])
    )
    (layer,) = cli("check", "grouped", "--ep", 7, "--json")["layers"]
    assert (layer["record"]["shape"]["experts"], layer["record"]["shape"]["total"]) == (37, 256)


@pytest.mark.parametrize("ranks", [6, 64])
def test_a_check_always_reaches_an_expert(cli, monkeypatch, ranks):
    monkeypatch.setitem(samples.MODELS, "sparse", (Shape(64, 64, 32, 1), Routing(1)))
    cli("check", "sparse", "--ep", ranks, "--tokens", 1)
    monkeypatch.setattr(cpu, "run_on_cpu", lambda experts, x, *_: torch.zeros_like(x))
    cli("check", "sparse", "--ep", ranks, "--tokens", 1, status=1)


@pytest.mark.parametrize(("start", "message"), [(b"GGUF", "damaged GGUF header"), (b"{", "limit of 64 MiB")])
def test_a_huge_file_is_not_read_whole(cli, tmp_path, start, message):
    with (path := tmp_path / "model.bin").open("wb") as file:
        file.write(start)
        file.truncate(100 << 30)
    assert message in cli("explain", path, "--device", "gfx942", status=2)


def test_more_choices_than_experts(cli, saved):
    message = cli("explain", saved(num_local_experts=4, num_experts=4), "--device", "gfx942", status=2)
    assert "chooses 8 experts for a token, of 4" in message


@pytest.mark.parametrize("block", [[128], "128", [128, None], [128, 128, 128]], ids=str)
def test_a_malformed_block(cli, saved, built, block):
    folder = saved(quantization_config=FP8 | dict(weight_block_size=block))
    assert f"(weight_block_size) is {block}" in cli("explain", folder, "--device", "gfx942", status=2)


@pytest.mark.parametrize(
    ("changes", "tp", "reason"),
    [
        (dict(quantization_config=FP8, expert_dtype="fp6"), 1, "experts stored as fp6"),
        (dict(quantization_config=PRODUCERS["GPTQ"][1] | dict(desc_act=True)), 1, "act-order"),
        (dict(quantization_config=PRODUCERS["GPTQ"][1] | dict(bits=3)), 1, "3 bits"),
        (dict(quantization_config=PRODUCERS["CT W4A16 asymmetric"][1]), 2, "groups of 128 do not divide"),
        (dict(quantization_config=dict(quant_method="hqq")), 1, "no decoder for these hqq"),
        (dict(quantization_config=FP8), 8, "blocks of 16, which vLLM refuses. Serve with EP"),
    ],
)
def test_what_serving_would_not_run(cli, saved, built, changes, tp, reason):
    (layer,) = cli("explain", saved(**changes), "--device", "gfx942", "--tp", tp, "--json")["layers"]
    assert layer["path"] == "left to vLLM" and reason in layer["reason"]


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        *(
            pytest.param(format, dict(quantization_config=scheme), id=name)
            for name, (format, scheme, _) in PRODUCERS.items()
        ),
        pytest.param("mxfp4", dict(quantization_config=FP8, expert_dtype="fp4"), id="expert_dtype"),
        pytest.param("mxfp4", dict(quantization_config=dict(quant_method="mxfp4")), id="gpt-oss"),
    ],
)
def test_explain_plans_each_producer_from_its_config(cli, saved, built, format, changes):
    (layer,) = cli("explain", saved(**changes), "--device", "gfx942", "--json")["layers"]
    assert (layer["path"], layer["record"]["shape"]["down_format"]) == ("fast path", format)


def test_explain_says_when_activations_stay_wider_and_when_vllm_keeps_a_layout(cli, saved, built):
    said = cli("explain", saved(quantization_config=PRODUCERS["CT NVFP4"][1]), "--device", "gfx942")
    assert "the checkpoint rounds them to FP4; the plugin keeps bf16" in said
    said = cli("explain", saved("int4", quantization_config=PRODUCERS["CT W4A16"][1]), "--device", "gfx1100")
    assert "RDNA3 kernel; set VLLM_MOE_PLUGIN_BACKEND=triton" in said


def test_explain_deepseek_v4(cli, tmp_path):
    config = AutoConfig.for_model("deepseek_v4", num_hidden_layers=4).to_dict()
    config |= dict(expert_dtype="fp4", quantization_config=FP8 | dict(scale_fmt="ue8m0"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    found = cli("explain", tmp_path, "--device", "gfx942", "--json")["layers"]
    assert {(each["path"], each["format"]) for each in found} == {
        ("fast path", "mxfp4 weights, bf16 activations")
    }


def test_ranks_that_do_not_divide_the_heads(cli, saved):
    assert "32 attention heads between 3 ranks" in cli(
        "explain", saved(), "--device", "gfx942", "--tp", 3, status=2
    )


def test_a_layer_too_large_for_memory_still_gives_json(capsys, monkeypatch):
    monkeypatch.setitem(samples.MODELS, "huge", (Shape(8, 1 << 20, 1 << 20, 2), Routing(2)))
    assert main(["check", "huge", "--json"]) == 2
    assert "GiB to be checked" in json.loads(capsys.readouterr().out)["error"]


def test_a_killed_child_is_not_blamed_on_the_config(cli, saved, monkeypatch):
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda _, **options: run(["sh", "-c", "kill -9 $$"], **options))
    assert "was killed by SIGKILL" in cli("explain", saved(), "--device", "gfx942", status=2)


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_closed_pipe_ends_quietly(form):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [COMMAND, "explain", "olmoe", "--device", "gfx942", *form], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.stderr, done.returncode) == (b"", 128 + signal.SIGPIPE)


def test_explain_states_the_cost_of_what_intels_op_cannot_express(cli, saved, monkeypatch):
    record = LayerRecord(Shape(128, 2048, 768, 8), make_activation("silu", True, False, limit=7), Routing(8))
    monkeypatch.setattr(layers, "_inspect", lambda *_: layers.Built([layers.Layer(record)]))
    assert "16 times the needed FLOPs" in cli("explain", saved(), "--device", "gaudi3")
