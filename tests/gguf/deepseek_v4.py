"""A tiny DeepSeek V4: as DeepSeek publishes it, as llama.cpp converts it, and as antirez's files have it."""

import json

import gguf
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.gguf.originals import Saved, tensors_in
from tests.gguf.vocabularies import Vocabulary, save_byte_level
from vllm_moe_plugin.ops.formats import GgufWeight
from vllm_moe_plugin.ops.formats.base import FORMATS
from vllm_moe_plugin.ops.measure.samples import Sampler

EXPERTS = 8
HASH_LAYERS = 2
# In the spelling of the published config. Its last ratio is the MTP layer's.
CONFIG = dict(
    hidden_size=256,
    moe_intermediate_size=256,
    num_hidden_layers=5,
    compress_ratios=[0, 0, 4, 128, 4, 0],
    num_hash_layers=HASH_LAYERS,
    num_nextn_predict_layers=1,
    n_routed_experts=EXPERTS,
    n_shared_experts=1,
    num_experts_per_tok=2,
    routed_scaling_factor=1.5,
    norm_topk_prob=True,
    scoring_func="sqrtsoftplus",
    swiglu_limit=1.0,  # low enough to clamp many neurons
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=128,
    o_lora_rank=128,
    o_groups=2,
    sliding_window=128,
    index_n_heads=2,
    index_head_dim=128,
    index_topk=512,
    hc_mult=4,
    hc_sinkhorn_iters=20,
    hc_eps=1e-6,
    rms_norm_eps=1e-6,
    max_position_embeddings=1024,
    rope_theta=10000,
    compress_rope_theta=160000,
    rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=64, beta_fast=32, beta_slow=1),
    tie_word_embeddings=False,
)
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP4_EXPONENT = -5
# By the ends of the tensors' stems. The rest stay in F32, and the hash tables in I32.
ANTIREZS_TYPES = {
    **dict.fromkeys(("attn_q_a", ".attn_kv", "attn_output_a", "attn_output_b", "_shexp", "output"), "Q8_0"),
    **dict.fromkeys(("indexer.attn_q_b", "indexer.proj", "token_embd", "ffn_gate_inp", "_fn"), "F16"),
    **dict.fromkeys(("compressor_kv", "compressor_gate", "compressor_ape"), "F16"),
    "attn_q_b": "Q8_0",
}
EXPERT_TYPES = {"IQ2XXS-w2Q2K": ("IQ2_XXS", "IQ2_XXS", "Q2_K"), "Q4KExperts": ("Q4_K", "Q4_K", "Q4_K")}


def build(vocab_size):
    """Return transformers' model, with no tensor left at a value that would hide a mistake."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("deepseek_v4", vocab_size=vocab_size, **json.loads(json.dumps(CONFIG)))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).argsort(1)[:, : tensor.shape[1]])
        elif ".experts." in name:
            tensor.copy_(FP4_VALUES[torch.randint(1, 8, tensor.shape)] * torch.randn(tensor.shape).sign())
            tensor.mul_(2.0**FP4_EXPONENT)
        elif "norm" in name:
            tensor.normal_(1, 0.1)
        elif tensor.dim() == 1 or "embed" in name:
            tensor.normal_(std=0.5)
        else:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
    return model


def published_tensors(twin, folder):
    """Return transformers' tensors under DeepSeek's own names. transformers restores all but a few."""
    twin.save_pretrained(folder)
    tensors = {}
    for name, tensor in tensors_in(folder).items():
        for saved, published in (
            ("embed_tokens", "embed"),
            ("head.hc", "head"),
            ("attn.norm", "attn.kv_norm"),
        ):
            name = name.replace(saved, published)
        tensors[name.removeprefix("model.")] = tensor
    return tensors


def save_original(folder, vocabulary=Vocabulary()):  # noqa: B008
    twin = build(save_byte_level(vocabulary, folder))
    tensors = published_tensors(twin, folder)
    for name in [name for name in tensors if ".experts." in name]:
        codes = (tensors[name][..., None] == FP4_VALUES * 2.0**FP4_EXPONENT).byte().argmax(-1).byte()
        tensors[name] = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
        scales = torch.full((len(codes), codes.shape[1] // 32), 127 + FP4_EXPONENT, dtype=torch.uint8)
        tensors[name.replace(".weight", ".scale")] = scales
    save_file(tensors, folder / "model.safetensors")
    identity = dict(model_type="deepseek_v4", architectures=["DeepseekV4ForCausalLM"])
    (folder / "config.json").write_text(
        json.dumps(CONFIG | identity | dict(vocab_size=twin.config.vocab_size))
    )
    return Saved(folder, twin, "joyai-llm")


def _twins_tensor(twin, values):
    """Find it by its values, so that no table of names has a part in what is expected."""
    for tensor in twin.state_dict().values():
        for part in (tensor, *(tensor.chunk(2, 1) if tensor.dim() == 3 else ())):
            if part.shape == values.shape and torch.equal(part, values):
                return part
    raise AssertionError("the file has a tensor that transformers' model does not")


def _quantised(values, kind, seed):
    if kind in ("F32", "F16", "Q8_0"):
        return gguf.quantize(values.numpy(), gguf.GGMLQuantizationType[kind])
    # The gguf library only decodes the others, so their blocks are drawn at random.
    return GgufWeight.sample(FORMATS[kind], values.shape, Sampler(values.device, seed), None).data.numpy()


def as_antirezs(converted, twin, path, experts):
    """`experts` is the part of his file's name that gives their types."""
    types = dict(zip(("gate_exps", "up_exps", "down_exps"), EXPERT_TYPES[experts], strict=True))
    return rewritten(converted, twin, path, types | ANTIREZS_TYPES, with_his_header=True)


def rewritten(converted, twin, path, types, with_his_header):
    """Write the converter's F32 file again in other types. `twin` takes the rounded values."""
    reader = gguf.GGUFReader(converted)
    writer = gguf.GGUFWriter(path, "deepseek4")
    left_out = ("swiglu_clamp_shexp", "embedding_length_out") if with_his_header else ()
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")) and not key.endswith(left_out):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    if with_his_header:
        writer.add_uint32("deepseek4.nextn_predict_layers", 1)  # which his block_count leaves out
    for seed, tensor in enumerate(reader.tensors):
        stem = tensor.name.removesuffix(".weight")
        kind = next((kind for ending, kind in types.items() if stem.endswith(ending)), None)
        if kind is None:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        data = _quantised(values, kind, seed)
        rounded = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
        _twins_tensor(twin, values).copy_(torch.tensor(rounded))
        writer.add_tensor(tensor.name, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary_size(path):
    return len(gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].data)
