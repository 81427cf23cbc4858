"""What the plugin adds to vLLM's loading of a model, and of each of its layers."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.models.utils import extract_layer_index
from vllm.platforms import current_platform

from ...ops.checks import Unsupported
from . import gaudi, gptq, offload, owning
from .checkpoint import compare, watch
from .mends import mend_loading
from .methods import method_of, row_of
from .report import draft_of


def method_for(layer: Any, vllms: Callable[[], Any]) -> Any:
    choose: Callable[[Any, Callable[[], Any]], Any] = owning.method_for
    if offload.loading is not None:
        choose = offload.loading.method_for
    elif current_platform.device_name == "hpu" and "vllm_gaudi.ops" in sys.modules:
        choose = gaudi.method_for
    elif type(current_platform).__name__ == "HostPlatform":
        choose = owning.plain_method_for
    method = choose(layer, lambda: gptq.with_its_rule(layer, vllms()))
    with contextlib.suppress(Unsupported):
        if row_of(method).kind != "gguf":
            mend_loading(method)
            watch.watch_loading(method)
    return method


def watch_loader(loader: Any) -> None:
    kind = type(loader)

    def load_weights(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        if (
            offload.loading is not None
            and offload.loading.budget is None
            and loader.load_config.load_format != offload.GGUF_FORMAT
        ):
            offload.loading.make_room(model)
        dummy = loader.load_config.load_format == "dummy"
        with contextlib.nullcontext() if dummy else compare.first_load(model):
            del loader.load_weights  # any later call is a reload
            return kind.load_weights(loader, model, *args, **kwargs)

    loader.load_weights = load_weights


def watched_weights(weights: Any, model_config: Any, model: torch.nn.Module) -> Any:
    is_gpt_oss = model_config.hf_text_config.model_type == "gpt_oss"
    layers = [each for each in compare.layers_of(model) if is_gpt_oss and watch.watch_of(each)]
    return watch.named(weights, {extract_layer_index(each.layer_name): each for each in layers})


def compare_after_reload(worker: Any) -> None:
    for model in filter(None, (worker.get_model(), draft_of(worker))):
        for layer in compare.layers_of(model):
            # vLLM may process a layer before its last scales have come.
            if getattr(method_of(layer), "as_loaded", False):
                method_of(layer).process_weights_after_loading(layer)
        compare.compare(model)


def load(loader: Any, vllm_config: Any, load_model: Callable[[], Any], offloaded: bool) -> Any:
    def watched() -> Any:
        watch_loader(loader)
        try:
            return load_model()
        finally:
            vars(loader).pop("load_weights", None)

    model = offload.load(loader, vllm_config, watched) if offloaded else watched()
    compare.compare(model)
    return model
