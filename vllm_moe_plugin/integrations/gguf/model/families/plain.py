"""The families whose attention is of one plain kind: Mixtral, Granite, gpt-oss, OLMoE, MiniMax and GLM."""

from ..keys import Config, Keys
from .common import SIGMOID, Family, attention, expert_width, grouped_experts, head_size, rope, sizes


def _local_experts(keys: Keys) -> Config:
    return dict(num_local_experts=keys.get("expert_count"), intermediate_size=expert_width(keys))


def _mixtral(keys: Keys) -> Config:
    return sizes(keys, "mixtral", "MixtralForCausalLM") | attention(keys) | _local_experts(keys)


def _granite(keys: Keys) -> Config:
    scales = dict(
        embedding_multiplier=keys.or_other("embedding_scale", "embedding_multiplier", 1.0),
        residual_multiplier=keys.or_other("residual_scale", "residual_multiplier", 1.0),
        attention_multiplier=keys.get("attention.scale", 0) or head_size(keys) ** -0.5,
        logits_scaling=keys.get("logit_scale"),
    )
    base = sizes(keys, "granitemoe", "GraniteMoeForCausalLM")
    return base | attention(keys) | _local_experts(keys) | scales


def _gpt_oss(keys: Keys) -> Config:
    own = dict(
        sliding_window=keys.get("attention.sliding_window"),
        rope_parameters=rope(keys, truncates=False),
    )
    return sizes(keys, "gpt_oss", "GptOssForCausalLM") | attention(keys) | _local_experts(keys) | own


def _olmoe(keys: Keys) -> Config:
    experts = dict(num_experts=keys.get("expert_count"), intermediate_size=expert_width(keys))
    return sizes(keys, "olmoe", "OlmoeForCausalLM") | attention(keys) | experts


def _minimax(keys: Keys) -> Config:
    keys.expect("expert_gating_func", SIGMOID)
    own = dict(rotary_dim=keys.get("rope.dimension_count"), scoring_func="sigmoid", use_routing_bias=True)
    base = sizes(keys, "minimax_m2", "MiniMaxM2ForCausalLM")
    return base | attention(keys, partly_rotary=True) | _local_experts(keys) | own


def _glm(keys: Keys) -> Config:
    keys.expect("expert_gating_func", SIGMOID)
    own = dict(use_qk_norm=keys.file.has("attn_q_norm.weight"))
    base = sizes(keys, "glm4_moe", "Glm4MoeForCausalLM")
    return base | attention(keys, partly_rotary=True) | grouped_experts(keys) | own


MIXTRAL = Family(("mixtral",), _mixtral, {"ffn_gate_inp": "block_sparse_moe.gate"}, paired_rotary_rows=True)
GRANITE = Family(
    ("granitemoe",), _granite, {"ffn_gate_inp": "block_sparse_moe.router.layer"}, paired_rotary_rows=True
)
GPT_OSS = Family(("gpt_oss",), _gpt_oss, {"ffn_gate_inp": "mlp.router"})
OLMOE = Family(("olmoe",), _olmoe)
MINIMAX_M2 = Family(
    ("minimax_m2",),
    _minimax,
    {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
    },
)
GLM = Family(("glm4_moe",), _glm, draft_layers="num_nextn_predict_layers")
