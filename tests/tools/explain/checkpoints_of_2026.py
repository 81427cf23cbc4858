"""Configs of twelve MoE checkpoints of 2026, written from their sizes and their formats.

None is a copy of the published file, so each comes with its published count of parameters as a check.
"""

import json
from typing import NamedTuple

FP8 = dict(quant_method="fp8", activation_scheme="dynamic", fmt="e4m3", weight_block_size=[128, 128])


class Checkpoint(NamedTuple):
    billions: float  # of parameters, as its makers give them
    expert_bits: float  # for each weight, with its share of the scales
    config: dict

    def saved(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def model(architecture, model_type, **facts):
    return dict(architectures=[architecture], model_type=model_type, dtype="bfloat16", **facts)


def int4_in_groups_of_32(*plain):
    weights = dict(num_bits=4, type="int", symmetric=True, strategy="group", group_size=32)
    return dict(
        quant_method="compressed-tensors",
        format="pack-quantized",
        quantization_status="compressed",
        config_groups=dict(group_0=dict(targets=["Linear"], weights=weights)),
        ignore=list(plain),
    )


def gated_delta_net(layers, hidden, heads, value_heads, experts, top_k, width):
    """The text model of Qwen3-Next and Qwen3.5, in which every fourth layer has full attention."""
    return dict(
        num_hidden_layers=layers,
        layer_types=[*["linear_attention"] * 3, "full_attention"] * (layers // 4),
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
        num_experts=experts,
        num_experts_per_tok=top_k,
        moe_intermediate_size=width,
        shared_expert_intermediate_size=width,
        max_position_embeddings=262144,
    )


def qwen3_5(sizes, **more):
    rope = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25)
    rope |= dict(mrope_interleaved=True, mrope_section=[11, 11, 10])
    text = dict(model_type="qwen3_5_moe_text", vocab_size=248320, rope_parameters=rope)
    text |= dict(mtp_num_hidden_layers=1, mamba_ssm_dtype="float32", dtype="bfloat16", **sizes)
    vision = dict(depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16, patch_size=16)
    vision |= dict(out_hidden_size=sizes["hidden_size"], deepstack_visual_indexes=[])
    return model(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", text_config=text, vision_config=vision, **more
    )


def qwens_fp8(layers, prefix):
    """Its gates and the narrow matrices of linear attention stay in 16 bits."""
    parts = (
        "mlp.gate",
        "mlp.shared_expert_gate",
        *(f"linear_attn.in_proj_{end}" for end in ("a", "b", "ba")),
    )
    plain = [f"{prefix}.layers.{layer}.{part}" for layer in range(layers) for part in parts]
    return FP8 | dict(modules_to_not_convert=["lm_head", "model.visual", *plain])


def latent_attention(heads, query_rank, plain_size, value_size):
    return dict(
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=query_rank,
        kv_lora_rank=512,
        qk_nope_head_dim=plain_size,
        qk_rope_head_dim=64,
        v_head_dim=value_size,
    )


def sigmoid_experts(experts, top_k, width, scale):
    """As DeepSeek V3 has them, in one group."""
    return dict(
        n_routed_experts=experts,
        num_experts_per_tok=top_k,
        moe_intermediate_size=width,
        routed_scaling_factor=scale,
        n_shared_experts=1,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )


def yarn(factor, original_length):
    return dict(
        type="yarn",
        factor=factor,
        original_max_position_embeddings=original_length,
        beta_fast=32,
        beta_slow=1,
    )


CHECKPOINTS = {
    "Qwen3.6-35B-A3B": Checkpoint(35, 16, qwen3_5(gated_delta_net(40, 2048, 16, 32, 256, 8, 512))),
    "Qwen3.5-122B-A10B-GPTQ-Int4": Checkpoint(
        122,
        4.125,
        qwen3_5(
            gated_delta_net(48, 3072, 32, 64, 256, 8, 1024),
            quantization_config=dict(
                quant_method="gptq",
                bits=4,
                group_size=128,
                sym=True,
                desc_act=False,
                dynamic={f"-:.*{part}.*": {} for part in ("attn", "shared_expert", "mtp", "visual")},
            ),
        ),
    ),
    "Qwen3.5-397B-A17B-FP8": Checkpoint(
        397,
        8,
        qwen3_5(
            gated_delta_net(60, 4096, 32, 64, 512, 10, 1024),
            quantization_config=qwens_fp8(60, "model.language_model"),
        ),
    ),
    "Qwen3-Coder-Next-FP8": Checkpoint(
        80,
        8,
        model(
            "Qwen3NextForCausalLM",
            "qwen3_next",
            **gated_delta_net(48, 2048, 16, 32, 512, 10, 512),
            vocab_size=151936,
            rope_theta=5e6,
            partial_rotary_factor=0.25,
            quantization_config=qwens_fp8(48, "model"),
        ),
    ),
    "GLM-4.7-Flash": Checkpoint(
        30,
        16,
        model(
            "Glm4MoeLiteForCausalLM",
            "glm4_moe_lite",
            **latent_attention(20, 768, 192, 256),
            **sigmoid_experts(64, 4, 1536, 1.8),
            num_hidden_layers=47,
            first_k_dense_replace=1,
            num_nextn_predict_layers=1,
            hidden_size=2048,
            intermediate_size=10240,
            vocab_size=154880,
            max_position_embeddings=202752,
            rope_theta=1e6,
        ),
    ),
    "GLM-5-FP8": Checkpoint(
        744,
        8,
        model(
            "GlmMoeDsaForCausalLM",
            "glm_moe_dsa",
            **latent_attention(64, 2048, 192, 256),
            **sigmoid_experts(256, 8, 2048, 2.5),
            num_hidden_layers=78,
            first_k_dense_replace=3,
            num_nextn_predict_layers=1,
            hidden_size=6144,
            intermediate_size=12288,
            index_n_heads=32,
            index_head_dim=128,
            index_topk=2048,
            vocab_size=154880,
            max_position_embeddings=202752,
            rope_parameters=dict(rope_type="default", rope_theta=1e6),
            quantization_config=FP8,
        ),
    ),
    "Kimi-K2.5": Checkpoint(
        1026,
        4.5,
        model(
            "KimiK25ForConditionalGeneration",
            "kimi_k25",
            vision_config=dict(text_hidden_size=7168),
            text_config=model(
                "DeepseekV3ForCausalLM",
                "kimi_k2",
                **latent_attention(64, 1536, 128, 128),
                **sigmoid_experts(384, 8, 2048, 2.827),
                num_hidden_layers=61,
                first_k_dense_replace=1,
                hidden_size=7168,
                intermediate_size=18432,
                vocab_size=163840,
                max_position_embeddings=262144,
                rope_theta=5e4,
                rope_scaling=yarn(64.0, 4096) | dict(mscale=1.0, mscale_all_dim=1.0),
                quantization_config=int4_in_groups_of_32(
                    "lm_head",
                    "re:.*self_attn.*",
                    "re:.*shared_experts.*",
                    r"re:.*mlp\.(gate|up|gate_up|down)_proj",
                ),
            ),
        ),
    ),
    "MiniMax-M2.5": Checkpoint(
        229,
        8,
        model(
            "MiniMaxM2ForCausalLM",
            "minimax_m2",
            num_hidden_layers=62,
            hidden_size=3072,
            intermediate_size=1536,
            num_attention_heads=48,
            num_key_value_heads=8,
            head_dim=128,
            rotary_dim=64,
            num_local_experts=256,
            num_experts_per_tok=8,
            scoring_func="sigmoid",
            use_routing_bias=True,
            vocab_size=200064,
            max_position_embeddings=196608,
            rope_theta=5e6,
            quantization_config=FP8 | dict(modules_to_not_convert=["gate", "lm_head"]),
        ),
    ),
    "DeepSeek-V4-Flash": Checkpoint(
        284,
        4.25,
        model(
            "DeepseekV4ForCausalLM",
            "deepseek_v4",
            **sigmoid_experts(256, 6, 2048, 1.5) | dict(scoring_func="sqrtsoftplus"),
            num_hidden_layers=43,
            num_hash_layers=3,
            num_nextn_predict_layers=1,
            compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
            hidden_size=4096,
            hidden_act="silu",
            swiglu_limit=10.0,
            rms_norm_eps=1e-6,
            num_attention_heads=64,
            num_key_value_heads=1,
            head_dim=512,
            qk_rope_head_dim=64,
            q_lora_rank=1024,
            o_lora_rank=1024,
            o_groups=8,
            sliding_window=128,
            index_n_heads=64,
            index_head_dim=128,
            index_topk=512,
            hc_mult=4,
            hc_sinkhorn_iters=20,
            hc_eps=1e-6,
            vocab_size=129280,
            max_position_embeddings=1048576,
            rope_theta=10000,
            compress_rope_theta=160000,
            rope_scaling=yarn(16, 65536),
            expert_dtype="fp4",
            quantization_config=FP8 | dict(scale_fmt="ue8m0"),
        ),
    ),
    "gemma-4-26B-A4B-it": Checkpoint(
        25.2,
        16,
        model(
            "Gemma4ForConditionalGeneration",
            "gemma4",
            vision_config=dict(num_hidden_layers=27, hidden_size=1152, intermediate_size=4304),
            text_config=dict(
                model_type="gemma4_text",
                num_hidden_layers=30,
                layer_types=[*["sliding_attention"] * 5, "full_attention"] * 5,
                sliding_window=1024,
                hidden_size=2816,
                intermediate_size=2112,
                hidden_size_per_layer_input=0,
                num_attention_heads=16,
                num_key_value_heads=8,
                num_global_key_value_heads=2,
                head_dim=256,
                global_head_dim=512,
                attention_k_eq_v=True,
                enable_moe_block=True,
                num_experts=128,
                top_k_experts=8,
                moe_intermediate_size=704,
                vocab_size=262144,
                max_position_embeddings=262144,
                final_logit_softcapping=30.0,
            ),
        ),
    ),
    "Nemotron-3-Super-120B-A12B-BF16": Checkpoint(
        120,
        16,
        model(
            "NemotronHForCausalLM",
            "nemotron_h",
            **sigmoid_experts(512, 22, 2688, 5.0),
            num_hidden_layers=88,
            hybrid_override_pattern="MEMEMEM*EME" * 8,  # 40 of Mamba, 40 of experts and 8 of attention
            hidden_size=4096,
            moe_latent_size=1024,
            intermediate_size=2688,
            moe_shared_expert_intermediate_size=5376,
            mlp_hidden_act="relu2",
            num_attention_heads=32,
            num_key_value_heads=2,
            head_dim=128,
            mamba_num_heads=128,
            mamba_head_dim=64,
            ssm_state_size=128,
            n_groups=8,
            vocab_size=131072,
            max_position_embeddings=262144,
        ),
    ),
    "Step-3.5-Flash": Checkpoint(
        196,
        16,
        model(
            "Step3p5ForCausalLM",
            "step3p5",
            num_hidden_layers=45,
            layer_types=["full_attention", *["sliding_attention"] * 3] * 11 + ["full_attention"],
            sliding_window=512,
            hidden_size=4096,
            intermediate_size=11264,
            num_attention_heads=64,
            num_attention_groups=8,
            head_dim=128,
            attention_other_setting=dict(
                attention_type="sliding_attention",
                num_attention_heads=96,
                num_attention_groups=8,
                head_dim=128,
            ),
            use_head_wise_attn_gate=True,
            use_moe=True,
            moe_layers_enum=",".join(map(str, range(3, 45))),
            moe_num_experts=288,
            moe_top_k=8,
            moe_intermediate_size=1280,
            share_expert_dim=1280,
            moe_router_activation="sigmoid",
            moe_router_scaling_factor=3.0,
            use_moe_router_bias=True,
            need_fp32_gate=True,
            norm_expert_weight=True,
            swiglu_limits=[*[0.0] * 43, 7.0, 7.0],
            vocab_size=128896,
            max_position_embeddings=262144,
            rope_theta=[5e6, 1e4, 1e4, 1e4] * 11 + [5e6],
        ),
    ),
}
