import pytest
import torch

from tests.families import build
from tests.quantised import FP8_LAYOUTS, save_fp8, save_gguf
from tests.real_vllm import load, on_plugin, runners_of, step
from tests.samples import assert_close
from vllm_moe_plugin.settings import PluginError


def assert_blocks_match(ours, config, twin):
    assert on_plugin(ours) == [True, True]
    for layer, theirs in zip(ours.model.layers, twin.model.layers, strict=True):
        x = torch.randn(1, 9, twin.config.hidden_size, dtype=twin.dtype)
        with step(config):
            assert_close(layer.mlp(x.clone()), theirs.mlp(x))


@pytest.mark.parametrize("layout", FP8_LAYOUTS)
def test_fp8_checkpoints(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    model = build("olmoe", hidden_size=256, intermediate_size=128, num_experts=3).half()
    twin = save_fp8(model, tmp_path, layout)
    ours, config = load(tmp_path, dtype="float16")
    assert {runner.routed_experts.w13_weight.dtype for runner in runners_of(ours)} == {torch.float8_e4m3fn}
    assert_blocks_match(ours, config, twin)


def test_gguf_types_differ_by_layer_and_projection(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    twin = build("olmoe")
    assert_blocks_match(*load(save_gguf(twin, tmp_path, ["Q4_0 Q4_0 Q8_0", "Q5_1 Q5_1 Q4_1"])), twin)


@pytest.mark.parametrize("types", ["Q4_0 Q4_0 F16", "BF16 BF16 Q4_0", "F16 F16 F32"])
def test_plain_gguf_projections(types, tmp_path):
    twin = build("olmoe")
    assert_blocks_match(*load(save_gguf(twin, tmp_path, ["Q4_0 Q4_0 Q8_0", types])), twin)


def test_a_type_with_no_decoder_is_named(tmp_path):
    path = save_gguf(build("olmoe"), tmp_path, ["Q4_0 Q4_0 Q8_0", "Q4_0 Q4_0 MXFP4"])
    with pytest.raises(PluginError, match=r"layers.1.*no decoder for the ggml type MXFP4.*vLLM cannot run"):
        load(path)


def test_gate_and_up_of_two_types_are_refused(tmp_path):
    path = save_gguf(build("olmoe"), tmp_path, ["Q4_0 Q4_0 Q8_0", "BF16 F16 Q8_0"])
    with pytest.raises(ValueError, match=r"layers.1.mlp has gate and up experts in BF16 and F16"):
        load(path)
