"""A vLLM layer's parameters as `Experts`: always by name, so that a reload leaves nothing stale."""

from typing import Any, NamedTuple

import torch

from ...ops.checks import Unsupported
from ...ops.formats import Fp8Weight, GgufWeight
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
    scale_name: str = ""
    block: tuple[int, int] | None = None


def find_storage(method: Any) -> Storage:
    name = type(method).__name__
    if name not in METHODS:
        raise Unsupported(f"the plugin has no decoder for the weights of {name}")
    kind, choice = METHODS[name]
    if choice and not getattr(method, "runs_on_host", False):
        kernel = getattr(getattr(method, choice), "name", None)
        if kernel != "TRITON":
            raise Unsupported(
                f"{kernel} has taken the weights; the plugin reads those of --moe-backend triton"
            )
    if kind != "fp8":
        return Storage(kind)
    # Under TP, vLLM may refine the checkpoint's blocks.
    block = getattr(method, "scale_block_size", None) or getattr(method, "moe_block_shape", None)
    block = block or method.weight_block_size
    return Storage(kind, getattr(method, "weight_scale_name", "weight_scale"), block and (block[0], block[1]))


class LayerWeights:
    def __init__(self, module: Any, activation: Activation, router: Any = None) -> None:
        self.module, self.router, self.storage = module, router, find_storage(module.quant_method)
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

    def experts(self) -> Experts:
        layer = self.module
        return Experts(
            _read_matrix(layer, "w13", self.storage),
            _read_matrix(layer, "w2", self.storage),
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
            "its values, and no converted op can run this layer. Leave the layer out of the conversion, "
            "or load its weights."
        )
    if storage.kind == "dense":
        return data
    if storage.kind == "gguf":
        return _read_gguf(data, getattr(layer, f"{name}_type").weight_type)

    scale = getattr(layer, f"{prefix}_{storage.scale_name}")
    rows = data.shape[1]
    if scale.dim() == 3 and scale.shape[1:] == (rows, 1):
        scale = scale[:, :, 0]
    elif scale.dim() == 2 and scale.shape[1] in (1, 2):
        scale = scale.repeat_interleave(rows // scale.shape[1], 1)  # a scale for gate and one for up
    input_scale = getattr(layer, f"{prefix}_input_scale", None)
    if input_scale is not None and input_scale.numel() > 1:
        input_scale = input_scale.max()
    # vllm-gaudi may have turned blocks into channels, so the scale decides.
    return Fp8Weight(data, scale, storage.block if scale.dim() == 3 else None, input_scale)


def _read_gguf(data: torch.Tensor, type_id: int) -> GgufWeight:
    return GgufWeight(data if data.dtype == torch.uint8 else data.view(torch.uint8), _ggml_name(int(type_id)))


@torch.compiler.assume_constant_result
def _ggml_name(type_id: int) -> str:
    from gguf import GGMLQuantizationType

    name = GGMLQuantizationType(type_id).name
    if name not in GGML_TYPES:
        raise Unsupported(f"the plugin has no decoder for the ggml type {name}")
    return name
