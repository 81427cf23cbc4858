"""Bad and awkward input to the command."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import Qwen3MoeConfig

from tests import explaining
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends import cpu
from vllm_moe_plugin.ops.measure import samples
from vllm_moe_plugin.ops.spec import Shape, Work, make_activation
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.tools import child, main
from vllm_moe_plugin.tools.explain import command
from vllm_moe_plugin.tools.explain.fit import Fit, FitKind
from vllm_moe_plugin.tools.question import Layer

COMMAND = str(Path(sys.executable).with_name("vllm-moe"))


@pytest.fixture
def saved(tmp_path):
    def save(folder="model", **changes):
        config = Qwen3MoeConfig(num_hidden_layers=1, architectures=["Qwen3MoeForCausalLM"]).to_dict()
        (folder := tmp_path / folder).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(config | changes))
        return folder

    return save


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
    monkeypatch.setattr(cpu, "_run", lambda experts, x, *_: torch.zeros_like(x))
    cli("check", "sparse", "--ep", ranks, "--tokens", 1, status=1)


@pytest.mark.parametrize(("start", "message"), [(b"GGUF", "has GGUF version 0"), (b"{", "limit of 64 MiB")])
def test_a_huge_file_is_not_read_whole(cli, tmp_path, start, message):
    with (path := tmp_path / "model.bin").open("wb") as file:
        file.write(start)
        file.truncate(100 << 30)
    assert message in cli("explain", path, "--device", "gfx942", status=2)


def test_a_layer_too_large_for_memory_still_gives_json(capsys, monkeypatch):
    monkeypatch.setitem(samples.MODELS, "huge", (Shape(8, 1 << 20, 1 << 20, 2), Routing(2)))
    assert main(["check", "huge", "--json"]) == 2
    assert "GiB to be checked" in json.loads(capsys.readouterr().out)["error"]


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_killed_child_is_not_blamed_on_the_config(cli, saved, monkeypatch):
    monkeypatch.setattr(child, "started", explaining.started)
    monkeypatch.setattr(child, "start", die)
    assert "was killed" in cli("explain", saved(), "--device", "gfx942", status=2)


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
    work = Work(Shape(128, 2048, 768, 8), make_activation("silu", True, False, limit=7))
    fit = Fit(FitKind.UNSIZED, [Layer(LayerRecord(work, Routing(8)))])
    monkeypatch.setattr(command, "ask", lambda *_: fit)
    assert "16 times the needed FLOPs" in cli("explain", saved(), "--device", "gaudi3")
