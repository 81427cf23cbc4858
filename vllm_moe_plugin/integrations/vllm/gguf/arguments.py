"""Point an engine's arguments at the config and the tokenizer that a file's header stands for."""

import types
from pathlib import Path
from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm_gguf_plugin import plugin
from vllm_gguf_plugin.loader import GGUFModelLoader

from ....settings import logger, printable
from ...gguf.families import FAMILIES, describes
from ...gguf.file import GgufFile, opened
from ...gguf.folder import folder_for

# What any family's header and config both say.
SIZES = {
    "expert_used_count": "num_experts_per_tok",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
}


def file_of(reference: str, load_config: Any, revision: str | None = None) -> GgufFile:
    """A path, FOLDER:TYPE or a hub name, which is downloaded."""
    model = types.SimpleNamespace(model_weights=reference, model=reference, revision=revision)
    is_path = Path(reference).expanduser().is_file() or reference.startswith(("/", ".", "~"))
    return opened(
        reference
        if is_path and reference.endswith(".gguf")
        else GGUFModelLoader(load_config)._prepare_weights(model)
    )


def use_header(arguments: Any) -> None:
    """vllm-gguf-plugin may or may not have moved the file's name to `model_weights` yet."""
    reference = arguments.model_weights or arguments.model
    if not plugin._is_gguf_reference(reference):
        return
    file = file_of(reference, arguments.create_load_config(), arguments.revision)
    if file.architecture == "clip":
        raise file.fault("is a vision projector; pass the model's own file")
    if file.is_dense:
        return
    for projector in file.path.parent.glob("*mmproj*.gguf") if file.architecture in FAMILIES else ():
        logger.warning(
            "moe plugin: %s is not loaded, so the model takes only text", printable(projector.name)
        )
    if plugin._is_gguf_reference(arguments.tokenizer):
        arguments.tokenizer = None
    source = arguments.hf_config_path or arguments.tokenizer or str(file.path.parent)
    config, generation = (
        get_hf_file_to_dict(name, source) or {} for name in ("config.json", "generation_config.json")
    )
    if file.architecture not in FAMILIES and config:
        _check_beside(config, file)
        return
    beside = Path(source, "tokenizer_config.json").is_file() and describes(config, file)
    if arguments.tokenizer is None and beside and source != getattr(arguments, "made_from_header", None):
        arguments.tokenizer = source
    with_tokenizer = arguments.tokenizer is None and not arguments.skip_tokenizer_init
    arguments.hf_config_path = arguments.made_from_header = str(
        folder_for(file, with_tokenizer, config, generation)
    )
    if arguments.model != reference:
        arguments.model = arguments.hf_config_path
    drafting = arguments.speculative_config or {}
    if "mtp" in (drafting.get("method") or getattr(arguments, "spec_method", None) or ""):
        # vLLM would look for the draft's config beside the file.
        arguments.speculative_config = dict(model=arguments.hf_config_path, quantization="gguf") | drafting


def _check_beside(config: dict[str, Any], file: GgufFile) -> None:
    """The family is vllm-gguf-plugin's to load, by that config."""
    for key, name in SIZES.items():
        if (
            (given := config.get(name)) is not None
            and type(file.option(key)) is int
            and given != file.option(key)
        ):
            raise file.fault(
                f"has {key} = {file.option(key)}, and its config has {name} = {given}; pass the model's own"
            )
