"""A vLLM layer's parameters as `Experts`: always by name, so that a reload leaves nothing stale."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.fused_moe_router import FusedMoERouter

from ....ops.checks import Unsupported
from ....ops.formats import (
    ExLlamaWeight,
    Fp4Weight,
    Fp8Weight,
    GgufPair,
    GgufWeight,
    ShuffledFp8Weight,
    ShuffledWeight,
    Weight,
)
from ....ops.formats.fp8 import Fp8WeightByExpert
from ....ops.formats.gguf import GGML_TYPES
from ....ops.formats.integer import LoadedIntWeight
from ....ops.spec import Activation, Experts
from . import fields
from .layer import ending_of, refuse_unknown, tables_by_name
from .methods import (
    bits_of,
    entry_for,
    fp8_block_of,
    has_zero_points,
    is_owned,
    is_readable,
    kernel_of,
    method_of,
)


class Storage(NamedTuple):
    """How a layer's matrices are stored."""

    kind: str
    # What follows w13_ and w2_ in the parameters' names.
    data: str
    scale: str
    zero: str = ""
    shuffled: bool = False
    transposed: bool = False
    block: tuple[int, int] | None = None
    bits: int = 8
    exllama: bool = False  # whether a word's eight columns are in ExLlama's order


def find_storage(layer: RoutedExperts) -> Storage:
    """Work out the layout from the layer's method and its tables' names. Raises Unsupported."""
    method = method_of(layer)
    kind = entry_for(method).kind
    kernel = kernel_of(method)
    is_plain = kind in ("dense", "fp8")
    shuffled = kernel == "AITER" and is_plain and _has_aiters_plain_layout(layer)
    if not (shuffled or is_readable(method)):
        way_out = "pass --moe-backend triton" if is_plain else "set VLLM_MOE_PLUGIN_BACKEND=triton"
        raise Unsupported(
            f"{kernel} has taken the weights, in a layout of its own; {way_out} to use the plugin"
        )
    unknown = [name for name in tables_by_name(layer) if ending_of(name) not in fields.TABLES]
    refuse_unknown(tuple(f"the tensor {name}" for name in unknown))

    def named(*endings: str) -> str:
        return next((ending for ending in endings if _table(layer, f"w2_{ending}") is not None), "")

    # vllm-gaudi renames the scales of compressed-tensors blocks, so go by what the layer has.
    data = named("qweight", "weight_packed", "weight")
    scale = named("weight_scale_inv", "weight_scale", "scales")
    if kind != "int":
        transposed = kind == "mxfp4" and "TRITON" in kernel
        return Storage(kind, data, scale, "", shuffled, transposed, fp8_block_of(method))
    zero = named("qzeros", "weight_zero_point") if has_zero_points(method) else ""
    if has_zero_points(method) and not zero:
        raise Unsupported("its zero points are not where the plugin looks for them")
    loaded_transposed = not kernel and is_marked(getattr(layer, f"w2_{data}"), "is_transposed")
    return Storage(
        kind,
        data,
        scale,
        zero,
        transposed=loaded_transposed or kernel == "RDNA3",
        bits=bits_of(method),
        exllama=kernel in ("RDNA3", "RDNA_HYBRID"),
    )


def is_marked(table: torch.Tensor, mark: str) -> bool:
    """Whether vLLM has set that flag on a parameter. The comparison with the checkpoint shows a lost one."""
    return bool(vars(table).get(mark))


def _table(layer: RoutedExperts, name: str) -> Any:
    """Return a tensor that only some formats have, or None. One under an unknown name has been refused."""
    if name in layer._parameters:  # a module's own lookup takes microseconds
        return layer._parameters[name]
    return getattr(layer, name) if hasattr(layer, name) else None


def _has_aiters_plain_layout(layer: RoutedExperts) -> bool:
    # Its kernels for gpt-oss's activation want the rows in other orders.
    return is_marked(layer.w2_weight, "is_shuffled") and not layer.activation.value.startswith("swigluoai")


class LayerWeights:
    """The source of a vLLM layer's weights. `router` is given only if it takes a selection bias."""

    converted = ""

    def __init__(self, module: RoutedExperts, activation: Activation, router: FusedMoERouter | None) -> None:
        self.module = module
        self.router = router
        self.storage = find_storage(module)
        self.activation = activation._replace(interleaved=activation.interleaved or module.rows_interleaved)
        self.skips_padding = False  # whether `experts` leaves out the zeros that vLLM has padded them with
        self.owned = is_owned(module)
        self.cached_layer = module.cached_layer
        self._names = [name for name in fields.attribute_names(module) if _is_read(name)]

    def tensors(self) -> list[torch.Tensor]:
        found = [_table(self.module, name) for name in self._names]
        return [each for each in found if isinstance(each, torch.Tensor)]

    def experts(self, w13: Weight | None = None, w2: Weight | None = None) -> Experts:
        """Read the experts, but for any matrix that the platform keeps elsewhere and passes here."""
        layer = self.module
        has_bias = layer.moe_config.has_bias
        experts = Experts(
            w13 if w13 is not None else _read_matrix(layer, "w13", self.storage),
            w2 if w2 is not None else _read_matrix(layer, "w2", self.storage),
            gate_up_bias=layer.w13_bias if has_bias else _table(layer, "w13_bias"),
            down_bias=layer.w2_bias if has_bias else _table(layer, "w2_bias"),
            expert_map=layer._expert_map,  # `expert_map` may be AITER's mask
            weight_on_input=layer.apply_router_weight_on_input,
            **self.activation.keywords(),
        )
        return _without_padding(experts, layer.moe_config) if self.skips_padding else experts

    def selection_bias(self) -> torch.Tensor | None:
        return None if self.router is None else self.router.e_score_correction_bias


