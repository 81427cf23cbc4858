"""Pretrained Granite with quantised experts, over 8,192 tokens of Python's reference manual."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engines.engine import generate
from tests.engines.test_granite import GRANITE, manual, tables_of
from tests.producers import PRODUCERS, save_packed
from tests.quantised import to_fp8
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.ops import Experts, Fp8Weight, run_experts
from vllm_moe_plugin.ops.backends.triton import cards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
PASSAGES, LENGTH = 8, 1024


@pytest.fixture
def granite():
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
def passages():
    return torch.tensor(AutoTokenizer.from_pretrained(GRANITE).encode(manual())[: PASSAGES * LENGTH]).view(
        PASSAGES, LENGTH
    )


def perplexity(model, passages):
    return math.exp(
        sum(float(model(each[None], labels=each[None]).loss) for each in passages) / len(passages)
    )


@pytest.mark.parametrize("producer", ["CT W4A16", "CT MXFP4", "CT NVFP4 weight-only"])
def test_vllm_equals_transformers_on_the_same_weights(granite, passages, producer, tmp_path):
    twin = save_packed(granite, tmp_path / "model", *PRODUCERS[producer][1:])
    tokenizer, expected = AutoTokenizer.from_pretrained(GRANITE), perplexity(twin, passages)
    job = dict(
        model=tmp_path / "model",
        max_model_len=LENGTH + 1,
        max_num_batched_tokens=4 * LENGTH,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 29,
    )
    question = dict(job, prompts=[tokenizer.encode("The capital of France is")], new_tokens=1)
    scored, answer, log = generate(
        tmp_path,
        dict(job, prompts=passages.tolist(), scored=True, worker_cls="tests.engines.watched.ScoringWorker"),
        question,
        backend="cpu",
        time_limit=3000,
    )
    print(f"{producer}: vLLM {math.exp(scored['loss']):.4f}, transformers {expected:.4f}")
    assert "moe plugin: 24/24 layers on cpu" in log and tokenizer.decode(answer["tokens"][0]).startswith(
        " Par"
    )
    assert abs(math.exp(scored["loss"]) / expected - 1) < 0.005


def in_block_fp8(table):
    data, scale, _ = zip(*(to_fp8(matrix, 128, 128) for matrix in table), strict=True)
    return Fp8Weight(torch.stack(data), torch.stack(scale), (128, 128))


def use_fp8(model, run):
    for module in tables_of(model):
        experts = Experts(*map(in_block_fp8, (module.gate_up_proj, module.down_proj)))
        module.forward = lambda x, ids, weights, experts=experts: run(x, experts, weights, ids)


def test_fp8_weights(granite, passages):
    plain = perplexity(granite, passages)
    use_fp8(granite, run_experts)
    print(f"unquantised {plain:.4f}, FP8 weights {(rounded := perplexity(granite, passages)):.4f}")
    assert 0 < abs(rounded / plain - 1) < 0.02


def test_fp8_activations(granite, passages, monkeypatch):
    """On fewer tokens, because only the interpreted kernels round them."""
    plain = perplexity(granite, passages[:1, :300])
    monkeypatch.setattr(cards, "profile_of", lambda _: replace(cards.INTERPRETER, fp8=torch.float8_e4m3fn))
    use_fp8(granite, lambda x, *rest: run_experts(x.bfloat16(), *rest, "triton").float())
    with rounding_as_hardware():
        rounded = perplexity(granite, passages[:1, :300])
    print(f"unquantised {plain:.4f}, FP8 weights and activations {rounded:.4f}")
    assert 0 < abs(rounded / plain - 1) < 0.02
