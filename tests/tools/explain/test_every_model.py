"""`explain` on every MoE architecture in vLLM's registry for which transformers has a config.

python -m tests.tools.explain.test_every_model prints the tables in docs/models.md.
"""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch

import tests.conftest  # noqa: F401  (chooses the host platform before vLLM is imported)
from tests import explaining
from vllm_moe_plugin.tools import child, main

PAGE = Path(__file__).parents[3] / "docs/models.md"

# transformers' defaults lack keys that checkpoints have and vLLM needs. These are typical values.
ADDED = {
    "afmoe": dict(score_func="sigmoid", route_norm=True, n_group=1, topk_group=1),
    "deepseek_v2": dict(n_group=1, topk_group=1, num_experts_per_tok=6),
    "dots1": dict(
        n_routed_experts=128,
        n_shared_experts=2,
        num_experts_per_tok=6,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    ),
    "gemma4_text": dict(enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704),
    "glm4_moe": dict(head_dim=128),
    "glm4_moe_lite": dict(first_k_dense_replace=1),
    "hunyuan_v1_moe": dict(num_experts=64, moe_topk=8, head_dim=128),
    "hy_v3": dict(first_k_dense_replace=1, expert_hidden_dim=1536, route_norm=True, qk_norm=True),
    "glm5_next_text": dict(
        mhc=False,
        indexer_rope_interleave=True,
        mla_use_nope=True,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    ),
    "glm4v_moe_text": dict(head_dim=128, use_qk_norm=False),
    "qwen3_vl_moe_text": dict(norm_topk_prob=True),
    "deepseek_v3": dict(scoring_func="sigmoid", topk_method="noaux_tc"),
    "deepseek_v32": dict(scoring_func="sigmoid", topk_method="noaux_tc"),
    "glm_moe_dsa": dict(scoring_func="sigmoid", topk_method="noaux_tc"),
    "longcat_flash": dict(mla_scale_q_lora=True, mla_scale_kv_lora=True, zero_expert_type="identity"),
    "inkling_text": dict(
        q_bias=False,
        o_bias=False,
        use_embed_norm=True,
        local_layer_ids=[],
        gate_activation="sigmoid",
        norm_after_topk=True,
        use_global_scale=True,
        use_gate_bias=True,
        final_logit_softcapping=None,
    ),
    "kimi_linear": dict(mla_use_nope=True, first_k_dense_replace=1),
    "lfm2_moe": dict(layer_types=["full_attention"] * 32),
    "mimo_v2_flash": dict(
        hybrid_layer_pattern=[0] * 48, moe_layer_freq=[0] + [1] * 47, layernorm_epsilon=1e-5
    ),
    "minimax_m2": dict(rotary_dim=64, scoring_func="sigmoid", use_routing_bias=True),
    "muse_spark_text": dict(num_shared_experts=0),
    "qwen4_exp_text": dict(
        output_gate_type="sigmoid",
        indexer_budget=2048,
        indexer_compress_ratio=4,
        indexer_head_dim=256,
        indexer_kv_heads=1,
        indexer_n_heads=4,
    ),
}
# The page's words for each error. Any other error reaches the table as it is, and fails the test.
CAUSES = {
    "tokenizer is missing": "it needs the checkpoint's tokenizer",
    "requires FlashInfer": "vLLM runs it only on NVIDIA cards",
    "has no (embed_dim|image_size|output_dim)|'native_patch_size'": "it needs the checkpoint's vision config",
    "with a loop_config": "it needs the checkpoint's loop config",
}


def default_configs():
    import transformers
    from transformers.models.auto import modeling_auto
    from vllm.model_executor.models.registry import ModelRegistry

    mappings = [
        each
        for name, each in vars(modeling_auto).items()
        if name.endswith("_MAPPING_NAMES") and name.startswith("MODEL_")
    ]
    types = {name: kind for mapping in mappings for kind, name in mapping.items() if isinstance(name, str)}
    for architecture in sorted(types.keys() & ModelRegistry.get_supported_archs()):
        kind = getattr(getattr(transformers, architecture), "config_class", None)
        with contextlib.suppress(ValueError, ImportError, TypeError):  # a few have no default
            config = json.loads(
                (kind or transformers.CONFIG_MAPPING[types[architecture]])().to_json_string(False)
            )
            text = config.get("text_config") or config
            text |= ADDED.get(text.get("model_type"), {})
            if re.search(
                r'"(\w*num_experts|num_local_experts|n_routed_experts)": (\[|[2-9]|1\d)', json.dumps(config)
            ):
                yield architecture, config | {"architectures": [architecture]}


