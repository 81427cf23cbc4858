"""What surrounds a layer's routed experts: the gate before them, and the shared expert beside them.

    logits = x @ gate.weight.T + gate.bias
    result = routed_scale * routed(x, logits) + shared_scale * sigmoid(x @ shared_gate.T) * shared(x)

A back end that fuses the block computes all of that. Any part may be absent, and is then the caller's.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .checks import DTYPE_NAMES, FLOAT_DTYPES, check_choice, check_shape
from .spec import Experts, Work


@dataclass(frozen=True, eq=False)
class Gate:
    """The matrix `[experts, hidden]` that gives the router its logits, rounded to `logits_dtype`."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    logits_dtype: torch.dtype

    def __post_init__(self) -> None:
        _check_rows("the gate's weight", self.weight)
        check_choice("the dtype of the gate's logits", self.logits_dtype, FLOAT_DTYPES)
        if self.bias is not None:
            check_shape("the gate's bias", self.bias, (len(self.weight),), "one value for each expert")
            _check_rows("the gate's bias", self.bias[None])

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """Compute the logits in fp32, as the reference."""
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(x.float(), self.weight.float(), bias)


@dataclass(frozen=True, eq=False)
class Block:
    """The tensors and scales of the formula above. `shared` is a table of one expert."""

    gate: Gate | None = None
    shared: Experts | None = None
    shared_gate: torch.Tensor | None = None  # [1, hidden]
    routed_scale: float = 1.0
    shared_scale: float = 1.0

    def __post_init__(self) -> None:
        if self.shared_gate is not None:
            _check_rows("the shared expert's gate", self.shared_gate)

    @property
    def tensors(self) -> list[torch.Tensor]:
        found = [self.shared_gate]
        if self.gate is not None:
            found += [self.gate.weight, self.gate.bias]
        if self.shared is not None:
            found += self.shared.tensors
        return [tensor for tensor in found if tensor is not None]


@dataclass(frozen=True)
class BlockShape:
    """All that choosing a kernel may know of a block. Dtypes are named as in `Shape`."""

    gate_dtype: str = ""  # empty if the caller brings the logits
    logits_dtype: str = ""
    gate_bias: bool = False
    shared: Work | None = None
    shared_gate: bool = False
    routed_scale: float = 1.0
    shared_scale: float = 1.0

    @classmethod
    def of(cls, block: Block, dtype: torch.dtype) -> "BlockShape":
        """Describe a block whose tokens have this dtype."""
        gate = block.gate
        return cls(
            gate_dtype=DTYPE_NAMES[gate.weight.dtype] if gate else "",
            logits_dtype=DTYPE_NAMES[gate.logits_dtype] if gate else "",
            gate_bias=gate is not None and gate.bias is not None,
            shared=Work.of(block.shared, 1, dtype) if block.shared else None,
            shared_gate=block.shared_gate is not None,
            routed_scale=block.routed_scale,
            shared_scale=block.shared_scale,
        )


class BlockResult(NamedTuple):
    """A block's sum, and the steps on the way to it."""

    out: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor
    logits: torch.Tensor


def _check_rows(name: str, matrix: torch.Tensor) -> None:
    check_choice(f"the dtype of {name}", matrix.dtype, FLOAT_DTYPES)
    if matrix.dim() != 2 or matrix.numel() == 0 or matrix.stride(1) != 1:
        raise ValueError(
            f"{name} has shape {list(matrix.shape)} and strides {list(matrix.stride())}; "
            "pass a matrix with contiguous rows"
        )
