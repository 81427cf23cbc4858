import pytest

from tests.engines.engine import assert_kernels_ran, served_tokens
from tests.families import build, greedy_tokens


def test_serve_with_the_flag(tmp_path):
    model = build("qwen3_moe")
    model.save_pretrained(tmp_path)
    tokens, log = served_tokens(tmp_path, tmp_path, "--plugins", "moe", backend="triton")
    assert tokens == greedy_tokens(model)
    assert_kernels_ran(log)
    assert "moe plugin: 2/2 layers on triton" in log and "Unknown vLLM environment variable" not in log


@pytest.mark.slow
@pytest.mark.fault(row=7)
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    ("family", "flags", "line"),
    [
        ("deepseek_v3", ["-tp=2", "--plugins=moe"], "2/2 layers on torch"),
        ("qwen2_moe", ["-tp=2", "--enable-expert-parallel"], "2/2 layers on torch"),
        ("qwen3_moe", ["-dp=2", "--enable-expert-parallel"], "2/2 layers left to vLLM: dp_size is 2"),
        ("mixtral", ["-tp=2", "--worker-cls=tests.engines.broken_rank.Worker"], "0/2 layers on torch"),
    ],
    ids=["tp", "tp and ep", "dp and ep", "one rank's kernel is wrong"],
)
def test_two_ranks_give_the_single_rank_tokens(family, flags, line, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path)
    tokens, log = served_tokens(tmp_path, tmp_path, *flags)
    assert tokens == greedy_tokens(model)
    assert log.count(f"moe plugin: {line}") == 2
