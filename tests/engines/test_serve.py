import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engines.engine import assert_kernels_ran, completed, served_tokens, vllm_serve
from tests.families import build, greedy_tokens


def samples(ask):
    families = text_string_to_metric_families(ask("/metrics"))
    return [each for family in families for each in family.samples if each.name.startswith("vllm_moe_")]


@pytest.mark.parametrize(
    "ranks", [1, pytest.param(2, marks=[pytest.mark.slow, pytest.mark.xdist_group("ranks")])]
)
def test_serve_with_the_flag_and_read_the_metrics(ranks, tmp_path, monkeypatch):
    def by_rank(found, name, **labels):
        return [each.value for each in found if each.name == name and labels.items() <= each.labels.items()]

    monkeypatch.setenv("VLLM_MOE_PLUGIN_RESIDENT", "50%")
    monkeypatch.setenv("VLLM_LOG_STATS_INTERVAL", "1")
    (model := build("qwen3_moe")).save_pretrained(tmp_path)
    flags = "--plugins", "moe", f"-tp={ranks}", *["--enable-expert-parallel"] * (ranks > 1)
    with vllm_serve(path := tmp_path / "log", tmp_path, *flags, backend="triton") as ask:
        before, tokens, after = samples(ask), completed(ask), samples(ask)
        time.sleep(3)
    assert tokens == greedy_tokens(model)
    assert_kernels_ran(log := path.read_text())
    assert "Unknown vLLM environment variable" not in log and "expert hit rate: " in log
    assert by_rank(before, "vllm_moe_layers", backend="triton") == [2] * ranks
    assert by_rank(after, "vllm_moe_offload_resident_ratio") == [0.5] * ranks
    for name in ("hits", "misses", "copied_bytes"):
        old, new = (by_rank(each, f"vllm_moe_offload_{name}_total") for each in (before, after))
        assert len(new) == ranks and all(map(float.__lt__, old, new))


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("family", "flags", "line"),
    [
        ("deepseek_v3", ["-tp=2", "--plugins=moe"], "2/2 layers on cpu"),
        ("qwen2_moe", ["-tp=2", "--enable-expert-parallel"], "2/2 layers on cpu"),
        ("mixtral", ["-tp=2", "--worker-cls=tests.engines.broken_rank.Worker"], "0/2 layers on cpu"),
    ],
    ids=["tp", "tp and ep", "one rank's kernel is wrong"],
)
def test_two_ranks_give_the_single_rank_tokens(family, flags, line, tmp_path):
    """It fails if the shared expert is counted once for each rank."""
    model = build(family)
    model.save_pretrained(tmp_path)
    tokens, log = served_tokens(tmp_path, tmp_path, *flags)
    assert tokens == greedy_tokens(model)
    assert log.count(f"moe plugin: {line}") == 2