def _without_padding(experts: Experts, config: FusedMoEConfig) -> Experts:
    """Return views of the rows and columns that the checkpoint filled, where the format has such views."""
    up, down = experts.matrices
    _, padded_hidden, padded_width = down.shape
    hidden = min(padded_hidden, config.hidden_dim_unpadded)
    width = padded_width
    if experts.interleaved or not experts.gated:  # or the padding lies between the gate's rows and the up's
        # Ranks split the width in whole blocks.
        block = down.format.block_values
        width = min(width, math.ceil(config.intermediate_size / config.tp_size / block) * block)
    if (hidden, width) == (padded_hidden, padded_width):
        return experts
    rows = up.shape[1] // padded_width * width
    trimmed_up = up.trimmed(rows, hidden)
    trimmed_down = down.trimmed(hidden, width)
    if trimmed_up is None or trimmed_down is None:
        return experts
    return replace(
        experts,
        gate_up=trimmed_up,
        down=trimmed_down,
        gate_up_bias=None if experts.gate_up_bias is None else experts.gate_up_bias[:, :rows],
        down_bias=None if experts.down_bias is None else experts.down_bias[:, :hidden],
    )


def _is_read(name: str) -> bool:
    # The GGUF plugin keeps a table's type on a parameter that it never fills.
    return (name.startswith(("w13_", "w2_")) and not name.endswith("_type")) or name == "_expert_map"


def _read_matrix(layer: RoutedExperts, prefix: str, storage: Storage) -> Weight | torch.Tensor:
    data = getattr(layer, f"{prefix}_{storage.data}")
    if not isinstance(data, torch.Tensor):
        raise Unsupported("this vLLM keeps the weights inside its kernel's own objects; upgrade it to 0.35")
    if data.numel() == 0:
        raise RuntimeError(
            f"{layer.layer_name}.{prefix}_{storage.data} is an empty placeholder: a quantiser or a sharded "
            "loader has moved its values since the plugin adopted the layer. Load them again, or convert "
            "the model through vllm-gaudi's QUANT_CONFIG, which happens before adoption."
        )
    if storage.kind == "dense":
        return ShuffledWeight(data) if storage.shuffled else data
    if storage.kind == "gguf":
        if prefix == "w13" and layer.ggml_pair:
            return GgufPair(data, *layer.ggml_pair)
        type_id = int(getattr(layer, f"{prefix}_qweight_type").weight_type)
        return GgufWeight(data.view(torch.uint8), _ggml_name(type_id))

    scale = _table(layer, f"{prefix}_row_scale")
    if scale is None:
        scale = getattr(layer, f"{prefix}_{storage.scale}")
    zero = getattr(layer, f"{prefix}_{storage.zero}") if storage.zero else None
    if storage.transposed:
        data = data.mT
        scale = scale.mT
        zero = None if zero is None else zero.mT
    if storage.exllama:
        return ExLlamaWeight(data, scale, zero)
    if storage.kind == "int":
        return LoadedIntWeight(data.view(torch.uint8), scale, zero, storage.bits)
    if storage.kind == "mxfp4":
        return Fp4Weight(data, scale)
    if storage.kind == "nvfp4":
        outer = getattr(layer, f"{prefix}_weight_scale_2")
        return Fp4Weight(data, scale, outer.squeeze(1) if outer.dim() == 2 else outer)
    if storage.kind == "int8":
        return LoadedIntWeight(data, _by_row(scale, data.shape[1])[:, :, None], None, 8)
    return _read_fp8(layer, prefix, storage, data, scale)


def _by_row(scale: torch.Tensor, rows: int) -> torch.Tensor:
    """Return a scale for each row, from one for each expert, for gate and for up, or for each row."""
    scale = scale.reshape(len(scale), -1)
    return scale.repeat_interleave(rows // 2, 1) if scale.shape[1] == 2 else scale.expand(-1, rows)


def _read_fp8(
    layer: RoutedExperts, prefix: str, storage: Storage, data: torch.Tensor, scale: torch.Tensor
) -> Fp8Weight:
    # vllm-gaudi may have turned blocks into channels, so the scale decides.
    blocked = storage.block is not None and scale.dim() == 3 and scale.shape[1:] != (data.shape[1], 1)
    block = storage.block if blocked else None
    if not blocked and scale.dim() > 1:
        scale = _by_row(scale, data.shape[1])
    # In an owned layer, vLLM has not merged the experts' input scales.
    input_scale = None if is_owned(layer) else _table(layer, f"{prefix}_input_scale")
    if input_scale is not None and input_scale.numel() > 1:
        if prefix == "w2" and hasattr(layer, "moe_op"):
            return Fp8WeightByExpert(data, scale, block, None, input_scale)
        input_scale = input_scale.max()
    return (ShuffledFp8Weight if storage.shuffled else Fp8Weight)(data, scale, block, input_scale)


@torch.compiler.assume_constant_result
def _ggml_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    name = GGMLQuantizationType(type_id).name
    if name not in GGML_TYPES:
        raise Unsupported(f"the plugin has no decoder for the ggml type {name}")
    return name
