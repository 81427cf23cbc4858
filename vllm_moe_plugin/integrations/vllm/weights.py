"""A vLLM layer's parameters as `Experts`: always by name, so that a reload leaves nothing stale."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ...ops.checks import Unsupported
from ...ops.formats import (
    ExLlamaWeight,
    Fp4Weight,
    Fp8Weight,
    GgufPair,
    GgufWeight,
    ShuffledFp8Weight,
    ShuffledWeight,
)
from ...ops.formats.fp8 import Fp8WeightByExpert
from ...ops.formats.gguf import GGML_TYPES
from ...ops.formats.integer import LoadedIntWeight
from ...ops.spec import Activation, Experts
from .methods import bits_of, has_zero_points, is_readable, kernel_of, method_of, row_of


class Storage(NamedTuple):
    kind: str
    # What follows w13_ and w2_ in the parameters' names.
    data: str
    scale: str
    zero: str
    shuffled: bool = False
    transposed: bool = False
    block: tuple[int, int] | None = None
    bits: int = 8
    exllama: bool = False  # whether a word's eight columns are in ExLlama's order


def find_storage(layer: Any) -> Storage:
    method = method_of(layer)
    kind, kernel = row_of(method).kind, kernel_of(method)
    shuffled = kernel == "AITER" and kind in ("dense", "fp8") and _has_aiters_plain_layout(layer)
    if not (shuffled or is_readable(method)):
        ours = (
            "pass --moe-backend triton" if kind in ("dense", "fp8") else "set VLLM_MOE_PLUGIN_BACKEND=triton"
        )
        raise Unsupported(f"{kernel} has taken the weights, in a layout of its own; {ours} to use the plugin")

    def named(*names: str) -> str:
        return next((name for name in names if getattr(layer, f"w2_{name}", None) is not None), "")

    # vllm-gaudi renames the scales of compressed-tensors blocks, so go by what the layer has.
    data = named("qweight", "weight_packed", "weight")
    scale = named("weight_scale_inv", "weight_scale", "scales")
    storage = Storage(kind, data, scale, "", shuffled, transposed=kind == "mxfp4" and "TRITON" in kernel)
    if kind == "int":
        zero = named("qzeros", "weight_zero_point") if has_zero_points(method) else ""
        loaded_transposed = not kernel and getattr(getattr(layer, f"w2_{data}"), "is_transposed", False)
        return storage._replace(
            zero=zero,
            bits=bits_of(method),
            transposed=loaded_transposed or kernel == "RDNA3",
            exllama=kernel in ("RDNA3", "RDNA_HYBRID"),
        )
    # Under TP, vLLM may refine the checkpoint's blocks.
    blocks = (
        getattr(method, name, None) for name in ("scale_block_size", "moe_block_shape", "weight_block_size")
    )
    return storage._replace(block=next(((block[0], block[1]) for block in blocks if block), None))


def _has_aiters_plain_layout(layer: Any) -> bool:
    """Its kernels for gpt-oss's activation want the rows in other orders."""
    return getattr(layer.w2_weight, "is_shuffled", False) and not layer.activation.value.startswith(
        "swigluoai"
    )


class LayerWeights:
    def __init__(self, module: Any, activation: Activation, router: Any = None) -> None:
        self.module, self.router, self.storage = module, router, find_storage(module)
        interleaved = activation.interleaved or getattr(
            module, "rows_interleaved", False
        )  # by Gaudi's runner
        self.activation, self.converted = activation._replace(interleaved=interleaved), ""
        self.skips_padding = False  # whether `experts` leaves out the zeros that vLLM has padded them with
        self.owned = getattr(method_of(module), "owned", False)
        self.cached_layer = getattr(module, "cached_layer", None)  # if its tables are in host memory
        self._names = [
            name for name in (*vars(module), *module._parameters, *module._buffers) if _is_read(name)
        ]

    def tensors(self) -> list[torch.Tensor]:
        module, parameters = self.module, self.module._parameters  # a module's own lookup takes microseconds
        found = [
            parameters[name] if name in parameters else getattr(module, name, None) for name in self._names
        ]
        return [each for each in found if isinstance(each, torch.Tensor)]

    def experts(self, w13: Any = None, w2: Any = None) -> Experts:
        """With any matrix that the platform keeps elsewhere."""
        layer = self.module
        experts = Experts(
            w13 if w13 is not None else _read_matrix(layer, "w13", self.storage),
            w2 if w2 is not None else _read_matrix(layer, "w2", self.storage),
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            expert_map=layer._expert_map,  # `expert_map` may be AITER's mask
            weight_on_input=layer.apply_router_weight_on_input,
            **self.activation.keywords(),
        )
        return _without_padding(experts, layer.moe_config) if self.skips_padding else experts

    def selection_bias(self) -> torch.Tensor | None:
        return getattr(self.router, "e_score_correction_bias", None)


def _without_padding(experts: Experts, config: Any) -> Experts:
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


def _read_matrix(layer: Any, prefix: str, storage: Storage) -> Any:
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
        if prefix == "w13" and getattr(layer, "ggml_pair", None):
            return GgufPair(data, *layer.ggml_pair)
        type_id = int(getattr(layer, f"{prefix}_qweight_type").weight_type)
        return GgufWeight(data.view(torch.uint8), _ggml_name(type_id))

    scale = getattr(layer, f"{prefix}_row_scale", getattr(layer, f"{prefix}_{storage.scale}"))
    zero = getattr(layer, f"{prefix}_{storage.zero}") if storage.zero else None
    if storage.transposed:
        data, scale, zero = data.mT, scale.mT, None if zero is None else zero.mT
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
    """From a scale for each expert, for gate and for up, or for each row."""
    scale = scale.reshape(len(scale), -1)
    return scale.repeat_interleave(rows // 2, 1) if scale.shape[1] == 2 else scale.expand(-1, rows)


def _read_fp8(
    layer: Any, prefix: str, storage: Storage, data: torch.Tensor, scale: torch.Tensor
) -> Fp8Weight:
    # vllm-gaudi may have turned blocks into channels, so the scale decides.
    blocked = storage.block is not None and scale.dim() == 3 and scale.shape[1:] != (data.shape[1], 1)
    block = storage.block if blocked else None
    if not blocked and scale.dim() > 1:
        scale = _by_row(scale, data.shape[1])
    owned = getattr(method_of(layer), "owned", False)  # then vLLM has not merged the experts' input scales
    input_scale = None if owned else getattr(layer, f"{prefix}_input_scale", None)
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
