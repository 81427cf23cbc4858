"""A layer's weights after Intel Neural Compressor (INC).

Before converting, vllm-gaudi moves every expert into the lists of the layer's `moe_op` and empties the
tables, even of a layer that INC then skips. INC converts the op and each listed matrix separately, and
leaves a converted matrix in FP8, transposed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...ops.backends.hpu.overloads import fused_kind
from ...ops.checks import Unservable
from ...ops.formats import Fp8Weight
from ...ops.formats.base import ExpertIndex
from ...ops.formats.fp8 import Fp8WeightByExpert
from ...ops.offload.pool import CachedLayer
from ...ops.spec import Activation, Experts, make_activation
from ...plan.layer import ForeignModule, LoadedWeights, Source
from .tables import PREFIXES, keep_fp8, kept_fp8, with_int_parts

# With biases, the converted op always computes this.
BIASED_ACTIVATION = make_activation("swigluoai", True, True)
BLOCK_IT = "add the layer's experts to the blocklist in QUANT_CONFIG"


def op_of(source: Source) -> ForeignModule | None:
    """Return the module through which vllm-gaudi calls Intel's op for this layer, if it has one."""
    return getattr(source.module, "moe_op", None) if isinstance(source, IncWeights) else None


def op_computes(activation: Activation, biased: bool) -> bool:
    """Whether INC's op computes this very layer."""
    kind = fused_kind(activation, biased)
    return kind == "plain" or (kind == "bias" and biased and activation == BIASED_ACTIVATION)


def is_patched(op: ForeignModule) -> bool:
    """Whether INC has wrapped the op, to measure it or to run it in FP8."""
    return hasattr(op, "orig_mod")


def is_measuring(op: ForeignModule) -> bool:
    mode = getattr(op, "quantization_mode", None)
    return mode is not None and mode.name in ("MEASURE", "SHAPE")


def _is_converted(matrix: ForeignModule) -> bool:
    return hasattr(matrix, "scale_weight") and matrix.weight.element_size() == 1


@dataclass(frozen=True, eq=False)
class ListedWeight(Fp8WeightByExpert):
    """A table whose experts lie in INC's list. `data` gives only the shape, so no kernel may read it."""

    matrices: Sequence[ForeignModule] = ()

    def codes(self, experts: ExpertIndex) -> torch.Tensor:
        assert isinstance(experts, int), "the reference decodes one expert at a time"
        return self.matrices[experts].weight.T


class IncWeights:
    """The source of a layer's weights on Gaudi: INC's where it has converted them, and else the loader's."""

    cached_layer: CachedLayer | None = None

    def __init__(self, loaded: LoadedWeights) -> None:
        self.loaded = loaded
        self.module = loaded.module
        self.converted = ""
        self.bypasses_op = False  # whether INC has wrapped an op that cannot compute this layer
        self._stacked: list[
            Sequence[ForeignModule]
        ] = []  # the lists whose matrices are now views of one table
        self._listed: dict[str, Fp8Weight] = {}
        op = op_of(self)
        if type(op).__name__ == "PatchedUnmeasuredModule":
            raise Unservable(f"INC has no measurements of its experts; calibrate again, or {BLOCK_IT}")
        if is_measuring(op) and not loaded.activation.gated:
            raise Unservable(f"INC cannot measure ungated experts; {BLOCK_IT}")
        if hasattr(op, "w13_list") and loaded.storage.kind in ("dense", "fp8"):
            self._read(op)

    def tensors(self) -> list[torch.Tensor]:
        return self.loaded.tensors()

    def selection_bias(self) -> torch.Tensor | None:
        return self.loaded.selection_bias()

    def experts(self) -> Experts:
        return with_int_parts(self.module, self.loaded.experts(**kept_fp8(self.module), **self._listed))

    def empty_the_lists(self) -> None:
        """Drop the op's views once nothing will call it. A move to the CPU and back would copy each one."""
        if is_measuring(op_of(self)):
            return
        for matrices in self._stacked:
            for matrix in matrices:
                matrix.weight.data = matrix.weight.new_empty(0)

    def _read(self, op: ForeignModule) -> None:
        """Leave the experts in the op's lists if the op will run them, and else stack them into tables."""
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
            setattr(op, f"_cached_{prefix}_views", None)
            self._stacked.append(matrices)

    def _as_listed(self, op: ForeignModule, prefix: str, matrices: Sequence[ForeignModule]) -> Fp8Weight:
        first = matrices[0].weight.data.T
        inputs = None
        if self.converted == "static":
            given = [op.scale_input] if prefix == "w13" else op.scale_intermediate
            inputs = torch.cat([_as_row(each, first.device) for each in given])
        return ListedWeight(
            first.expand(len(matrices), -1, -1), _scales(matrices), None, None, inputs, matrices
        )


def _as_row(scale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    return torch.as_tensor(scale).detach().flatten().to(device, torch.float32)


def _scales(matrices: Sequence[ForeignModule]) -> torch.Tensor:
    """Stack the matrices' scales into `[E]`, or `[E, N]` if each row has one."""
    return torch.stack([_as_row(each.scale_weight, each.weight.device) for each in matrices]).squeeze(1)
