"""These patches are for CPU mode, where vLLM's compiled kernels cannot load and Triton's are interpreted."""

import functools
import pkgutil
from collections.abc import Callable

from .record import Group, Hook, Patch, _wrap

HOST = "vllm_moe_plugin.integrations.vllm.host"
RUNNER = "vllm.v1.worker.gpu"
NATIVE_MOE = "vLLM's standard wheel runs MoE layers on a CPU"
NATIVE_STEPS = "vLLM's standard wheel runs a model on a CPU"
# The model runner's kernels that give the same results on NumPy as in Triton's interpreter, by module.
NUMPY_KERNELS = {
    "input_batch": (
        "_prepare_prefill_inputs_kernel",
        "_prepare_pos_seq_lens_kernel",
        "_combine_sampled_and_draft_tokens_kernel",
        "_get_num_sampled_and_rejected_kernel",
        "_post_update_kernel",
        "_expand_idx_mapping_kernel",
    ),
    "block_table": ("_gather_block_tables_kernel", "_compute_slot_mappings_kernel"),
    "buffer_utils": ("_apply_write_kernel",),
    "sample.bad_words": ("_bad_words_kernel",),
    "sample.gumbel": ("_temperature_kernel",),
    "sample.logit_bias": ("_bias_kernel",),
    "sample.logprob": ("_topk_log_softmax_kernel", "_ranks_kernel"),
    "sample.min_p": ("_min_p_kernel",),
    "sample.penalties": ("_penalties_kernel",),
    "structured_outputs": ("_apply_grammar_bitmask_kernel",),
}


def _ours(name: str) -> Hook:
    """Import a function of CPU mode, named as "module:function". That imports much of vLLM."""
    return pkgutil.resolve_name(f"{HOST}.{name}")


def _replaced_by(name: str) -> Callable[[object], object]:
    return lambda _: _ours(name)


def _surrounded_by(name: str) -> Callable[[object], object]:
    """Have our function called with vLLM's, and then its arguments."""
    return lambda found: _wrap(_ours(name), found)


def _on_numpy(kernel: object) -> object:
    return _ours("numpy_kernels:on_numpy")(kernel)


def _try_on_numpy(target: str) -> None:
    _on_numpy(pkgutil.resolve_name(target))


def _numpy_patch(module: str, kernel: str) -> Patch:
    target = f"{RUNNER}.{module}:{kernel}"
    reason = "Runs it on NumPy, since Triton's interpreter takes milliseconds for each request"
    return Patch(target, reason, NATIVE_STEPS, _on_numpy, probe=functools.partial(_try_on_numpy, target))


ROUTERS = Group(
    "In CPU mode",
    *(
        Patch(
            f"vllm._custom_ops:{name}",
            "vLLM's own routers need it, for the layers left to upstream",
            NATIVE_MOE,
            _replaced_by(f"moe:{name}"),
            ("topk_weights",),
        )
        for name in ("topk_softmax", "topk_sigmoid", "topk_hash_softplus_sqrt")
    ),
)
SAMPLER = Group(
    "In a worker of CPU mode, for sampling",
    Patch(
        "vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON",
        "Chooses torch's top-k and top-p, since the interpreter cannot run that kernel",
        NATIVE_STEPS,
        lambda _: False,
    ),
    Patch(
        f"{RUNNER}.sample.sampler:gumbel_sample",
        "Draws tokens in torch, since the interpreted kernel takes longer than the model",
        NATIVE_STEPS,
        _replaced_by("sampling:gumbel_sample"),
        ("logits", "expanded_idx_mapping", "temperature", "seed", "pos"),
    ),
)
LINEAR_ATTENTION = Group(
    "In a worker of CPU mode, for Qwen's linear attention",
    Patch(
        "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core",
        "Runs it in torch, since the interpreter cannot run its kernels",
        NATIVE_STEPS,
        _replaced_by("linear_attention:gated_delta_rule"),
        ("self", "mixed_qkv", "b", "a", "core_attn_out"),
    ),
)
LAYERS = Group(
    "In a worker of CPU mode, for faster layers",
    Patch(
        "vllm.model_executor.layers.layernorm:RMSNorm.forward_native",
        "Normalises a few tokens in one call to C",
        NATIVE_STEPS,
        _surrounded_by("layers:rms_norm"),
        ("self", "x", "residual"),
    ),
    Patch(
        "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding.forward_native",
        "Rotates a few tokens' queries, and their keys, in one call to C each",
        NATIVE_STEPS,
        _surrounded_by("layers:rotary_embedding"),
        ("self", "positions", "query", "key"),
    ),
)
KERNELS = Group(
    "In a worker of CPU mode, for a faster model runner",
    *(_numpy_patch(module, kernel) for module, kernels in NUMPY_KERNELS.items() for kernel in kernels),
)
IN_WORKERS = {
    "CPU mode's sampler": SAMPLER,
    "CPU mode's linear attention": LINEAR_ATTENTION,
    "CPU mode's faster layers": LAYERS,
    "CPU mode's faster model runner": KERNELS,
}
