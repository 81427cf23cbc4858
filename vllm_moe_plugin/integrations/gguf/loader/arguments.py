"""Point an engine's arguments at this loader, and at the config and the tokenizer that a header stands for.

Only headers are read here. The workers download a model, as they do one in safetensors.
"""

import re
from pathlib import Path
from typing import Any

from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, list_filtered_repo_files

from ....settings import logger, printable
from ..file import GgufFile, HubOptions, is_gguf_name, opened
from ..file.choice import PROJECTOR, models_in
from ..file.names import REPOSITORY
from ..file.places import Folder
from ..model.drafts import draft_layer_count
from ..model.families import FAMILIES, config_of, describes, family_of
from ..model.folder import folder_for
from ..model.keys import Config
from ..model.layout import Layout
from .loader import DRAFT_FILE, draft_file, hub_options
from .quantisation import NAME, GgufConfig
from .refusals import check_arguments, check_foreign_config, check_is_a_model

OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".tensors")


def use_header(arguments: EngineArgs) -> None:
    """Do nothing unless the model is a GGUF file. A second call does nothing."""
    if arguments.load_format == NAME and arguments.model_weights:
        return
    # vllm-gguf-plugin wraps the same method, and may have moved the name to `model_weights` already.
    name = str(arguments.model_weights or arguments.model)
    is_named = is_gguf_name(name)
    if not (is_named or _holds_only_gguf(name, arguments)):
        return
    options = hub_options(arguments, arguments.create_load_config())
    file = opened(name, options)
    is_ours = file.architecture in FAMILIES and not file.is_dense
    if not (is_named or is_ours):
        return
    check_is_a_model(file)
    if arguments.tokenizer and is_gguf_name(arguments.tokenizer) and not file.is_dense:
        arguments.tokenizer = None
    if is_ours:
        _use_this_loader(arguments, name, file, options)
    else:
        _leave_to_that_plugin(arguments, file)


def point_the_draft(config: VllmConfig) -> None:
    """Tell an MTP draft's config the name of its target's file, as vLLM leaves that out."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    if draft and draft.quantization == NAME:
        for field in ("model_weights", "revision", "hf_token"):
            setattr(draft, field, getattr(config.model_config, field))


def _holds_only_gguf(name: str, arguments: EngineArgs) -> bool:
    """Say whether a bare FOLDER or OWNER/REPO has a GGUF model, and no weights that vLLM would load."""
    if arguments.load_format not in ("auto", "gguf"):
        return False
    if Path(name).is_dir():
        listing = [each.name for each in Path(name).iterdir()] + Folder(Path(name)).listing()
    elif re.fullmatch(REPOSITORY, name):
        listing = list_filtered_repo_files(name, ["*"], arguments.revision, token=arguments.hf_token)
    else:
        return False
    return bool(models_in(listing)) and not any(each.endswith(OTHER_WEIGHTS) for each in listing)


def _other_source(arguments: EngineArgs, file: GgufFile) -> str | None:
    """Return the folder or the repository in which the original model's config may be."""
    beside = str(file.path.parent) if isinstance(file.place, Folder) else None
    return arguments.hf_config_path or arguments.tokenizer or beside


def _read_json(name: str, source: str | None) -> Config:
    return (get_hf_file_to_dict(name, source) if source else None) or {}


def _leave_to_that_plugin(arguments: EngineArgs, file: GgufFile) -> None:
    if not file.is_dense:
        config = _read_json("config.json", _other_source(arguments, file))
        if not config:
            family_of(file)  # refuses it by name
        check_foreign_config(config, file)
    # Its own search finds no file in a subfolder, and may take a projector or a draft.
    arguments.model_weights = str(file.downloaded().sources[0].path)


def _use_this_loader(arguments: EngineArgs, name: str, file: GgufFile, options: HubOptions) -> None:
    source = _other_source(arguments, file)
    other = _read_json("config.json", source)
    is_same_model = describes(other, file)
    config = config_of(file, other)
    check_arguments(arguments, file, config)
    config["quantization_config"] = GgufConfig.entry_for(Layout(file))
    for projector in file.neighbours(PROJECTOR):
        said = "moe plugin: %s is not loaded, so the model takes only text"
        logger.warning(said, printable(projector.name))

    draft = _take_the_draft(arguments, file, options)
    if key := family_of(file).draft_layers:
        config[key] = draft_layer_count(draft or file)
    has_own_tokenizer = source and is_same_model and Path(source, "tokenizer_config.json").is_file()
    if arguments.tokenizer is None and has_own_tokenizer:
        arguments.tokenizer = source
    generation = _read_json("generation_config.json", source) if is_same_model else {}
    with_tokenizer = arguments.tokenizer is None and not arguments.skip_tokenizer_init
    folder = str(folder_for(file, config, generation, with_tokenizer))

    arguments.model = folder
    arguments.model_weights = name
    arguments.served_model_name = arguments.served_model_name or [name]
    arguments.hf_config_path = None
    arguments.config_format = "hf"
    arguments.load_format = NAME
    arguments.quantization = NAME
    if draft:
        # With its target's own folder as its model, vLLM also reloads it with its target.
        arguments.speculative_config.update(method="mtp", model=folder, quantization=NAME)


def _take_the_draft(arguments: EngineArgs, target: GgufFile, options: HubOptions) -> GgufFile | None:
    """Return the file with the MTP layers, if they are asked for, and pass its name on to the loader."""
    speculation: dict[str, Any] = dict(arguments.speculative_config or {})
    method = speculation.get("method") or arguments.spec_method or ""
    named = speculation.get("model") or arguments.spec_model
    is_gguf = is_gguf_name(named) if named else "mtp" in method
    if not is_gguf:
        return None
    if method and "mtp" not in method:
        raise ValueError(f'a GGUF draft loads only as MTP layers, and its method is {method}; use "mtp"')
    draft = draft_file(target, named, options)
    Layout(draft, of_the_draft=True)  # refuses unknown tensors before the target loads
    arguments.speculative_config = speculation
    arguments.spec_method = None
    arguments.spec_model = None
    if named:
        arguments.model_loader_extra_config = {**arguments.model_loader_extra_config, DRAFT_FILE: named}
    return draft
