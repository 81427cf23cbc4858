"""Pretrained Granite. These download 2.7 GB, and print their figures."""

import shutil
import subprocess

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engines.engine import assert_kernels_ran, generate
from vllm_moe_plugin.ops import Experts, GgufWeight, Routing, route, run_experts
from vllm_moe_plugin.ops.testing.compare import row_error, tolerance

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture
def granite():
    return AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).requires_grad_(False)


def tables_of(model):
    return [layer.block_sparse_moe.experts for layer in model.model.layers]


def test_triton_kernels_give_transformers_tokens(granite, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    prompt = tokenizer.encode("The capital of France is")
    expected = granite.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
    job = dict(model=GRANITE, dtype="bfloat16", prompts=[prompt], max_num_batched_tokens=32, max_model_len=32)
    answer, log = generate(tmp_path, job, time_limit=3000)
    print(answer["tokens"][0], repr(tokenizer.decode(answer["tokens"][0])))
    assert_kernels_ran(log, layers=24)
    assert "moe plugin: 24/24 layers on triton" in log and answer["tokens"] == [expected.tolist()]


def write_f16(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "granitemoe")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_logit_scale(config.logits_scaling)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE_MOE, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if known := names.get_name(name, try_suffixes=[".weight"]):
            writer.add_tensor(known, (tensor.half() if tensor.dim() > 1 else tensor.float()).numpy())
    for place, module in enumerate(tables_of(model)):
        tables = (*module.gate_up_proj.chunk(2, 1), module.down_proj)
        for part, table in zip(("gate", "up", "down"), tables, strict=True):
            writer.add_tensor(f"blk.{place}.ffn_{part}_exps.weight", table.half().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_real_q4_k_m_file(granite, tmp_path):
    assert shutil.which("llama-quantize"), "put llama.cpp's tools on PATH; conda-forge has them"
    write_f16(granite, tmp_path / "f16.gguf")
    subprocess.run(["llama-quantize", "f16.gguf", "q4.gguf", "Q4_K_M"], cwd=tmp_path, check=True, stdout=2)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "q4.gguf").tensors}

    def read(place, *parts):
        found = [tensors[f"blk.{place}.ffn_{part}_exps.weight"] for part in parts]
        data, kind = torch.cat([torch.tensor(each.data) for each in found], 1), found[0].tensor_type
        return GgufWeight(data, kind.name), torch.tensor(gguf.dequantize(data.numpy(), kind))

    worst, kinds = {}, set()
    for place, original in enumerate(tables_of(granite)):
        stored, decoded = (
            Experts(*pair) for pair in zip(read(place, "gate", "up"), read(place, "down"), strict=True)
        )
        kinds |= {stored.gate_up.ggml_type, stored.down.ggml_type}
        x, choice = torch.randn(1, 1024), route(torch.randn(1, 32), Routing(8))
        expected = run_experts(x, decoded, *choice, "reference")
        unquantised = Experts(original.gate_up_proj, original.down_proj)
        assert row_error(expected, run_experts(x.bfloat16(), unquantised, *choice)) < 0.25
        for backend in ("torch", "triton"):
            error = row_error(run_experts(x, stored, *choice, backend), expected)
            worst[backend] = max(error, worst.get(backend, 0))
    print(sorted(kinds), worst)
    assert kinds == {"Q4_K", "Q6_K"} and max(worst.values()) < tolerance(torch.float32)
