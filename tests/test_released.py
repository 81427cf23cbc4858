"""What a release's manual shows keeps working. The stored description was made by that release's code."""

import json
import shutil
from pathlib import Path

import pytest
from vllm import envs
from vllm.plugins import load_general_plugins

from tests import released
from tests.ops.test_store import IN_FP8, VECTOR
from tests.samples import by_phase
from vllm_moe_plugin import ops, settings, tools
from vllm_moe_plugin.ops.backends.base import KernelConfig
from vllm_moe_plugin.ops.backends.plan import Plan, Span
from vllm_moe_plugin.ops.formats import FORMATS
from vllm_moe_plugin.ops.measure import timing
from vllm_moe_plugin.plan import verdicts
from vllm_moe_plugin.runners import platform_named

STORED = Path(__file__).parent / "stored"
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(STORED.glob("released-*.json"))}
every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=list(RELEASES))
VERDICTS = {
    1: by_phase("triton", "slower", prefill=False, by_choice=True),
    2: Plan(
        (
            Span(1, (KernelConfig("triton", "vector", VECTOR, "tuned"),), our_us=(11.0,), upstream_us=25.0),
            Span(64, (), "slower", by_choice=True, our_us=(40.0,), upstream_us=30.0),
            Span(kernels=(KernelConfig("triton", "grouped", IN_FP8, "default", "dynamic"),)),
        )
    ),
    3: Plan(
        (
            Span(1, (KernelConfig("triton", "vector", VECTOR, "tuned"),), our_us=(11.0,), upstream_us=25.0),
            Span(reason="slower", by_choice=True, our_us=(40.0,), upstream_us=30.0),
        )
    ),
}


@every_release
def test_names_arguments_and_attributes(release):
    now = released.signatures(ops)
    for name, parameters in release["signatures"].items():
        assert now[name][: len(parameters)] == parameters
        assert all("empty" not in default for *_, default in now[name][len(parameters) :])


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
        now = list(settings.CHOICES.get(name, ()))
        assert now[:1] == choices[:1] and set(now) >= set(choices)  # the first is the default
    assert set(FORMATS) >= set(release["formats"])
    assert [platform_named(name).profile.name for name in release["devices"]] == release["devices"]


@pytest.mark.parametrize("command", released.COMMANDS)
def test_json_keys(command, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 100_000)
    now = released.report_keys(command, tmp_path)
    promised = {path for release in RELEASES.values() for path in release.get("reports", {}).get(command, ())}
    # A key that held null may hold a value now.
    assert promised and promised - {*now, *(path.partition(":")[0] for path in now)} == set()


@pytest.mark.parametrize("version", VERDICTS)
def test_an_older_verdict_opens_whole_and_survives_the_next_write(cache, version):
    cache.mkdir()
    shutil.copy(STORED / f"verdicts-v{version}.json", verdicts.verdict_path())
    assert verdicts.recall("key") == VERDICTS[version]
    verdicts.remember("another", Plan.left("slower", by_choice=True))
    assert verdicts.recall("key") == VERDICTS[version] and verdicts.recall("another")
