"""When the plugin acts."""

import subprocess
import sys

import pytest
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.families import build
from tests.real_vllm import config_for, load, on_plugin, runners_of, step
from vllm_moe_plugin import entry, patches, settings
from vllm_moe_plugin.settings import PluginError

pytestmark = pytest.mark.seam
FLAGGED = dict(additional_config={"plugins": ["moe"]})


ALWAYS = {"loading", *patches.EVERYWHERE}
ACTIVE = ALWAYS | set(patches.BEFORE_CONFIGS)


def applied():
    return {name for name, group in patches.GROUPS.items() if group[0].applied} - {"gguf", "metrics"}


@pytest.mark.parametrize(
    ("platform", "backend", "groups"),
    [
        ("rocm", "auto", ACTIVE),
        ("rocm", "off", ALWAYS),
        ("host", "auto", ACTIVE | {"host"}),
        ("nvidia", "auto", ALWAYS),
        ("nvidia", "triton", ACTIVE),
    ],
)
def test_by_platform_and_setting(unpatched, monkeypatch, platform, backend, groups):
    monkeypatch.setenv(settings.HOST, str(int(platform == "host")))
    monkeypatch.setenv(settings.BACKEND, backend)
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: platform == "rocm")
    entry.register()
    assert applied() == groups
    assert (entry.host_platform() is not None) == (platform == "host")


@pytest.mark.parametrize("flagged", [False, True])
def test_away_from_home_only_the_flag_changes_a_model(unpatched, monkeypatch, tmp_path, flagged):
    patches.apply([*ACTIVE, "host"])
    build("mixtral").save_pretrained(tmp_path)
    config = config_for(tmp_path, **FLAGGED if flagged else {})
    monkeypatch.setenv(settings.HOST, "0")
    patches.undo(["layers"])
    with step(config):
        model = get_model(vllm_config=config)
    assert [hasattr(runner, "_moe_plugin") for runner in runners_of(model)] == [flagged] * 2
    assert not flagged or on_plugin(model) == [True] * 2


@pytest.mark.parametrize("asked", [None, "flag", "setting"])
def test_a_newer_vllm_is_patched_only_on_request(unpatched, monkeypatch, log, asked):
    monkeypatch.setenv(settings.ASKED, "")
    monkeypatch.delenv(settings.ASKED)
    with monkeypatch.context() as patch:
        patch.setattr(patches.metadata, "version", lambda _: "0.40.0")
        patch.setattr(type(current_platform), "is_rocm", lambda _: True)
        patch.setenv(settings.HOST, "0")
        patch.setenv(settings.BACKEND, "triton" if asked == "setting" else "auto")
        patch.setattr(sys, "argv", ["vllm", "serve", *["--plugins", "moe"] * (asked == "flag")])
        if asked:
            with (
                pytest.MonkeyPatch.context() as moved,
                pytest.raises(PluginError, match="__init__ takes"),
            ):
                moved.setattr(BaseModelLoader, "__init__", lambda self, renamed: None)
                entry.register()
        entry.register()
    assert applied() == (ACTIVE if asked else set())
    assert len(log) == (not asked) and all(
        "vLLM is 0.40.0" in line and "--plugins moe" in line for line in log
    )


def parsed(*arguments):
    return EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(arguments))


def test_the_flag(config, monkeypatch, capsys):
    assert parsed().additional_config == {}
    both = parsed("--plugins", "moe", "--additional-config", '{"mine": 1}')
    assert both.additional_config == {"mine": 1, "plugins": ["moe"]} and envs.VLLM_PLUGINS is None
    with pytest.raises(SystemExit):
        parsed("--plugins", "mole")
    assert "'mole'" in capsys.readouterr().err
    monkeypatch.setenv(settings.BACKEND, "off")
    with pytest.raises(PluginError, match="is off; drop one"):
        parsed("--plugins", "moe")


def test_the_flag_refuses_a_dense_model(tmp_path):
    build("llama").save_pretrained(tmp_path)
    assert runners_of(load(tmp_path)[0]) == []
    with pytest.raises(PluginError, match="has none of vLLM's MoE layers"):
        load(tmp_path, **FLAGGED)


@pytest.mark.parametrize("name", [settings.BACKEND, settings.HOST])
def test_settings_are_known_to_vllm_and_checked(config, monkeypatch, name):
    assert name in envs.environment_variables
    monkeypatch.setenv(name, "fast")
    with pytest.raises(ValueError, match=f"{name} is 'fast'; use one of"):
        entry.register()


def test_ops_need_only_torch():
    code = (
        "import sys; sys.modules.update(vllm=None, triton=None); import torch; "
        "from vllm_moe_plugin.ops import *; print(route(torch.eye(2), Routing(1))[1].tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[[0], [1]]\n"


@pytest.mark.parametrize(
    ("arguments", "asked"),
    [
        ("--plugins moe", True),
        ("--plugins=moe", True),
        ("--plugins-dir x", False),
        ("--plugins other", False),
    ],
)
def test_only_our_own_flag_asks_for_the_plugin(monkeypatch, arguments, asked):
    monkeypatch.setenv(settings.HOST, "0")
    monkeypatch.delenv(settings.ASKED, raising=False)
    monkeypatch.setattr(sys, "argv", ["my_server.py", *arguments.split()])
    assert settings.is_asked_for() == asked


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (dict(all2all_backend="mori_high_throughput"), "--all2all-backend is mori.*use allgather"),
        (dict(all2all_backend="deepep_low_latency"), "--all2all-backend is deepep"),
        (dict(enable_dbo=True), "--enable-dbo is on"),
    ],
)
def test_the_flag_is_refused_from_the_config_alone(config, options, said):
    config.parallel_config.data_parallel_size = 2
    vars(config.parallel_config).update(options, enable_expert_parallel=True)
    config.additional_config = FLAGGED["additional_config"]
    with pytest.raises(PluginError, match=f"no layer can use it: {said}"):
        patches.startup._see_config(lambda _: config, None)


def test_a_moved_seam_costs_only_its_own_feature(unpatched, monkeypatch, tmp_path, log):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    found = DefaultModelLoader.get_all_weights
    build("mixtral").save_pretrained(tmp_path)
    with monkeypatch.context() as moved:
        moved.setattr(
            DefaultModelLoader, "get_all_weights", lambda self, renamed, model: found(self, renamed, model)
        )
        moved.setitem(sys.modules, "vllm.model_executor.models.gpt_oss", None)
        moved.setattr(patches, "_warned", set())
        entry.register()
        assert on_plugin(load(tmp_path)[0]) == [True] * 2
    off = [line.split(": ")[1] for line in log if "going on without" in line]
    assert off == ["going on without tensors' names", "going on without gpt-oss"]
