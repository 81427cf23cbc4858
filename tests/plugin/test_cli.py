import contextlib
import json

import matplotlib.image
import pytest
import torch

from tests.families import build
from tests.real_vllm import load, runners_of
from vllm_moe_plugin.ops.backends import cpu
from vllm_moe_plugin.ops.backends.base import Tile, Tiles
from vllm_moe_plugin.ops.backends.triton import cards
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.tuning import tuning_path
from vllm_moe_plugin.ops.measure import timing
from vllm_moe_plugin.tools.audit import command as audit
from vllm_moe_plugin.tools.explain.plans import record_json
from vllm_moe_plugin.tools.tune import command as tune


def test_explain_says_why_a_layer_is_left(cli):
    assert "no bf16; pass --dtype float16" in cli("explain", "olmoe", "--device", "sm_75")
    assert "--plugins moe" in cli("explain", "olmoe", "--device", "sm_90")


def test_a_config_gives_the_record_that_serving_has(cli, tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    served = runners_of(load(tmp_path)[0])[0]._moe_plugin.kernels.record
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "remote.Config"}
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), newline="\r\n")
    report = cli("check", tmp_path, "--dtype", "fp32", "--json")
    assert report["layers"][0]["record"] == json.loads(json.dumps(record_json(served)))
    assert report["passed"] and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_check_passes(cli, backend):
    report = cli("check", "tiny", "--backend", backend, "--format", "Q8_0", "--json")
    assert report["passed"] and {"torch", "triton", "vllm"} <= set(report["versions"])
    assert [0 < trial["experts_error"] < 0.02 for trial in report["layers"][0]["trials"]] == [True] * 3


@pytest.mark.parametrize("broken", [lambda _, x, *rest: torch.zeros_like(x), lambda *_: 1 / 0])
def test_check_fails_on_a_mismatch_or_a_crash(cli, monkeypatch, broken):
    monkeypatch.setattr(cpu, "_run", broken)
    assert "FAILED" in cli("check", "tiny", status=1)


def test_bench_on_the_torch_backend(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 100_000)
    arguments = "bench", "tiny", "--backend", "torch", "--tokens", 1, 8
    report = cli(*arguments, "--json", "--plot", tmp_path / "plot.png")
    timed = {result["contender"] for result in report["results"] if result["timing"]}
    assert report["device"].startswith("CPU") and {"plugin", "transformers eager"} <= timed
    assert matplotlib.image.imread(tmp_path / "plot.png").std() > 0
    assert "GB/s" in cli(*arguments)


def test_an_interrupted_tune_reports_and_keeps_what_it_had(cli, monkeypatch):
    card, times = PROFILES["gfx942"], [(1.0, 2.0)]

    def race(tokens, tiles):
        if not times:
            raise KeyboardInterrupt
        return times.pop()

    monkeypatch.setattr(tune, "this_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(cards, "profile_of", lambda _: card)
    monkeypatch.setattr(tune, "Harness", lambda *_, **__: None)
    monkeypatch.setattr(tune, "racing", lambda *_: race)
    monkeypatch.setattr(tune, "screening", lambda *_: contextlib.nullcontext(lambda _, tiles: tiles))
    assert str(tuning_path(card)) in cli("tune", "olmoe", status=130)
    (layer,) = cli("explain", "olmoe", "--device", "gfx942", "--tokens", 1, 512, "--json")["layers"]
    assert [kernel["source"] for kernel in layer["kernels"]] == ["tuned", "default"]
    tuning_path(card).write_text("{")
    assert "left as it is" in cli("tune", "olmoe", status=2)


def test_audit_exits_by_its_findings(cli, monkeypatch):
    arguments = "audit", "olmoe", "--device", "gfx942", "--tokens", 1
    assert "4 kernels compiled, 0 in breach" in cli(*arguments)
    case, large = audit.Case, Tile("grouped", 16, 256, 128, 8, 3)
    monkeypatch.setattr(audit, "Case", lambda *fields, **named: case(*fields, Tiles(large, large), **named))
    assert not cli(*arguments, "--json", status=1)["passed"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("bench", "no accelerator here, and a time in Triton's interpreter is not a speed"),
        ("bench --backend torch --plot x.bmp", "'.bmp'; use one of .png"),
        ("tune olmoe", "tiles are tuned on a GPU"),
        ("explain olmoe --device mi300", "'mi300'; use one of gfx90a"),
        ("audit --device gaudi2", "'gaudi2'; use one of gfx90a"),
        ("explain olmoe --tp 3", "3, which does not divide the expert width 1024"),
        ("explain olmoe --format int3", "'int3'; use one of bf16"),
        ("check ./nowhere", "nowhere does not exist"),
        ("check tiny --format Q4_K", "do not both fit Q4_K's blocks of 256"),
        ("check tiny --backend hpu", "needs habana-frameworks-torch"),
    ],
)
def test_bad_arguments(cli, arguments, said):
    assert said in cli(*arguments.split(), status=2)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'{"model_type": "olm', "Unterminated string"),
        (b"\x80\x81", "'utf-8' codec can't decode"),
        ('{"model_type": "olmoe"}'.encode("utf-8-sig"), "Unexpected UTF-8 BOM"),
        (b"[1]", "no config with a model_type"),
        (b"{}", "no config with a model_type"),
    ],
)
def test_bad_configs(cli, tmp_path, content, said):
    (tmp_path / "config.json").write_bytes(content)
    assert said in cli("explain", tmp_path, status=2)
