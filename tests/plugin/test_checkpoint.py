"""Whole models are compared with their files: as they load, offloaded, and after a reload."""

import contextlib
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.fused_moe import RoutedExperts

from tests.families import FAMILIES, build
from tests.gguf_files import save_gguf, tiny
from tests.plugin.test_quantised import assert_blocks_match
from tests.producers import PRODUCERS, gptq, save_gpt_oss, save_packed
from tests.quantised import save_fp8
from tests.real_vllm import load, step
from tests.samples import assert_close
from tests.workers import reloaded
from vllm_moe_plugin.integrations.gguf.loader import experts
from vllm_moe_plugin.integrations.vllm.loading.checkpoint.mismatch import Mismatch

EQUAL = "moe plugin: 2/2 layers equal the checkpoint"


def wide():
    return build("olmoe", hidden_size=128, intermediate_size=128).half()


@pytest.mark.seam
@pytest.mark.parametrize("family", [*FAMILIES, "gpt-oss in MXFP4"])
def test_each_familys_own_loader_is_seen(family, tmp_path, log):
    build(family).save_pretrained(tmp_path) if family in FAMILIES else save_gpt_oss(tmp_path)
    load(tmp_path, dtype="bfloat16")
    assert EQUAL in log


@pytest.mark.seam
@pytest.mark.parametrize("resident", ["1", "0.5"])
@pytest.mark.parametrize("part", ["weight", "weight_scale_inv"])
def test_a_tensor_that_the_file_lacks(part, resident, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", resident)
    save_fp8(wide(), tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    del tensors[f"model.layers.1.mlp.experts.3.up_proj.{part}"]
    save_file({name: each.clone() for name, each in tensors.items()}, path)
    with pytest.raises(Mismatch, match=rf"layers.1.mlp.experts does not equal.*{part} of expert 3 was never"):
        load(tmp_path, dtype="float16")


def test_a_loader_that_shows_no_tensor_is_named(tmp_path, log):
    build("mixtral").save_pretrained(tmp_path)
    load(tmp_path, load_format="dummy")
    assert any("2/2 layers are not compared with the checkpoint: this loader" in line for line in log)


@pytest.mark.seam
@pytest.mark.parametrize("producer", ["CT NVFP4 weight-only", "ModelOpt FP8", "CT W8A8", "AWQ"])
@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_a_reload_brings_new_scales(producer, mode, tmp_path, log, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    save_packed(wide(), tmp_path / "old", *PRODUCERS[producer][1:])
    twin = save_packed(wide(), new := tmp_path / "new", *PRODUCERS[producer][1:])
    tensors = {name: each.clone() for name, each in load_file(new / "model.safetensors").items()}
    for name, each in tensors.items():
        if (
            "up_proj" in name
            and name.endswith(("global_scale", "weight_scale", "scales"))
            and each.element_size() > 1
        ):
            each *= 2 if "global" in name else 0.5
    save_file(tensors, new / "model.safetensors")
    for layer in twin.model.layers:
        layer.mlp.experts.gate_up_proj[:, 128:] *= 0.5
    model, config = load(tmp_path / "old", dtype="float16")
    reloaded(model, config, new)
    torch.manual_seed(1)
    assert_blocks_match(model, config, twin)
    assert log.count(EQUAL) == 2


@pytest.mark.seam
def test_a_reload_that_goes_wrong_says_so(tmp_path):
    right, broken = RoutedExperts._load_w2, []

    def load_w2(*given, loaded_weight, **rest):
        return right(*given, loaded_weight=-loaded_weight if broken else loaded_weight, **rest)

    wide().save_pretrained(tmp_path)
    with mock.patch.object(RoutedExperts, "_load_w2", load_w2):
        model, config = load(tmp_path)
        broken.append(True)
        with pytest.raises(Mismatch, match=r"down.*error of 2"):
            reloaded(model, config, tmp_path)


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
def test_gpt_oss_is_reloaded_or_says_that_it_was_not(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    (twin := build("gpt_oss")).save_pretrained(tmp_path / "old")
    twin.model.layers[1].mlp.experts.down_proj.neg_()
    twin.save_pretrained(tmp_path / "new")
    model, config = load(tmp_path / "old")
    with (
        pytest.raises(Mismatch, match=r"layers.1.mlp.experts.down_proj")
        if mode == "layerwise"
        else contextlib.nullcontext()
    ):
        reloaded(model, config, tmp_path / "new")
        x = torch.randn(1, 3, 64)
        with step(config):
            assert_close(model.model.layers[1].mlp(x[0]), twin.model.layers[1].mlp(x)[0][0])


def test_asymmetric_gptq_loads_its_other_matrices_too(tmp_path):
    scheme, pack = gptq(4, 32, symmetric=False)
    twin = save_packed(wide(), tmp_path, scheme, pack)
    tensors = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    packed, values = pack(tensors.pop((stem := "model.layers.0.self_attn.o_proj") + ".weight"))
    save_file(
        tensors | {f"{stem}.{name}": each.contiguous() for name, each in packed.items()},
        tmp_path / "model.safetensors",
    )
    model, config = load(tmp_path, dtype="float16")
    x = torch.randn(1, values.shape[1]).half()
    with step(config):
        assert_close(model.get_submodule(stem)(x)[0].view(1, -1), x.float() @ values.float().T)
    torch.manual_seed(1)
    assert_blocks_match(model, config, twin)


GGUF_BREAKAGES = {
    "gate and up swapped": ("w13_qweight", lambda table: table.roll(table.shape[1] // 2, 1), "ffn_gate_exps"),
    "shifted by a block": ("w13_qweight", lambda table: table.roll(34, 2), "ffn_gate_exps"),
    "another rank's experts": ("w2_qweight", lambda table: table.roll(3, 0), "ffn_down_exps"),
    "skipped": ("w2_qweight", torch.zeros_like, "ffn_down_exps"),
}


@pytest.mark.parametrize("breakage", GGUF_BREAKAGES)
def test_a_broken_gguf_loader_stops_start_up(breakage, tmp_path, monkeypatch):
    (table, spoil, tensor), keep = GGUF_BREAKAGES[breakage], experts.keep
    monkeypatch.setattr(
        experts,
        "keep",
        lambda layer, name, given, *rest: keep(layer, name, spoil(given) if name == table else given, *rest),
    )
    with pytest.raises(
        Mismatch,
        match=rf"layers.0.mlp.experts does not equal.*blk.0.{tensor}.weight was loaded with an error",
    ):
        load(save_gguf(tiny("qwen3_moe"), tmp_path / "model.gguf", {"_exps": "Q8_0"}))


@pytest.mark.seam
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_gguf_file_reloads_in_place(family, tmp_path, log):
    types = {"gate_exps": "Q4_0", "_exps": "Q8_0"}
    model, config = load(save_gguf(tiny(family), tmp_path / "old.gguf", types))
    addresses, twin = [each.data_ptr() for each in model.parameters()], tiny(family)
    twin.model.layers[1].mlp.experts.down_proj.neg_()
    reloaded(model, config, save_gguf(twin, tmp_path / "new.gguf", types))
    assert addresses == [each.data_ptr() for each in model.parameters()] and log.count(EQUAL) == 2
    x = torch.randn(1, 3, 64)
    with step(config):
        expected = twin.model.layers[1].mlp(x)
        assert_close(model.model.layers[1].mlp(x[0]), (expected[0] if family == "gpt_oss" else expected)[0])
    other = save_gguf(tiny(family, num_experts_per_tok=3), tmp_path / "other.gguf", types)
    with pytest.raises(ValueError, match="has num_experts_per_tok = 3, and the model has 2; restart"):
        reloaded(model, config, other)
