"""A GGUF file, with nothing beside it, gives transformers' tokens in real vLLM and in llama.cpp."""

import pytest

from tests import llama_cpp
from tests.engines.engine import COMPILED, assert_kernels_ran, generate, served_tokens
from tests.families import NEW_TOKENS, PROMPTS, greedy_tokens
from tests.gguf.loaded import speculation
from tests.gguf.originals import WITH_DRAFTS, save_original
from tests.gguf_files import ARCHITECTURES, save_gguf, tiny

MIXED = {"0.ffn_(gate|up)_exps": "Q4_0", "0.ffn_down_exps": "F16", "1.ffn_gate_exps": "Q5_1", "_exps": "Q8_0"}
IN_CI = ("granitemoe", "gpt_oss")


def types_for(family):
    return {"_exps": "MXFP4"} if family == "gpt_oss" else MIXED | {"attn_(v|output)\\.|^output": "Q8_0"}


@pytest.mark.parametrize(
    "families",
    [IN_CI, *(pytest.param([each], marks=pytest.mark.slow) for each in ARCHITECTURES if each not in IN_CI)],
    ids=" ".join,
)
def test_vllm_gives_transformers_tokens(families, tmp_path, monkeypatch):
    twins = {tmp_path / f"{family}.gguf": tiny(family) for family in families}
    paths = [
        save_gguf(twin, path, types_for(path.stem), split_max_tensors=20) for path, twin in twins.items()
    ]
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "vllm"))
    jobs = [dict(model=path) | (COMPILED if "granite" in path.name else {}) for path in paths]
    *answers, log = generate(tmp_path, *jobs)
    assert_kernels_ran(log, steps=NEW_TOKENS * len(families))
    assert [each["tokens"] for each in answers] == list(map(greedy_tokens, twins.values()))


@pytest.mark.slow
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_llama_cpp_reads_these_files_as_we_do(family, tmp_path):
    # llama.cpp rounds the ends of YaRN's ramp, which gpt-oss does not.
    rope = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4)) if family == "gpt_oss" else {}
    path = save_gguf(twin := tiny(family, **rope), tmp_path / "model.gguf")
    assert llama_cpp.greedy_tokens(path, PROMPTS, NEW_TOKENS, tmp_path) == greedy_tokens(twin)


@pytest.mark.slow
@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("flags", [["-tp=2"], ["-tp=2", "--enable-expert-parallel"]], ids=["tp", "ep"])
def test_two_ranks(flags, tmp_path):
    path = save_gguf(
        twin := tiny("gpt_oss", intermediate_size=64), tmp_path / "model.gguf", types_for("gpt_oss")
    )
    tokens, log = served_tokens(tmp_path, path, "--plugins=moe", *flags)
    assert tokens == greedy_tokens(twin) and log.count("2/2 layers on cpu") == 2


@pytest.mark.slow
@pytest.mark.parametrize("apart", [False, True], ids=["in the file", "in its own file"])
@pytest.mark.parametrize("name", WITH_DRAFTS)
def test_mtp_layers_draft(name, apart, tmp_path):
    """CPU mode cannot speculate with linear attention, so Qwen's draft only sees the prompt."""
    saved = save_original(name, tmp_path / "original")
    path = saved.converted(tmp_path / "M.gguf", *["--no-nextn"] * apart)
    if apart:
        saved.converted(tmp_path / "mtp-M.gguf", "--mtp")
    count = 1 if "qwen" in name else NEW_TOKENS
    answer, _ = generate(tmp_path, dict(model=path, new_tokens=count, reload=path, **speculation()))
    assert (
        answer["tokens"] == answer["after the reload"] == [each[:count] for each in greedy_tokens(saved.twin)]
    )
    assert answer["report"][0]["draft_layers"]["triton"] == 1
