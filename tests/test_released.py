"""What a release has made public keeps working. The stored description was made by that release's code."""

import contextlib
import io
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from vllm import envs
from vllm.plugins import load_general_plugins

from tests import released
from vllm_moe_plugin import ops, settings, tools
from vllm_moe_plugin.ops.backends.triton import cards, tuning
from vllm_moe_plugin.ops.formats import FORMATS
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.ops.testing import bench, samples
from vllm_moe_plugin.plan import verdicts
from vllm_moe_plugin.plan.plan import Plan
from vllm_moe_plugin.runners import runner_named
from vllm_moe_plugin.tools import tune

STORED = Path(__file__).parent / "stored"
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(STORED.glob("released-*.json"))}
every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=list(RELEASES))
FIRST = RELEASES["released-0.1"]


@every_release
def test_names_arguments_and_attributes(release):
    now = released.signatures(ops)
    for name, parameters in release["signatures"].items():
        assert now[name][: len(parameters)] == parameters
        assert all("empty" not in default for *_, default in now[name][len(parameters) :])
    for name, fields in release["attributes"].items():
        assert released.attributes(ops)[name][: len(fields)] == fields


@every_release
def test_verbs_and_flags(release):
    now = released.flags(tools.parser())
    for verb, flags in release["flags"].items():
        for flag, was in flags.items():
            assert set(now[verb][flag]["choices"]) >= set(was["choices"])
            assert now[verb][flag] | {"choices": was["choices"]} == was


@every_release
def test_settings_formats_and_devices(release):
    load_general_plugins()
    for name, choices in release["settings"].items():
        assert name in envs.environment_variables
        assert list(settings.CHOICES.get(name, ()))[: len(choices)] == choices
    assert set(FORMATS) >= set(release["formats"])
    assert [runner_named(name).device.name for name in release["devices"]] == release["devices"]


@pytest.mark.parametrize("command", FIRST["reports"])
def test_json_keys(command, monkeypatch):
    monkeypatch.setitem(samples.MODELS, "tiny", (Shape(8, 64, 32, 2), ops.Routing(2)))
    monkeypatch.setattr(bench, "ROTATED_BYTES", 100_000)
    if command.startswith("tune"):
        monkeypatch.setattr(tune, "this_device", lambda: torch.device("cuda"))
        monkeypatch.setattr(cards, "profile_of", lambda _: cards.PROFILES["gfx942"])
        monkeypatch.setattr(tune, "Workload", lambda *_: None)
        monkeypatch.setattr(tune, "racing", lambda *_: lambda *_: (1.0, 2.0))
        monkeypatch.setattr(tune, "screening", lambda *_: contextlib.nullcontext(lambda _, tiles: tiles))
    now = released.report_keys(tools.main, command)
    # A key that held null may hold a value now.
    promised = {path for release in RELEASES.values() for path in release["reports"].get(command, ())}
    assert promised <= {*now, *(path.partition(":")[0] for path in now)}


def test_the_demos_json_keys():
    with mock.patch("vllm.LLM") as llm, mock.patch.dict("os.environ"):
        llm().chat.return_value = [mock.Mock(outputs=[mock.Mock(text="Paris")])]
        assert {f".{key}: str" for key in FIRST["demo"]} <= set(released.report_keys(tools.main, "demo"))


def test_a_version_1_tuning_file_still_serves():
    path = tuning.tuning_path(cards.PROFILES["gfx942"])
    path.parent.mkdir(parents=True)
    shutil.copy(STORED / "tuning-v1.json", path)
    with contextlib.redirect_stdout(out := io.StringIO()):
        tools.main(["explain", "qwen3-30b-a3b", "--device", "gfx942", "--tokens", "16", "--json"])
    (kernel,) = json.loads(out.getvalue())["layers"][0]["kernels"]
    assert kernel["source"] == "tuned"
    assert [list(kernel[name].values())[:5] for name in ("up", "down")] == [
        [16, 8, 64, 1, 1],
        [16, 128, 32, 8, 2],
    ]


def test_a_version_1_verdict_survives_the_next_write(cache):
    cache.mkdir()
    shutil.copy(STORED / "verdicts-v1.json", verdicts.verdict_path())
    before = verdicts.recall("key")
    verdicts.remember("another", Plan.left("slower", by_choice=True))
    assert verdicts.recall("key") == before
    assert (before.at(64).kernels[0].backend, before.at(65).reason, before.at(65).by_choice) == (
        "triton",
        "slower",
        True,
    )
