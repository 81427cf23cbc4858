"""Under EP, vLLM's AWQ, GPTQ and Quark loaders file zero points by global expert id, and as a TP shard."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

MAPS_IDS = "_map_global_expert_id_to_local_expert_id"
LOADERS = ("moe_wna16_weight_loader", "quark_int4_weight_loader")


def mend_loading(method: Any) -> None:
    create = method.create_weights

    def create_weights(layer: Any, *args: Any, **kwargs: Any) -> None:
        create(layer, *args, **kwargs)
        for name, parameter in layer.named_parameters():
            load: Any = getattr(parameter, "weight_loader", None)
            known = name.endswith(("_qzeros", "_zero_point")) and getattr(load, "__name__", "") in LOADERS
            if known and MAPS_IDS not in load.__code__.co_names:
                parameter.weight_loader = functools.update_wrapper(
                    functools.partial(_locally, layer, load), load
                )

    method.create_weights = create_weights


def _locally(
    layer: Any,
    load: Callable[..., Any],
    param: Any,
    loaded_weight: Any,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> Any:
    if (local := getattr(layer, MAPS_IDS)(expert_id)) < 0:
        return False if return_success else None
    with mock.patch.dict(load.__globals__, get_tensor_model_parallel_rank=lambda: layer.moe_config.tp_rank):
        return load(param, loaded_weight, weight_name, shard_id, local, return_success=return_success)
