"""Each model's tiny checkpoint, saved as its makers save it, for llama.cpp's converter to read."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.families import GROUPED, LATENT
from tests.gguf import vocabularies
from tests.gguf.converter import convert
from tests.gguf.vocabularies import Vocabulary
from tests.gguf_files import YARN, tiny

GLM_TOKENS = Vocabulary(("[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"))
QWEN_TOKENS = Vocabulary(("<|endoftext|>", "<|im_end|>"))
FULL_BETWEEN_LINEAR = dict(
    num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"]
)
GPT_OSS_ROPE = YARN | dict(beta_fast=32.0, beta_slow=1.0, truncate=False)
KIMI = dict(
    n_routed_experts=12,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
    routed_scaling_factor=2.827,
    rope_parameters=YARN | dict(rope_theta=5e4, beta_fast=1.0, beta_slow=1.0, mscale=1.0, mscale_all_dim=1.0),
)
DEEPSEEK_V2 = dict(
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
    n_shared_experts=2,
    scoring_func="softmax",
    rope_parameters=YARN | dict(mscale=0.707, mscale_all_dim=0.707),
)


class Original(NamedTuple):
    family: str  # transformers' model type
    splitting: str  # llama.cpp's name for the real model's pre-tokenizer
    changes: dict = {}  # noqa: RUF012
    vocabulary: Vocabulary = Vocabulary()
    save_tokenizer: Callable = vocabularies.save_byte_level
    draft: str = ""  # the prefix of its MTP layer's tensors, if the converter writes them


ORIGINALS = {
    "mixtral": Original("mixtral", "", save_tokenizer=vocabularies.save_byte_fallback),
    "granite": Original("granitemoe", "refact"),
    "olmoe": Original("olmoe", "olmo"),
    "qwen1.5": Original("qwen2_moe", "qwen2"),
    "qwen3": Original("qwen3_moe", "qwen2", dict(head_dim=64, num_key_value_heads=1, rope_parameters=YARN)),
    # No interval gives these layers, so only the header's list of them can.
    "qwen3-next": Original("qwen3_next", "qwen2", FULL_BETWEEN_LINEAR, QWEN_TOKENS, draft="mtp.layers.0"),
    "qwen3.5": Original("qwen3_5_moe_text", "qwen35", FULL_BETWEEN_LINEAR, QWEN_TOKENS, draft="mtp.layers.0"),
    "glm-4.5": Original("glm4_moe", "glm4", vocabulary=GLM_TOKENS, draft="model.layers.3"),
    "glm-4.7-flash": Original("glm4_moe_lite", "glm4", vocabulary=GLM_TOKENS, draft="model.layers.3"),
    "deepseek-v2": Original("deepseek_v2", "deepseek-llm", DEEPSEEK_V2),
    "deepseek-v3": Original("deepseek_v3", "deepseek-v3"),
    "kimi-k2": Original("deepseek_v3", "kimi-k2", KIMI),
    "mistral-large-3": Original(
        "deepseek_v2",
        "",
        GROUPED | LATENT | dict(first_k_dense_replace=1),
        save_tokenizer=vocabularies.save_tekken,
    ),
    "gpt-oss": Original("gpt_oss", "gpt-4o", dict(rope_parameters=GPT_OSS_ROPE)),
    "gemma-4": Original("gemma4_text", "", save_tokenizer=vocabularies.save_byte_fallback),
    "minimax-m2": Original("minimax_m2", "minimax-m2"),
}
WITH_DRAFTS = [name for name, each in ORIGINALS.items() if each.draft]


class Saved(NamedTuple):
    folder: object
    twin: torch.nn.Module  # transformers' model; for Mistral, only the source of its weights
    splitting: str
    options: tuple[str, ...] = ()

    def converted(self, path, *options):
        return convert(self.folder, path, *self.options, *options, splitting=self.splitting)


def save_original(name, folder, vocabulary=None, edit=None, save_tokenizer=None, **changes):
    """`edit` may change transformers' model before it is saved. `changes` are to its config."""
    original = ORIGINALS[name]
    size = (save_tokenizer or original.save_tokenizer)(vocabulary or original.vocabulary, folder)
    twin = tiny(original.family, vocab_size=size, **original.changes | changes)
    if edit:
        edit(twin)
    twin.save_pretrained(folder)
    if original.draft:
        _add_draft(folder, twin.config, original.draft)
    if name == "kimi-k2":
        edit_json(folder / "config.json", model_type="kimi_k2")
    if name == "mistral-large-3":
        _to_mistrals_format(folder, twin.config)
        return Saved(folder, twin, "", ("--mistral-format",))
    return Saved(folder, twin, original.splitting)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensors_in(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def _add_draft(folder, config, prefix):
    """transformers has no MTP layers. This one is a shuffled copy of layer 1, which has full attention."""
    tensors = tensors_in(folder)
    for name, tensor in list(tensors.items()):
        if name.startswith("model.layers.1."):
            tensors[name.replace("model.layers.1", prefix)] = tensor.flip(-1)
    hidden = config.hidden_size
    if prefix.startswith("mtp"):
        joint = "mtp.fc"
        norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    else:
        joint = f"{prefix}.eh_proj"
        norms = [f"{prefix}.enorm", f"{prefix}.hnorm", f"{prefix}.shared_head.norm"]
        tensors[f"{prefix}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{prefix}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors[f"{joint}.weight"] = torch.randn(hidden, 2 * hidden) / 8
    tensors |= {f"{name}.weight": 1 + torch.randn(hidden) / 8 for name in norms}
    save_file(tensors, folder / "model.safetensors")
    count = "mtp_num_hidden_layers" if config.model_type == "qwen3_5_moe_text" else "num_nextn_predict_layers"
    edit_json(folder / "config.json", **{count: 1})


MISTRALS_NAMES = {
    r"model\.embed_tokens": "tok_embeddings",
    "lm_head": "output",
    r"^model\.": "",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attention",
    r"q_(a|b)_proj": r"wq_\1",
    "kv_a_proj": "wkv_a",
    "kv_b_proj": "wkv_b",
    "layernorm": "norm",
    "o_proj": "wo",
    r"mlp\.(?=gate\.|experts|shared)": "",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def _to_mistrals_format(folder, config):
    """As Mistral Large 3 is published. Its temperature and YaRN start early enough for a test's prompt."""
    tensors = {}
    for name, tensor in tensors_in(folder).items():
        for pattern, replacement in MISTRALS_NAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    save_file(tensors, folder / "consolidated.safetensors")
    trained_length = config.max_position_embeddings // 8
    experts = dict(
        num_experts=config.n_routed_experts,
        num_experts_per_tok=config.num_experts_per_tok,
        expert_hidden_dim=config.moe_intermediate_size,
        first_k_dense_replace=config.first_k_dense_replace,
        num_shared_experts=1,
        num_expert_groups=1,
        num_expert_groups_per_tok=1,
        route_every_n=1,
        routed_scale=1.0,
    )
    parameters = LATENT | dict(
        dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_attention_heads,
        head_dim=config.qk_nope_head_dim + config.qk_rope_head_dim,
        norm_eps=1e-6,
        rope_theta=1e4,
        vocab_size=config.vocab_size,
        max_position_embeddings=config.max_position_embeddings,
        moe=experts,
        llama_4_scaling=dict(beta=0.1, original_max_position_embeddings=trained_length),
        yarn=dict(
            alpha=1, beta=32, factor=36, apply_scale=False, original_max_position_embeddings=trained_length
        ),
    )
    (folder / "params.json").write_text(json.dumps(parameters))
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).unlink()
