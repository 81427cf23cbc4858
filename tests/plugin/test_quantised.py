import pytest
import torch

from tests.families import build
from tests.quantised import FP8_LAYOUTS, save_fp8
from tests.real_vllm import load, on_plugin, runners_of, step
from tests.samples import assert_close


def assert_blocks_match(ours, config, twin):
    assert on_plugin(ours) == [True] * len(twin.model.layers)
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
