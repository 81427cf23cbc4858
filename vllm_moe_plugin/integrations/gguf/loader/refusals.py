"""What rules out serving a file, as far as its header and the engine's arguments show."""

from vllm import EngineArgs, __version_tuple__
from vllm.platforms import current_platform

from ..file import GgufFile
from ..model.keys import Config
from .quantisation import NAME

V4_HEAD_SIZE = 512
V4_ROTARY_SIZE = 64
# What any family's header and config both say.
SIZES = {
    "expert_used_count": "num_experts_per_tok",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}


def check_is_a_model(file: GgufFile) -> None:
    if file.architecture == "clip":
        raise file.fault("is a vision projector; pass the model's own file")
    if file.is_only_a_draft:
        raise file.fault("holds only a draft's layers; pass the model's own file")


def check_foreign_config(config: Config, file: GgufFile) -> None:
    """Refuse a config that does not describe this file.

    vllm-gguf-plugin will build the model by that config, and never look at the header.
    """
    for key, name in SIZES.items():
        stated = file.option(key)
        if type(stated) is int and config.get(name) not in (None, stated):
            raise file.fault(
                f"has {key} = {stated}, and its config has {name} = {config[name]}; pass the model's own"
            )


def check_arguments(arguments: EngineArgs, file: GgufFile, config: Config) -> None:
    """Refuse the engine's options that cannot work with this file."""
    if arguments.enable_eplb:
        raise file.fault("is GGUF, whose experts EPLB cannot move; drop --enable-eplb, or use safetensors")
    for flag, value in (("--load-format", arguments.load_format), ("--quantization", arguments.quantization)):
        if value not in (None, "auto", "gguf", NAME):
            raise file.fault(f"is GGUF, and {flag} is {value}; drop the flag")
    if config["model_type"] == "deepseek_v4" and (missing := _missing_for_deepseek_v4(config)):
        raise file.fault(f"is DeepSeek V4, and {missing}")


def _missing_for_deepseek_v4(config: Config) -> str:
    """Return what vLLM lacks for this model's attention. It would say so only at the first token."""
    if not current_platform.is_rocm():
        return (
            "its attention is served from GGUF only by vLLM's ROCm build, not in CPU mode or on other "
            "devices; use a Radeon, an MI300 or an MI350"
        )
    if (config["head_dim"], config["qk_rope_head_dim"]) != (V4_HEAD_SIZE, V4_ROTARY_SIZE):
        return (
            f"its heads are {config['head_dim']} wide with {config['qk_rope_head_dim']} rotary, where vLLM's "
            f"kernels take {V4_HEAD_SIZE} with {V4_ROTARY_SIZE}; use llama.cpp"
        )
    from vllm._aiter_ops import IS_AITER_FOUND, rocm_aiter_ops
    from vllm.platforms import rocm

    # As vLLM's SparseAttnIndexer.forward_hip decides.
    needs_no_aiter = rocm.on_gfx950() or (rocm.on_gfx11() and __version_tuple__[:2] < (0, 34))
    if needs_no_aiter or rocm_aiter_ops.is_enabled() or rocm_aiter_ops.is_rdna_aiter_enabled():
        return ""
    if not (rocm.on_mi3xx() or rocm.on_rdna()):
        return "vLLM has no kernel for its sparse attention on this card; use a Radeon, an MI300 or an MI350"
    install = "" if IS_AITER_FOUND else "install AMD's aiter package, and "
    return f"its sparse attention needs AITER on this card; {install}set VLLM_ROCM_USE_AITER=1"
