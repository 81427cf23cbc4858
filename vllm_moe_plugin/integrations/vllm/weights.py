"""A vLLM layer's parameters as `Experts`: always by name, so that a reload leaves nothing stale."""

from typing import Any, NamedTuple

import torch

from ...ops.checks import Unsupported
from ...ops.formats import Fp8Weight, GgufWeight, ShuffledFp8Weight, ShuffledWeight
from ...ops.formats.fp8 import Fp8WeightByExpert
from ...ops.formats.gguf import GGML_TYPES
from ...ops.spec import Activation, Experts

# The methods whose layout we know, with the attribute that names vLLM's kernel for it, if it has a choice.
METHODS = {
    "UnquantizedFusedMoEMethod": ("dense", "unquantized_backend"),
    "Fp8MoEMethod": ("fp8", "fp8_backend"),
    "CompressedTensorsW8A8Fp8MoEMethod": ("fp8", "fp8_backend"),
    "GGUFMoEMethod": ("gguf", None),
    "HPUUnquantizedFusedMoEMethod": ("dense", None),
    "HPUFp8MoEMethod": ("fp8", None),
    "HPUCompressedTensorsW8A8Fp8MoEMethod": ("fp8", None),
}


class Storage(NamedTuple):
    kind: str  # dense, fp8 or gguf
    shuffled: bool = False
    scale_name: str = ""
    block: tuple[int, int] | None = None


def find_storage(layer: Any) -> Storage:
    method = layer.quant_method
    name = type(method).__name__
    if name not in METHODS:
        raise Unsupported(f"the plugin has no decoder for the weights of {name}")
    (kind, choice), kernel = METHODS[name], "TRITON"
    if choice and not getattr(method, "runs_on_host", False):
        kernel = getattr(getattr(method, choice), "name", "No kernel")
    shuffled = kernel == "AITER" and _has_aiters_plain_layout(layer)
    if kernel != "TRITON" and not shuffled:
        raise Unsupported(f"{kernel} has taken the weights; the plugin reads those of --moe-backend triton")
    if kind != "fp8":
        return Storage(kind, shuffled)
    # Under TP, vLLM may refine the checkpoint's blocks.
    block = getattr(method, "scale_block_size", None) or getattr(method, "moe_block_shape", None)
    block = block or method.weight_block_size
    # vllm-gaudi renames the scales of compressed-tensors blocks.
    scale_name = (
        "weight_scale_inv" if getattr(layer, "w2_weight_scale_inv", None) is not None else "weight_scale"
    )
    return Storage(kind, shuffled, scale_name, block and (block[0], block[1]))


def _has_aiters_plain_layout(layer: Any) -> bool:
    """Its kernels for gpt-oss's activation want the rows in other orders."""
    return getattr(layer.w2_weight, "is_shuffled", False) and not layer.activation.value.startswith(
        "swigluoai"
    )


class LayerWeights:
    def __init__(self, module: Any, activation: Activation, router: Any = None) -> None:
        self.module, self.router, self.storage = module, router, find_storage(module)
        self.activation, self.converted = activation, ""
        self.options = activation.keywords() | {"weight_on_input": module.apply_router_weight_on_input}
        self._names = [
            name for name in (*vars(module), *module._parameters, *module._buffers) if _is_read(name)
        ]

    def tensors(self) -> list[torch.Tensor]:
        return [
            found
            for name in self._names
            if isinstance(found := getattr(self.module, name, None), torch.Tensor)
        ]

    def experts(self, w13: Any = None, w2: Any = None) -> Experts:
        """With any matrix that the platform keeps elsewhere."""
        layer = self.module
        return Experts(
            w13 if w13 is not None else _read_matrix(layer, "w13", self.storage),
            w2 if w2 is not None else _read_matrix(layer, "w2", self.storage),
            gate_up_bias=getattr(layer, "w13_bias", None),
            down_bias=getattr(layer, "w2_bias", None),
            expert_map=layer._expert_map,  # `expert_map` may be AITER's mask
            **self.options,
        )

    def selection_bias(self) -> torch.Tensor | None:
        return getattr(self.router, "e_score_correction_bias", None)


def _is_read(name: str) -> bool:
    # The GGUF plugin keeps a table's type on a parameter that it never fills.
    return (name.startswith(("w13_", "w2_")) and not name.endswith("_type")) or name == "_expert_map"


def _read_matrix(layer: Any, prefix: str, storage: Storage) -> Any:
    name = f"{prefix}_qweight" if storage.kind == "gguf" else f"{prefix}_weight"
    data = getattr(layer, name)
    if data.numel() == 0:
        raise RuntimeError(
            f"{layer.layer_name}.{name} is an empty placeholder: a quantiser or a sharded loader has moved "
            "its values since the plugin adopted the layer. Load them again, or convert the model through "
            "vllm-gaudi's QUANT_CONFIG, which happens before adoption."
        )
    if storage.kind == "dense":
        return ShuffledWeight(data) if storage.shuffled else data
    if storage.kind == "gguf":
        return _read_gguf(data, getattr(layer, f"{name}_type").weight_type)

    scale = getattr(layer, f"{prefix}_{storage.scale_name}")
    rows = data.shape[1]
    if scale.dim() == 3 and scale.shape[1:] == (rows, 1):
        scale = scale[:, :, 0]
    elif scale.dim() == 2 and scale.shape[1] in (1, 2):
        scale = scale.repeat_interleave(rows // scale.shape[1], 1)  # a scale for gate and one for up
    # vllm-gaudi may have turned blocks into channels, so the scale decides.
    block = storage.block if scale.dim() == 3 else None
    input_scale = getattr(layer, f"{prefix}_input_scale", None)
    if input_scale is not None and input_scale.numel() > 1:
        if prefix == "w2" and hasattr(layer, "moe_op"):
            return Fp8WeightByExpert(data, scale, block, None, input_scale)
        input_scale = input_scale.max()
    return (ShuffledFp8Weight if storage.shuffled else Fp8Weight)(data, scale, block, input_scale)


def _read_gguf(data: torch.Tensor, type_id: int) -> GgufWeight:
    return GgufWeight(data if data.dtype == torch.uint8 else data.view(torch.uint8), _ggml_name(int(type_id)))


@torch.compiler.assume_constant_result
def _ggml_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    name = GGMLQuantizationType(type_id).name
    if name not in GGML_TYPES:
        raise Unsupported(f"the plugin has no decoder for the ggml type {name}")
    return name
