"""A GGUF file, with nothing beside it, gives transformers' tokens in real vLLM and in llama.cpp."""

import pytest
import torch

from tests import llama_cpp
from tests.engines.engine import COMPILED, assert_kernels_ran, generate, served_tokens
from tests.families import NEW_TOKENS, PROMPTS, greedy_tokens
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


def with_a_draft(tensors, values):
    """The last layer once more."""
    last = values["block_count"] - 1
    own = {name: each.clone() for name, each in tensors.items() if name.startswith(f"blk.{last}.")}
    own |= {
        f"blk.{last}.nextn.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head_norm")
    }
    own[f"blk.{last}.nextn.eh_proj.weight"] = torch.randn(64, 128) / 8
    tensors |= {name.replace(f"blk.{last}.", f"blk.{last + 1}."): each for name, each in own.items()}
    values |= dict(block_count=last + 2, nextn_predict_layers=1)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v3", "qwen3_5_moe_text"])
def test_a_files_mtp_layer_drafts(family, tmp_path):
    """CPU mode cannot speculate with linear attention, so Qwen's draft is only loaded."""
    path = save_gguf(twin := tiny(family), tmp_path / "model.gguf", types_for(family), edit=with_a_draft)
    count = 1 if "qwen" in family else NEW_TOKENS
    job = dict(model=path, new_tokens=count, speculative_config=dict(method="mtp", num_speculative_tokens=1))
    answer, _ = generate(tmp_path, job)
    assert answer["tokens"] == [each[:count] for each in greedy_tokens(twin)]
    assert answer["report"][0]["draft_layers"]["triton"] == 1
