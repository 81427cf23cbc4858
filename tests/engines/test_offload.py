import pytest

from tests.engines.engine import COMPILED, assert_kernels_ran, generate
from tests.families import build, greedy_tokens


@pytest.mark.parametrize(
    ("family", "options", "misses"),
    [
        ("deepseek_v3", COMPILED, "cpu"),
        pytest.param("deepseek_v3", COMPILED, "copy", marks=pytest.mark.slow),
        pytest.param("qwen2_moe", {}, "copy", marks=pytest.mark.slow),
        pytest.param("gpt_oss", {}, "cpu", marks=pytest.mark.slow),
    ],
)
def test_half_resident_gives_transformers_tokens_also_after_a_reload(
    family, options, misses, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_MISSES", misses)
    monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", "0.5")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    (model := build(family)).save_pretrained(tmp_path / "first")
    expected = greedy_tokens(model)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:
            tensor.copy_(tensor.roll(1, 0))
    model.save_pretrained(tmp_path / "second")
    answer, log = generate(tmp_path, dict(model=tmp_path / "first", reload=tmp_path / "second", **options))
    assert_kernels_ran(log)
    assert "50.0% of the experts are resident" in log and answer["report"][0]["offload"]["hits"] > 0
    assert ("the CPU computes the misses of up to 4 tokens" in log) == (misses == "cpu")
    assert answer["tokens"] == expected != answer["after the reload"] == greedy_tokens(model)