def explained(config, *flags):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(out := io.StringIO()):
        Path(folder, "config.json").write_text(json.dumps(config))
        with mock.patch.object(child, "started", explaining.reused):
            main(["explain", folder, "--device", "MI300X", "--memory", "8192", "--json", *flags])
    return json.loads(out.getvalue().replace(folder, "MODEL"))


def outcome(config):
    if "error" in (report := explained(config)):
        causes = (words for pattern, words in CAUSES.items() if re.search(pattern, report["error"]))
        return "Not explained", next(causes, report["error"])
    planned = [each for each in report["layers"] if each["kernels"]]
    return ("Planned", planned[0]["router"]) if planned else ("Left to vLLM", report["layers"][0]["reason"])


def tables():
    """Yield each outcome's heading, and then a row for each router or reason."""
    found = {"Planned": {}, "Left to vLLM": {}, "Not explained": {}}
    for architecture, config in default_configs():
        verdict, detail = outcome(config)
        found[verdict].setdefault(detail.replace("|", "/"), []).append(f"`{architecture}`")
    for verdict, rows in found.items():
        yield f"## {verdict}"
        for detail, architectures in rows.items():
            yield f"| {', '.join(architectures)} | {detail} |"


def true_bytes(architecture, config, text_only):
    """Of the routed experts, the routers and everything else, in transformers' own model."""
    import transformers

    plain = json.loads(
        json.dumps(config), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )
    kind = getattr(transformers, architecture)
    with torch.device("meta"):
        model = kind(kind.config_class.from_dict(plain))
    sizes = {
        name: (each.dim(), 2 * each.numel())
        for name, each in model.named_parameters()
        if not (text_only and re.search("vis|audio|projector", name))
    }
    experts = sum(
        size for name, (dims, size) in sizes.items() if dims == 3 and not re.search("conv|shared|vis", name)
    )
    routers = sum(size for name, (_, size) in sizes.items() if re.search(r"\.(router|gate)\.", name))
    return experts, routers, sum(size for _, size in sizes.values()) - experts - routers


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_each_gives_the_plan_or_the_reason_that_the_docs_list():
    assert list(tables()) == [
        line for line in PAGE.read_text().splitlines() if line.startswith(("| `", "## "))
    ]


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("flags", ["", "--tp 2", "--ep 2", "--dp 2", "--dp 2 --ep 2"])
def test_the_weights_are_within_3_percent_of_transformers_count(flags, monkeypatch):
    monkeypatch.setenv("VLLM_ROCM_MOE_PADDING", "0")  # a checkpoint has no padding between rows
    errors = {}
    for architecture, config in default_configs():
        if "error" not in (report := explained(config, *flags.split())):
            # Inkling's default config lacks the key by which vLLM builds its towers.
            text_only = "--language-model-only" in report["command"] or "Inkling" in architecture
            experts, routers, others = true_bytes(architecture, config, text_only)
            if "--ep" in flags:
                count = report["layers"][0].get("record", {}).get("shape", {})
                experts *= 2 * count["experts"] / count["total"] if count.get("total") else 1
            true = experts / (2 if flags else 1) + others / (2 if flags and "--dp" not in flags else 1)
            true += routers  # every rank has them whole
            errors[architecture] = (
                report["memory"]["expert_bytes"] + report["memory"]["other_weight_bytes"]
            ) / true - 1
    assert len(errors) > 45
    assert {name: error for name, error in errors.items() if abs(error) > 0.03} == {}


if __name__ == "__main__":
    for row in tables():
        print(row, flush=True)
    explaining.close()
