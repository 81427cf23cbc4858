"""These score pretrained Granite with quantised experts, over 8,192 tokens of Python's reference manual."""

import math
from dataclasses import replace

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engines.engine import generate
from tests.engines.test_granite import GRANITE, manual, quantised_file, tables_of
from tests.ops.cpu_kernels import decoded_by_gguf
from tests.producers import PRODUCERS, save_packed
from tests.quantised import to_fp8
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.ops import Experts, Fp8Weight, GgufWeight, run_experts
from vllm_moe_plugin.ops.backends.linear import PackedMatrix
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.backends.triton import cards

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
PASSAGES = 8
LENGTH = 1024


@pytest.fixture
def granite():
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).requires_grad_(False)


@pytest.fixture
def passages():
    tokens = AutoTokenizer.from_pretrained(GRANITE).encode(manual())
    return torch.tensor(tokens[: PASSAGES * LENGTH]).view(PASSAGES, LENGTH)


def perplexity(model, passages):
    losses = [float(model(each[None], labels=each[None]).loss) for each in passages]
    return math.exp(sum(losses) / len(losses))


@pytest.mark.parametrize("producer", ["CT W4A16", "CT MXFP4", "CT NVFP4 weight-only"])
def test_vllm_equals_transformers_on_the_same_weights(granite, passages, producer, tmp_path):
    twin = save_packed(granite, tmp_path / "model", *PRODUCERS[producer][1:])
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    expected = perplexity(twin, passages)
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
        dict(job, prompts=passages.tolist(), scored=True),
        question,
        backend="cpu",
        time_limit=3000,
    )
    print(f"{producer}: vLLM {math.exp(scored['loss']):.4f}, transformers {expected:.4f}")
    assert "moe plugin: 24/24 layers on cpu" in log
    assert tokenizer.decode(answer["tokens"][0]).startswith(" Par")
    assert abs(math.exp(scored["loss"]) / expected - 1) < 0.005


def packed_tables(path):
    """Read a file's matrices by name. A dense one becomes a table of one expert."""
    found = {}
    for tensor in gguf.GGUFReader(path).tensors:
        if tensor.data.ndim > 1:
            data = torch.tensor(tensor.data).view(torch.uint8)
            found[tensor.name] = GgufWeight(data.view(-1, *data.shape[-2:]), tensor.tensor_type.name)
    return found


def with_rotary_halves_apart(table, head_size):
    """Undo llama.cpp's order of a head's rows, in which each stands beside the one that it rotates with."""
    return table.with_tables(
        lambda data: data.unflatten(1, (-1, head_size // 2, 2)).transpose(2, 3).flatten(1, 3)
    )


def quantised_modules(model, path):
    """Pair each of attention's matrices with its table, and each layer's experts with their `Experts`."""
    tables = packed_tables(path)
    dense = []
    experts = []
    for index, layer in enumerate(model.model.layers):
        own = {
            name.split(".")[2]: table for name, table in tables.items() if name.startswith(f"blk.{index}.")
        }
        attention = layer.self_attn
        dense += [
            (attention.q_proj, with_rotary_halves_apart(own["attn_q"], attention.head_dim)),
            (attention.k_proj, with_rotary_halves_apart(own["attn_k"], attention.head_dim)),
            (attention.v_proj, own["attn_v"]),
            (attention.o_proj, own["attn_output"]),
        ]
        gate = own["ffn_gate_exps"]
        gate_up = GgufWeight(torch.cat([gate.data, own["ffn_up_exps"].data], 1), gate.ggml_type)
        experts.append((layer.block_sparse_moe.experts, Experts(gate_up, own["ffn_down_exps"])))
    return dense, experts


@pytest.mark.parametrize("preset", ["Q4_K_M", "Q2_K", "IQ3_M"])
def test_the_cpu_kernels_keep_the_perplexity_of_the_decoded_weights(granite, passages, preset, tmp_path):
    """The kernels take their tokens in bf16, as when a GGUF file is served. The decoded model is in fp32."""
    dense, experts = quantised_modules(granite, quantised_file(granite, preset, tmp_path))
    for module, table in dense:
        module.weight.copy_(decoded_by_gguf(table)[0])
    for module, packed in experts:
        module.gate_up_proj.copy_(decoded_by_gguf(packed.gate_up))
        module.down_proj.copy_(decoded_by_gguf(packed.down))
    expected = perplexity(granite, passages)

    for module, table in dense:
        matrix = PackedMatrix(table.data[0], table.ggml_type, BACKENDS["cpu"], torch.bfloat16)
        module.forward = lambda x, matrix=matrix: matrix(x[0].bfloat16())[None].float()
    for module, packed in experts:
        module.forward = lambda x, ids, weights, packed=packed: run_experts(
            x.bfloat16(), packed, weights, ids, "cpu"
        ).float()
    actual = perplexity(granite, passages)

    kinds = {table.ggml_type for _, packed in experts for table in packed.matrices}
    print(f"{preset} {sorted(kinds)}: CPU kernels {actual:.4f}, decoded weights {expected:.4f}")
    assert expected < 100, "a model that was put together wrongly would prove nothing"
    assert 0 < abs(actual / expected - 1) < 0.005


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
    rounded = perplexity(granite, passages)
    print(f"unquantised {plain:.4f}, FP8 weights {rounded:.4f}")
    assert 0 < abs(rounded / plain - 1) < 0.02


def test_fp8_activations(granite, passages, monkeypatch):
    """It scores fewer tokens, because only the interpreted kernels round them."""
    plain = perplexity(granite, passages[:1, :300])
    monkeypatch.setattr(cards, "profile_of", lambda _: replace(cards.INTERPRETER, fp8=torch.float8_e4m3fn))
    use_fp8(granite, lambda x, *rest: run_experts(x.bfloat16(), *rest, "triton").float())
    with rounding_as_hardware():
        rounded = perplexity(granite, passages[:1, :300])
    print(f"unquantised {plain:.4f}, FP8 weights and activations {rounded:.4f}")
    assert 0 < abs(rounded / plain - 1) < 0.02
