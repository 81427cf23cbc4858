"""Where vLLM's expert loaders cut or convert a tensor wrongly, give them one that they load rightly."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from ....ops.checks import Unservable
from ..upstream.methods import entry_for, has_zero_points, method_of
from . import stored
from .conventions import convention_of
from .share import MXFP4_BLOCK

LEAST_GROUP = 32
NVFP4_BLOCK = 16


class Arrival(NamedTuple):
    """One tensor of one expert, on its way from the file into a parameter. The order is vLLM's."""

    param: torch.nn.Parameter
    tensor: torch.Tensor
    name: str  # the parameter's, after the layer's
    shard: str  # "w1" for the gate, "w3" for up and "w2" for down
    expert: int


Load = Callable[[Arrival], bool]  # it returns whether this rank took the tensor


def prepare_sizes(method: FusedMoEMethodBase, config: FusedMoEConfig) -> None:
    """Refuse a cut that would split the method's groups, or widen it to whole blocks. Nothing is made yet."""
    kind = entry_for(method).kind
    if _is_regrouped(method):
        _check_groups(config, convention_of(method).group)
    elif kind == "nvfp4":
        _check_groups(config, NVFP4_BLOCK)
    elif _splits_blocks(method, config):
        # vLLM cuts LoRA adapters by this width, and its kernels take what lies beyond for padding.
        blocks = math.ceil(config.intermediate_size / config.tp_size / MXFP4_BLOCK)
        config.intermediate_size_per_partition_unpadded = blocks * MXFP4_BLOCK


def mended(layer: RoutedExperts, ending: str, load: Load) -> Load:
    """Return the way to load the layer's tensors of that ending, which is `load` unless that goes wrong."""
    method = method_of(layer)
    if _splits_blocks(method, layer.moe_config) and ending in (*stored.DATA, *stored.SCALES, "bias"):
        return functools.partial(_in_whole_blocks, layer.moe_config, load)
    if not _is_regrouped(method):
        return load
    if ending in stored.SCALES:
        layer.group_size_div_factor = 1  # or vLLM would repeat the scales a second time
        return lambda arrival: load(arrival._replace(tensor=_in_the_layers_groups(layer, arrival)))
    if ending in stored.ZEROS and has_zero_points(method):
        return functools.partial(_load_zero_points, layer)
    return load


def _is_regrouped(method: FusedMoEMethodBase) -> bool:
    return entry_for(method).kind == "int" and convention_of(method).transposed


def _splits_blocks(method: FusedMoEMethodBase, config: FusedMoEConfig) -> bool:
    return (
        entry_for(method).kind == "mxfp4" and config.intermediate_size % (MXFP4_BLOCK * config.tp_size) != 0
    )


def _check_groups(config: FusedMoEConfig, group: int) -> None:
    """Refuse a split that does not keep the groups of scales whole.

    vLLM halves an integer group until it divides the rows, and would cut NVFP4's in two.
    """
    hidden = config.hidden_dim
    width = config.intermediate_size_per_partition
    common = math.gcd(group, hidden, width)
    least = min(group, LEAST_GROUP)
    if common < least:
        raise Unservable(
            f"a rank's rows of {hidden} and {width} values leave groups of {common}, and the least is "
            f"{least}; use fewer ranks, or --enable-expert-parallel"
        )


def _in_whole_blocks(config: FusedMoEConfig, load: Load, arrival: Arrival) -> bool:
    """Load a tensor so that each rank gets whole blocks of it.

    vLLM cuts codes and scales each into equal parts, so pad the width until those are whole blocks.
    """
    is_bias = arrival.name.endswith("bias")
    has_the_width = arrival.shard in ("w1", "w3") or (arrival.shard == "w2" and not is_bias)
    if not has_the_width:
        return load(arrival)
    tensor = arrival.tensor
    axis = -1 if arrival.shard == "w2" or is_bias else -2
    missing_values = -config.intermediate_size % (MXFP4_BLOCK * config.tp_size)
    padding = tensor.shape[axis] * missing_values // config.intermediate_size
    raw = tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor
    padded = F.pad(raw, (0, padding) if axis == -1 else (0, 0, 0, padding))
    return load(arrival._replace(tensor=padded.view(tensor.dtype)))


def _in_the_layers_groups(layer: RoutedExperts, arrival: Arrival) -> torch.Tensor:
    """Return [groups, N]. vLLM halves a group until it divides the rows, and the file's last may be short."""
    config = layer.moe_config
    depth = config.intermediate_size if arrival.shard == "w2" else config.hidden_dim
    group = min(convention_of(method_of(layer)).group, depth)  # one may cover the whole row
    repeats = math.ceil(group / layer.group_size)
    return arrival.tensor.repeat_interleave(repeats, 0)[: depth // layer.group_size]


def _load_zero_points(layer: RoutedExperts, arrival: Arrival) -> bool:
    """Load one expert's zero points ourselves.

    vLLM files them by global id, as a TP shard under EP, and adds GPTQ's one to either version.
    """
    row = layer._map_global_expert_id_to_local_expert_id(arrival.expert)
    if row < 0:
        return False
    config = layer.moe_config
    convention = convention_of(method_of(layer))
    zeros = stored.unpacked_rows(_in_the_layers_groups(layer, arrival).T, convention)
    zeros = ((zeros + convention.zero_offset) % 2**convention.bits).to(torch.uint8)
    own = zeros.chunk(config.tp_size, 1 if arrival.shard == "w2" else 0)[config.tp_rank]
    packed = own if convention.bits == 8 else own[0::2] | own[1::2] << 4
    first = len(packed) if arrival.shard == "w3" else 0
    arrival.param.data[row, first : first + len(packed)].copy_(packed)
    return True
