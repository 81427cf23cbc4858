"""Data parallelism, LoRA and speculative decoding in real engines."""

import json
import re
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.adapters import ON_EXPERTS, adapted
from tests.engines.engine import assert_kernels_ran, completed, generate, vllm_serve
from tests.engines.test_serve import samples
from tests.engines.watched import CALL
from tests.families import NEW_TOKENS, PROMPTS, build, greedy_tokens
from tests.producers import PRODUCERS, save_packed

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]
EP = "--enable-expert-parallel"


def save_qwen(folder, producer):
    """Gives the model that transformers should run."""
    model = build("qwen3_moe", moe_intermediate_size=64).bfloat16()
    if producer:
        return save_packed(model, folder, *PRODUCERS[producer][1:]).float()
    model.save_pretrained(folder)
    return model.float()


def layers_by_engine(ask, name="vllm_moe_layers"):
    found = [each for each in samples(ask) if each.name == name and each.labels["backend"] == "triton"]
    return {each.labels["engine"]: each.value for each in found}


@pytest.mark.parametrize("flags", [[], [EP]], ids=["dp", "dp and ep"])
@pytest.mark.parametrize("producer", [None, "CT MXFP4"])
def test_data_parallel_ranks_give_the_single_rank_tokens(producer, flags, tmp_path):
    model = save_qwen(tmp_path, producer)
    # In bf16, one rank too breaks a near tie of the 4-bit model the other way.
    flags = "-dp=2", "--plugins=moe", f"--dtype={'float16' if producer else 'bfloat16'}", *flags
    with vllm_serve(log := tmp_path / "log", tmp_path, *flags, backend="triton") as ask:
        assert completed(ask) == greedy_tokens(model)
        assert layers_by_engine(ask) == {"0": 2, "1": 2}
    calls = Counter(re.findall(rf"{CALL} in engine (\d)", log.read_text()))
    assert min(calls["0"], calls["1"]) >= 2 * NEW_TOKENS


@pytest.mark.parametrize("producer", [None, "CT MXFP4"])
def test_adapters_in_one_batch_give_transformers_tokens(producer, tmp_path):
    model, prompt = save_qwen(tmp_path, producer), PROMPTS[0]
    targets = {"first": ON_EXPERTS, "second": ON_EXPERTS, "attention": dict(target_modules=["o_proj"])}
    twins = [adapted(model, tmp_path / name, seed, **targets[name]) for seed, name in enumerate(targets)]
    expected = [greedy_tokens(each, [prompt])[0] for each in (*twins, model)]
    assert len(set(map(tuple, expected))) == 4
    job = dict(model=tmp_path, dtype="float16", prompts=[prompt] * 4, max_num_seqs=4)
    job |= dict(enable_lora=True, max_loras=3, max_lora_rank=8, enable_mixed_moe_lora_format=True)
    answer, log = generate(tmp_path, job | dict(adapters=[*(tmp_path / name for name in targets), None]))
    assert_kernels_ran(log)
    assert answer["tokens"] == expected


def save_with_a_draft(folder):
    """GLM-4.5's layout: the draft is one more layer, with a few tensors of its own."""
    build("glm4_moe", num_hidden_layers=3).save_pretrained(folder)
    tensors, model = load_file(folder / "model.safetensors"), build("glm4_moe", num_nextn_predict_layers=1)
    draft = {name: tensor.clone() for name, tensor in tensors.items() if ".layers.2." in name}
    own = {f"{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.randn(64, 128) / 8
    draft |= {f"model.layers.2.{name}": tensor for name, tensor in own.items()}
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | draft, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("ranks", [1, 2])
def test_multi_token_prediction(ranks, tmp_path):
    model, draft = save_with_a_draft(tmp_path), json.dumps(dict(method="mtp", num_speculative_tokens=1))
    flags = f"-dp={ranks}", "--plugins=moe", f"--speculative-config={draft}"
    with vllm_serve(log := tmp_path / "log", tmp_path, *flags, backend="triton") as ask:
        assert completed(ask) == greedy_tokens(model)
        assert list(layers_by_engine(ask).values()) == [2] * ranks
        assert list(layers_by_engine(ask, "vllm_moe_draft_layers").values()) == [1] * ranks
    assert log.read_text().count("moe plugin: 1/1 draft layers on triton") == ranks
