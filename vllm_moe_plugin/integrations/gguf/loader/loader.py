"""vLLM's model loader for a GGUF file, and for the MTP layers that draft for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.utils.torch_utils import set_default_torch_dtype

from ....settings import logger, printable
from ...vllm import state
from ..file import GgufFile, HubOptions, opened
from ..model.drafts import draft_of
from ..model.layout import Layout
from .quantisation import NAME
from .weights import Weights

DRAFT_FILE = "draft"  # in `model_loader_extra_config`: the name of the draft's file, if the user gave one
SERVED_FILE = "_moe_plugin_gguf"  # where a model keeps its `ServedFile`


class ServedFile(NamedTuple):
    """What a model was last loaded from."""

    folder: str  # of its config
    name: str
    revision: str | None
    outline: dict[str, Any]


def hub_options(engine_or_model: Any, load_config: LoadConfig) -> HubOptions:
    """Read the hub's options from the engine's arguments or the model's config, which name them alike."""
    return HubOptions(
        revision=engine_or_model.revision,
        cache_dir=load_config.download_dir,
        token=engine_or_model.hf_token,
        ignore_patterns=load_config.ignore_patterns,
    )


def draft_file(target: GgufFile, name: str | None, options: HubOptions) -> GgufFile:
    # The revision is of the target's repository.
    return draft_of(target, opened(name, options._replace(revision=None)) if name else None)


class GgufLoader(BaseModelLoader):
    """The loader that is registered with vLLM for GGUF files."""

    def __init__(self, load_config: LoadConfig) -> None:
        super().__init__(load_config)
        if unknown := set(load_config.model_loader_extra_config) - {DRAFT_FILE}:
            raise ValueError(f"GGUF takes no --model-loader-extra-config; drop {', '.join(sorted(unknown))}")

    def download_model(self, model_config: ModelConfig) -> None:
        self._weights(model_config)

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        """Fill a model that vLLM has built, or fill it again. A reload is refused before it writes."""
        weights = self._weights(model_config)
        outline = weights.outline(model)
        serving = vars(model).get(SERVED_FILE)
        if serving:
            _check_unchanged(serving.outline, outline, weights.file)
        elif weights.layout.drafting and not weights.is_draft:
            names = printable(", ".join(weights.layout.drafting))
            logger.info("moe plugin: these tensors load only as an MTP draft: %s", names)
        if serving:
            del model.load_weights  # the refusal below
        try:
            weights.load_into(model)
        finally:
            model.load_weights = _refuse_tensors  # type: ignore[assignment]
        folder = serving.folder if serving else model_config.model
        vars(model)[SERVED_FILE] = ServedFile(folder, _name_of(model_config), model_config.revision, outline)

    def reload_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, model: torch.nn.Module, **_: Any
    ) -> None:
        """Reload in place. vLLM calls this for a draft, and then for its target."""
        try:
            with set_current_vllm_config(vllm_config), set_default_torch_dtype(model_config.dtype):
                self.load_weights(model, model_config)
                process_weights_after_loading(model, model_config, next(model.parameters()).device)
        finally:
            # vLLM has pointed the config at the new file, even one that is refused. The next reload must
            # find the file that serves, and a draft whose `model` is still its target's.
            serving = vars(model)[SERVED_FILE]
            model_config.model = serving.folder
            model_config.model_weights = serving.name
            model_config.revision = serving.revision

    def unbuilt_bytes(self, model: torch.nn.Module, model_config: ModelConfig) -> int:
        """Return the size of the experts and the packed matrices that loading will add to a built model."""
        weights = _weights_in(self._file_of(model_config), model_config)
        return sum(weights.expert_bytes(model).values()) + weights.packed_bytes(model)

    def _weights(self, model_config: ModelConfig) -> Weights:
        file = self._file_of(model_config).downloaded()
        weights = _weights_in(file, model_config)
        if weights.is_draft:
            logger.info("moe plugin: the draft is in %s", printable(str(file.path)))
        return weights

    def _file_of(self, model_config: ModelConfig) -> GgufFile:
        """Find the file with a model's weights, or with a draft's. Nothing is downloaded."""
        if model_config.quantization != NAME:
            raise ValueError(
                f"{model_config.model} is no GGUF file, and its load format is {NAME}; for a draft, add "
                '"draft_load_config": {"load_format": "auto"} to --speculative-config'
            )
        options = hub_options(model_config, self.load_config)
        target = opened(_name_of(model_config), options)
        if model_config.runner_type != "draft":
            return target
        name = self.load_config.model_loader_extra_config.get(DRAFT_FILE)
        return draft_file(target, name, options)


def _weights_in(file: GgufFile, model_config: ModelConfig) -> Weights:
    is_draft = model_config.runner_type == "draft"
    return Weights(Layout(file, of_the_draft=is_draft), is_draft)


def reload_without_vllm(
    vllms_reload: Callable[..., None],
    worker: Any,
    weights_iterator: Any = None,
    weights_path: str | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Stand in for `Worker.reload_weights` before vLLM 0.35, which never calls `reload_model`."""
    if weights_iterator is not None:
        return vllms_reload(worker, weights_iterator, weights_path, *args, **kwargs)
    config = worker.vllm_config
    models = [(worker.get_model(), config.model_config)]
    draft = state.draft_model_of(worker)
    if draft is not None and SERVED_FILE in vars(draft):
        models.insert(0, (draft, config.speculative_config.draft_model_config))
    for model, model_config in models:
        if weights_path is not None:
            model_config.model_weights = weights_path
            model_config.revision = None
        GgufLoader(config.load_config).reload_model(config, model_config, model)


def _refuse_tensors(*_: object) -> None:
    raise ValueError(
        "moe plugin: this model is from a GGUF file, and takes no update in safetensors' layout; "
        "reload it from another GGUF file, or serve the model's safetensors"
    )


def _name_of(model_config: ModelConfig) -> str:
    """Return the name of the model's file.

    For a reload from another file, vLLM empties `model_weights` and names the file as `model`.
    """
    return model_config.model_weights or model_config.model


def _check_unchanged(serving: dict[str, Any], new: dict[str, Any], file: GgufFile) -> None:
    for name in serving | new:
        if serving.get(name) != new.get(name):
            raise file.fault(
                f"has {name} = {new.get(name)}, and the model has {serving.get(name)}; restart to serve it"
            )
