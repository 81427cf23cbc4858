"""Tiny random checkpoints of real families, built with transformers."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

COMMON = dict(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_experts_per_tok=2,
    max_position_embeddings=256,
    tie_word_embeddings=False,
    bos_token_id=1,
    eos_token_id=None,
    pad_token_id=0,
)
LATENT = dict(q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=16, qk_rope_head_dim=16, v_head_dim=32)
GROUPED = dict(
    n_routed_experts=8,
    n_group=4,
    topk_group=2,
    n_shared_experts=1,
    moe_intermediate_size=32,
    first_k_dense_replace=0,
    routed_scaling_factor=2.5,
)
FAMILIES = {
    "mixtral": dict(num_local_experts=4),
    "olmoe": dict(num_experts=6),
    "qwen2_moe": dict(num_experts=6, moe_intermediate_size=32, shared_expert_intermediate_size=48),
    "qwen3_moe": dict(num_experts=6, moe_intermediate_size=32, norm_topk_prob=True),
    "deepseek_v2": dict(GROUPED, **LATENT, topk_method="group_limited_greedy"),
    # Real checkpoints have these two keys, and vLLM needs them.
    "deepseek_v3": dict(GROUPED, **LATENT, topk_method="noaux_tc", scoring_func="sigmoid"),
    "granitemoe": dict(num_local_experts=6),
    "glm4_moe": dict(GROUPED, head_dim=32),
    "gpt_oss": dict(num_local_experts=4, head_dim=32),
    "llama4_text": dict(num_local_experts=4, num_experts_per_tok=1, intermediate_size_mlp=32, head_dim=32),
    "ernie4_5_moe": dict(moe_num_experts=6, moe_k=2, moe_intermediate_size=32, moe_layer_start_index=0),
}
QWEN3_5 = dict(
    num_experts=6,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=48,
    head_dim=32,
    full_attention_interval=2,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, mrope_section=[2, 1, 1], mrope_interleaved=True
    ),
)
PROMPTS = [[5, 17, 99, 3, 42], [(7 * place) % 127 + 1 for place in range(70)]]
NEW_TOKENS = 4


def build(family, **changes):
    """Weights are large enough that the experts decide the tokens, and no bias is left at zero."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval().requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if "norm" not in name:
            tensor.normal_(std=0.1 if "attn" in name else 0.25)
    return model


def greedy_tokens(model, prompts=PROMPTS):
    def continued(prompt):
        tokens = torch.tensor([prompt])
        for _ in range(NEW_TOKENS):
            tokens = torch.cat([tokens, model(tokens, use_cache=False).logits[:, -1:].argmax(2)], 1)
        return tokens[0, len(prompt) :].tolist()

    return [continued(prompt) for prompt in prompts]
