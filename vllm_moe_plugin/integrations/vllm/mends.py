"""Where vLLM's expert loaders cut or convert a tensor wrongly, give them one that they load rightly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ...ops.checks import Unservable
from . import stored
from .methods import convention_of, has_zero_points, row_of

Load = Callable[..., Any]
LEAST_GROUP = 32


def mend_loading(method: Any) -> None:
    create = method.create_weights

    def create_weights(layer: Any, **options: Any) -> None:
        config, kind = layer.moe_config, row_of(method).kind
        if kind == "int" and convention_of(layer).transposed:
            _check_groups(config, convention_of(layer).group)
        elif kind == "nvfp4":
            _check_groups(config, 16)
        create(layer=layer, **options)
        mends: dict[str, Callable[..., Any]] = {}
        if kind == "mxfp4" and config.intermediate_size % (32 * config.tp_size):
            mends = dict.fromkeys((*stored.DATA, *stored.SCALES, "bias"), _in_whole_blocks)
        elif kind == "int" and convention_of(layer).transposed:
            layer.group_size_div_factor = 1  # `_regrouped` does that
            mends = dict.fromkeys(stored.SCALES, _regrouped)
            mends |= dict.fromkeys(stored.ZEROS if has_zero_points(method) else (), _zero_points)
        for name, parameter in layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")) and (mend := mends.get(name.partition("_")[2])):
                parameter.weight_loader = functools.partial(mend, layer, parameter.weight_loader)

    method.create_weights = create_weights


def _check_groups(config: Any, group: int) -> None:
    """vLLM halves an integer group until it divides the rows, and would cut NVFP4's in two."""
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    if (common := math.gcd(group, *sizes)) < min(group, LEAST_GROUP):
        raise Unservable(
            f"a rank's rows of {sizes[0]} and {sizes[1]} values leave groups of {common}, and the least is "
            f"{min(group, LEAST_GROUP)}; use fewer ranks, or --enable-expert-parallel"
        )


def _in_whole_blocks(
    layer: Any, load: Load, param: Any, tensor: torch.Tensor, name: str, shard: Any, expert: Any, **rest: Any
) -> Any:
    """vLLM cuts codes and scales each into equal parts, so pad the width until those are whole blocks."""
    config, is_bias = layer.moe_config, name.endswith("bias")
    if shard in ("w1", "w3") or (shard == "w2" and not is_bias):
        width, axis = config.intermediate_size, -1 if shard == "w2" or is_bias else -2
        padding = tensor.shape[axis] * (-width % (32 * config.tp_size)) // width
        raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
        tensor = F.pad(raw, (0, padding) if axis == -1 else (0, 0, 0, padding)).view(tensor.dtype)
    return load(param, tensor, name, shard, expert, **rest)


def _in_the_layers_groups(layer: Any, grid: torch.Tensor, shard: str) -> torch.Tensor:
    """[groups, N]. vLLM halves a group until it divides the rows, and the file's last may be short."""
    config, group = layer.moe_config, convention_of(layer).group
    depth = config.intermediate_size if shard == "w2" else config.hidden_dim
    return grid.repeat_interleave(max(1, group // layer.group_size), 0)[: depth // layer.group_size]


def _regrouped(
    layer: Any, load: Load, param: Any, tensor: torch.Tensor, name: str, shard: Any, expert: Any, **rest: Any
) -> Any:
    return load(param, _in_the_layers_groups(layer, tensor, shard), name, shard, expert, **rest)


def _zero_points(
    layer: Any, _: Load, param: Any, tensor: torch.Tensor, name: str, shard: Any, expert: Any, **rest: Any
) -> Any:
    """vLLM files them by global id, as a TP shard under EP, and adds GPTQ's one to either version."""
    config, convention = layer.moe_config, convention_of(layer)
    if (row := layer._map_global_expert_id_to_local_expert_id(expert)) >= 0:
        zeros = stored.unpacked_rows(_in_the_layers_groups(layer, tensor, shard).T, convention)
        zeros = ((zeros + convention.zero_offset) % 2**convention.bits).to(torch.uint8)
        own = zeros.chunk(config.tp_size, 1 if shard == "w2" else 0)[config.tp_rank]
        packed = own if convention.bits == 8 else own[0::2] | own[1::2] << 4
        first = len(packed) if shard == "w3" else 0
        param.data[row, first : first + len(packed)].copy_(packed)
    return row >= 0 if rest.get("return_success") else None
