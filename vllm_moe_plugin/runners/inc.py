"""A layer's weights after Intel Neural Compressor (INC).

Before converting, vllm-gaudi moves every expert into the lists of the layer's `moe_op` and empties the
tables, even of a layer that INC then skips. INC converts the op and each listed matrix separately, and
leaves a converted matrix in FP8, transposed.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ..ops.backends.hpu.overloads import fused_kind
from ..ops.checks import Unservable
from ..ops.formats import Fp8Weight
from ..ops.formats.base import ExpertIndex
from ..ops.formats.fp8 import Fp8WeightByExpert
from ..ops.spec import Activation, Experts, make_activation
from .gaudi_tables import PREFIXES, keep_fp8, kept_fp8, with_int_parts

# With biases, the converted op always computes this.
BIASED_ACTIVATION = make_activation("swigluoai", True, True)
BLOCK_IT = "add the layer's experts to the blocklist in QUANT_CONFIG"


def op_computes(activation: Activation, biased: bool) -> bool:
    kind = fused_kind(activation, biased)
    return kind == "plain" or (kind == "bias" and biased and activation == BIASED_ACTIVATION)


def is_patched(op: Any) -> bool:
    return hasattr(op, "orig_mod")


def is_measuring(op: Any) -> bool:
    mode = getattr(op, "quantization_mode", None)
    return mode is not None and mode.name in ("MEASURE", "SHAPE")


def _is_converted(matrix: Any) -> bool:
    return hasattr(matrix, "scale_weight") and matrix.weight.element_size() == 1


@dataclass(frozen=True, eq=False)
class ListedWeight(Fp8WeightByExpert):
    """For the record and the reference, which decodes one expert at a time. `data` gives only the shape."""

    matrices: Any = ()

    def codes(self, experts: ExpertIndex) -> torch.Tensor:
        return self.matrices[experts].weight.T


class IncWeights:
    """Wraps the layer's own weights, and is those wherever INC has not been."""

    cached_layer = None

    def __init__(self, loaded: Any) -> None:
        self.loaded, self.module, self.selection_bias = loaded, loaded.module, loaded.selection_bias
        self.tensors, self.converted, self.bypasses_op = loaded.tensors, "", False
        self._stacked: list[Any] = []  # the lists whose matrices are now views of one table
        self._listed: dict[str, Fp8Weight] = {}
        op = getattr(self.module, "moe_op", None)
        if type(op).__name__ == "PatchedUnmeasuredModule":
            raise Unservable(f"INC has no measurements of its experts; calibrate again, or {BLOCK_IT}")
        if is_measuring(op) and not loaded.activation.gated:
            raise Unservable(f"INC cannot measure ungated experts; {BLOCK_IT}")
        if hasattr(op, "w13_list") and loaded.storage.kind in ("dense", "fp8"):
            self._read(op)

    def experts(self) -> Experts:
        return with_int_parts(self.module, self.loaded.experts(**kept_fp8(self.module), **self._listed))

    def empty_the_lists(self) -> None:
        """Once nothing will call the op. A move to the CPU and back would make a copy of each view."""
        for matrices in () if is_measuring(getattr(self.module, "moe_op", None)) else self._stacked:
            for matrix in matrices:
                matrix.weight.data = matrix.weight.new_empty(0)

    def _read(self, op: Any) -> None:
        lists = {prefix: getattr(op, f"{prefix}_list") for prefix in PREFIXES}
        states = {prefix: set(map(_is_converted, matrices)) for prefix, matrices in lists.items()}
        if any(len(state) > 1 for state in states.values()):
            raise Unservable(f"INC has converted only some of its experts; convert them all, or {BLOCK_IT}")
        biased = getattr(self.module, "w13_bias", None) is not None
        whole = is_patched(op) and all(True in state for state in states.values())
        if whole and op_computes(self.loaded.activation, biased):
            self.converted = "dynamic" if op.is_dynamic_quantization else "static"
            self._listed = {prefix: self._as_listed(op, prefix, each) for prefix, each in lists.items()}
            return
        self.bypasses_op = is_patched(op)
        for prefix, matrices in lists.items():
            table = getattr(self.module, f"{prefix}_weight")
            if hasattr(self.module, f"{prefix}_fp8"):
                continue
            if True in states[prefix]:
                data = torch.stack([each.weight.data.T for each in matrices])
                keep_fp8(self.module, prefix, data, _scales(matrices))
                views = data.mT
            elif table.numel() == 0:
                table.data = views = torch.stack([each.weight.data for each in matrices])
            else:
                continue
            # The lists become views of the table, so that the layer is not held twice.
            for matrix, view in zip(matrices, views, strict=True):
                matrix.weight.data = view
            vars(op)[f"_cached_{prefix}_views"] = None
            self._stacked.append(matrices)

    def _as_listed(self, op: Any, prefix: str, matrices: Any) -> Fp8Weight:
        first, inputs = matrices[0].weight.data.T, None
        if self.converted == "static":
            given = [op.scale_input] if prefix == "w13" else op.scale_intermediate
            inputs = torch.cat([_as_row(each, first.device) for each in given])
        return ListedWeight(
            first.expand(len(matrices), -1, -1), _scales(matrices), None, None, inputs, matrices
        )


def _as_row(scale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(scale).detach().flatten().to(device, torch.float32)


def _scales(matrices: Any) -> torch.Tensor:
    """[E] or [E, N]."""
    return torch.stack([_as_row(each.scale_weight, each.weight.device) for each in matrices]).squeeze(1)
