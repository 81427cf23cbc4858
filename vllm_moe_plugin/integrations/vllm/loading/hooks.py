"""Load a model through any of vLLM's loaders, with the plugin's steps round its reading of the weights."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import extract_layer_index

from ....ops.offload import Pool
from . import offload
from .checkpoint import compare, watch, written

LoadModel = Callable[[], torch.nn.Module]


def load(
    loader: BaseModelLoader, vllm_config: VllmConfig, load_model: LoadModel, offloaded: bool
) -> tuple[torch.nn.Module, Pool | None]:
    """Load the model, and compare it with its checkpoint. Returns it, and its pool if it has one."""
    watched = functools.partial(_load_watched, loader, load_model)
    model, pool = offload.load(loader, vllm_config, watched) if offloaded else (watched(), None)
    compare.compare(compare.layers_of(model))
    return model, pool


def _load_watched(loader: BaseModelLoader, load_model: LoadModel) -> torch.nn.Module:
    """Load the model, with our step between its building and its weights.

    The loader must keep its class, which vLLM asks for, so the step between is set on the object.
    """
    load_format = loader.load_config.load_format

    def load_weights(model: torch.nn.Module, model_config: ModelConfig) -> None:
        del loader.load_weights  # any later call is a reload
        if offload.loading is not None and load_format != offload.GGUF_FORMAT:
            offload.loading.make_room(model)
        with contextlib.nullcontext() if load_format == "dummy" else written.first_load(model):
            loader.load_weights(model, model_config)

    loader.load_weights = load_weights
    try:
        return load_model()
    finally:
        vars(loader).pop("load_weights", None)


def watched_weights(
    weights: Iterable[watch.Named], model_config: ModelConfig, model: torch.nn.Module
) -> Iterable[watch.Named]:
    """Pass a file's tensors on, and tell the layers' watches their names."""
    if model_config.hf_text_config.model_type != "gpt_oss":
        return watch.named(weights)
    layers = compare.layers_of(model)
    return watch.named(
        weights, {extract_layer_index(layer.layer_name): layer.watch for layer in layers if layer.watch}
    )
