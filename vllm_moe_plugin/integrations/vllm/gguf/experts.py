"""Put a rank's share of a layer's experts where vllm-gguf-plugin's method keeps them."""

import functools
from typing import Any

import torch

from ....ops.formats import GgufPair, GgufWeight
from ....ops.formats.gguf import GGML_TYPES, PLAIN_TYPES
from ....ops.formats.gguf.codebooks import GRIDS, codebook
from ...gguf.file import GgufFile
from ..loading.owning import left_as_loaded
from ..loading.share import experts_here
from ..upstream.features import Way, obstacle
from ..upstream.layer import options_of_experts
from .compare import compare_with_file


def check_experts(file: GgufFile, index: int, names: set[str], layer: Any) -> None:
    """Also takes the layer from that plugin's kernels, if they cannot run it."""
    config, (gate, up, down) = layer.moe_config, file.expert_types(index)
    weights, width = file.expert_tensors(index), config.intermediate_size_per_partition
    if layer.expert_map_manager.num_fused_shared_experts:
        raise ValueError(
            "GGUF's shared experts cannot be fused; unset VLLM_ROCM_USE_AITER_FUSION_SHARED_EXPERTS"
        )
    rows = width * config.tp_size * (2 if weights[0] == weights[1] else 1)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(weights, (config.num_experts, rows, config.hidden_dim))
    shapes[weights[2]] = config.num_experts, config.hidden_dim, width * config.tp_size
    if config.has_bias:
        shapes |= {name.replace(".weight", ".bias"): shape[:2] for name, shape in shapes.items()}
    for name in sorted(names | shapes.keys()):
        if file.tensor(name).shape != shapes.get(name):
            raise file.fault(
                f"has {name} of shape {file.tensor(name).shape}, where the model has "
                f"{shapes.get(name, 'none')}; convert it again"
            )
    if width % (block := GGML_TYPES[down].block_values):
        raise ValueError(
            f"{config.tp_size} ranks would each hold {width} columns of {weights[2]}, which splits {down}'s "
            f"blocks of {block}; pass --enable-expert-parallel, or use fewer ranks"
        )
    lacking = {
        "expert parallelism": layer.use_ep,
        "LoRA": config.is_lora_enabled,
        "biases": config.has_bias,
        f"gate and up in {gate} and {up}": gate != up,
        "MXFP4": "MXFP4" in (gate, down),
    }
    if reason := next((name for name, present in lacking.items() if present), ""):
        if found := obstacle(Way.OWNED, options_of_experts(layer)):
            raise ValueError(
                f"only the plugin's kernels run GGUF experts with {reason}, "
                f"and {found.reason}; {found.way_out}"
            )
        left_as_loaded(layer.quant_method, owned=True)


def expert_bytes(file: GgufFile, index: int, layer: Any) -> int:
    config = layer.moe_config
    whole = sum(file.tensor(name).data.nbytes for name in set(file.expert_tensors(index)))
    return whole * config.num_local_experts // config.num_experts // config.tp_size


def load_experts(file: GgufFile, index: int, layer: Any) -> None:
    config, names, types = layer.moe_config, file.expert_tensors(index), file.expert_types(index)
    rows = experts_here(layer)
    here = sorted(rows, key=rows.__getitem__)
    width, alternating = config.intermediate_size_per_partition, layer.activation.value == "swigluoai"
    first = config.tp_rank * width
    starts = first, first + width * config.tp_size if names[0] == names[1] else first

    def joined(halves: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(halves, 2 if alternating else 1).flatten(1, 2)

    halves = [
        file.stored(name, (here, slice(start, start + width))).view(torch.uint8)
        for name, start in zip(names, starts, strict=False)
    ]
    layer.ggml_pair = None if types[0] == types[1] else (*types[:2], config.hidden_dim, alternating)
    gate, up = map(GgufWeight, halves, types)
    first_table = GgufPair.of(gate, up, alternating).data if layer.ggml_pair else joined(halves)
    share = file.tensor(names[2]).data.shape[2] // config.tp_size
    down = file.stored(
        names[2], (here, slice(None), slice(config.tp_rank * share, (config.tp_rank + 1) * share))
    )
    device = layer.w13_qweight_type.device
    for prefix, name, table in (
        ("w13", names[0], first_table),
        ("w2", names[2], down.view(torch.uint8)),
    ):
        kind = file.tensor(name).kind
        getattr(layer, f"{prefix}_qweight_type").weight_type = int(kind)
        plain = kind.name in PLAIN_TYPES and not (prefix == "w13" and layer.ggml_pair)
        keep(layer, f"{prefix}_qweight", table.view(PLAIN_TYPES[kind.name]) if plain else table, device)
    if config.has_bias:
        gate_bias, up_bias, down_bias = (
            file.decoded(name.replace(".weight", ".bias"))[here] for name in names
        )
        halves = [
            each[:, start : start + width] for each, start in zip((gate_bias, up_bias), starts, strict=True)
        ]
        keep(layer, "w13_bias", joined(halves), device)
        keep(
            layer, "w2_bias", down_bias.zero_() if config.tp_rank else down_bias, device
        )  # the ranks' results are summed
    for name in GRIDS.keys() & types:
        # As a buffer, it comes back after a deep sleep.
        layer.register_buffer(f"codebook_{name}", codebook(name, device), persistent=False)
    layer.compare_with_file = functools.partial(compare_with_file, file, index, layer)


def keep(layer: Any, name: str, table: torch.Tensor, device: torch.device) -> None:
    """In place after a reload, because a captured graph holds its address."""
    held = getattr(layer, name, None)
    if held is None or torch.nn.parameter.is_lazy(held):
        table = layer.home_of_tables(table) if getattr(layer, "home_of_tables", None) else table.to(device)
        layer.register_parameter(name, torch.nn.Parameter(table, requires_grad=False))
    elif (held.shape, held.dtype) == (table.shape, table.dtype):
        held.data.copy_(table)
    else:
        raise ValueError(f"a layer's {name} has another size or type in this file; restart to serve it")
