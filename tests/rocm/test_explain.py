"""`explain`, held to what real loading makes of real tensors on the same card."""

import json
from unittest import mock

import pytest
import torch
from transformers import Qwen3MoeConfig
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe import all2all_utils

from tests.producers import PRODUCERS
from tests.quantised import FP8_LAYOUTS
from tests.rocm.layers import Card, Checkpoint, Layer, on_rank, use_aiter
from tests.stand_ins.rocm import CARDS
from vllm_moe_plugin.integrations.vllm.judging import planned
from vllm_moe_plugin.integrations.vllm.startup import gate_sites
from vllm_moe_plugin.tools import main
from vllm_moe_plugin.tools.explain.plans import record_json

DENSE = [f"model.layers.0.self_attn.{each}_proj" for each in "qkvo"] + ["lm_head", "model.layers.0.mlp.gate"]
SCHEMES = {name: each[1] for name, each in PRODUCERS.items()} | {
    name: each[0] for name, each in FP8_LAYOUTS.items()
}
# The flags, and vLLM's own account of that rank. A narrow one's 96 columns split groups and blocks of 128.
SETTINGS = {
    "one rank": ([], {}),
    "TP": (["--tp", "2"], dict(tp_size=2)),
    "narrow TP": (["--tp", "4"], dict(tp_size=4)),
    "EP": (["--ep", "2"], dict(use_ep=True, ep_size=2)),
    "DP": (["--dp", "2"], dict(dp_size=2, tp_size=2)),
    "DP and EP": (["--dp", "2", "--ep", "2"], dict(dp_size=2, use_ep=True, ep_size=2)),
    "AITER": (["--aiter"], {}),
    "LoRA": (["--lora"], {}),
}
QUICK = {("gfx942", "TP"), ("gfx942", "narrow TP"), ("gfx1100", "one rank")}
TABLE = [
    pytest.param(
        target,
        setting,
        marks=[pytest.mark.xdist_group(target), *([] if (target, setting) in QUICK else [pytest.mark.slow])],
    )
    for target in CARDS
    for setting in SETTINGS
]


def width_for(setting):
    return 384 if setting == "narrow TP" else 256


def loaded(producer, setting):
    flags, parallel = SETTINGS[setting]
    options = dict(
        experts=4, width=width_for(setting), parallel=parallel, engine=dict(enable_lora="--lora" in flags)
    )
    group = mock.Mock(**{"device_communicator.all2all_manager.world_size": 2})
    with (
        on_rank(0, 1),
        mock.patch.object(all2all_utils, "get_ep_group", lambda: group),
        torch.no_grad(),
    ):
        use_aiter("--aiter" in flags)
        try:
            block = (
                Checkpoint(*PRODUCERS[producer][1:], **options)
                if producer in PRODUCERS
                else Layer(producer, **options)
            )
        except (ValueError, NotImplementedError, AssertionError):
            return "refused"
        with set_current_vllm_config(block.config):
            decision, record, _ = planned(gate_sites(block)[block.experts], Card(timed=False), "triton")
    if record is None:
        return "refused" if decision.objection.no_fallback else decision.objection.reason
    return json.loads(json.dumps(record_json(record))) | {"block": None}


def explained(folder, capsys, producer, target, setting):
    sizes = dict(
        hidden_size=256, moe_intermediate_size=width_for(setting), num_experts=4, num_experts_per_tok=2
    )
    config = Qwen3MoeConfig(
        **sizes, num_hidden_layers=1, head_dim=128, norm_topk_prob=True, architectures=["Qwen3MoeForCausalLM"]
    ).to_dict()
    if producer != "bf16":
        lists = ("ignore", "ignored_layers", "exclude", "exclude_modules", "modules_to_not_convert")
        config["quantization_config"] = SCHEMES[producer] | dict.fromkeys(lists, DENSE)
    if producer.startswith("GPTQ"):  # vLLM learns from the tensors what is plain, and there are none
        config["quantization_config"]["dynamic"] = {"-:.*gate$": {}}
    (folder / "config.json").write_text(json.dumps(config))
    capsys.readouterr()
    main(["explain", str(folder), "--device", target, "--dtype", "bf16", "--json", *SETTINGS[setting][0]])
    report = json.loads(capsys.readouterr().out)
    if "error" in report:
        return "refused" if "vLLM would not start" in report["error"] else report["error"]
    (layer,) = report["layers"]
    if layer["path"] == "refused":
        return "refused"
    # The layer that is loaded has no gate round it.
    return layer["record"] | {"block": None} if layer.get("record") else layer["reason"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("target", "setting"), TABLE)
def test_explain_says_what_loading_does(on_rocm, cli, capsys, tmp_path, target, setting):
    producers = ["bf16", *SCHEMES]
    found = {each: explained(tmp_path, capsys, each, target, setting) for each in producers}
    assert found == {each: on_rocm(target, loaded, each, setting) for each in producers}
    assert found["bf16"] != "refused"
    assert setting != "narrow TP" or found["CT W4A16 asymmetric"] == "refused"
