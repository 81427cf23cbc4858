"""Applied where the plugin acts and vllm-gguf-plugin is installed."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from .record import Patch, patch

PLAIN_TYPE_IDS = {"torch.float32": 0, "torch.float16": 1, "torch.bfloat16": 30}
PATCHES: list[Patch] = []

Named = tuple[str, Any]


@patch(
    PATCHES,
    "vllm_gguf_plugin.weights_adapter.default:GGUFWeightsAdapter.map_weights",
    ("self", "weights"),
    reason="Its loader fails on plain F16 experts, and decodes gate and up as one type even when they differ",
    remove_when="vllm-gguf-plugin keeps a type for every expert tensor",
)
def _type_every_expert(upstream: Any) -> Any:
    @functools.wraps(upstream)
    def map_weights(self: Any, weights: Iterable[Named]) -> Any:
        return upstream(self, _with_one_type_for_gate_and_up(_typed(weights)))

    return map_weights


def _typed(weights: Iterable[Named]) -> Iterator[Named]:
    import torch

    for name, tensor in weights:
        if ".experts.0." in name and name.endswith(".weight") and tensor.dim() == 3:
            name = name.removesuffix("weight") + "qweight"
            yield f"{name}_type", torch.tensor(PLAIN_TYPE_IDS[str(tensor.dtype)])
        yield name, tensor


def _with_one_type_for_gate_and_up(weights: Iterable[Named]) -> Iterator[Named]:
    from gguf import GGMLQuantizationType

    first_seen: dict[str, str] = {}
    for name, tensor in weights:
        layer, _, part = name.partition(".experts.0.")
        if part.endswith("_type") and not part.startswith(("down_proj", "w2")):
            kind = GGMLQuantizationType(int(tensor)).name
            if first_seen.setdefault(layer, kind) != kind:
                raise ValueError(
                    f"{layer} has gate and up experts in {first_seen[layer]} and {kind}, and vLLM keeps them "
                    "in one tensor; quantise both to one type"
                )
        yield name, tensor
