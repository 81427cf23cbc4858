"""A layer as the start-up race sees it: its weights, the rest of its block, and upstream's way to run it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..ops.backends.base import Choice, Tiles
from ..ops.block import Block
from ..ops.front import run_experts
from .layer import Source
from .record import LayerRecord

# From hidden states and logits to the routed experts' sum. In a fused block, to all that it computes.
Inner = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class Batch(NamedTuple):
    """Random inputs for one layer."""

    x: torch.Tensor
    logits: torch.Tensor
    # Stands in for a foreign router, which may need state that only a real step has.
    choice: Choice | None


class Surroundings:
    """The gate and the shared expert of a block. This class has them as plain tensors, if at all."""

    def __init__(self, block: Block | None = None) -> None:
        self._block = block

    def block(self) -> Block | None:
        """Return the parts that our kernels can compute."""
        return self._block

    def as_received(self, x: torch.Tensor) -> torch.Tensor:
        """Do to the tokens whatever only the plugin's experts need done before they run."""
        return x

    def around(self, inner: Inner, x: torch.Tensor, logits: torch.Tensor, fused: bool) -> torch.Tensor:
        """Run the whole block as it is served: `inner`, and whatever that leaves undone.

        `logits` is used only where the block has no gate.
        """
        block = self._block
        if block is None or fused:
            return inner(x, logits)
        if block.gate is not None:
            weight = block.gate.weight
            logits = F.linear(x.to(weight.dtype), weight, block.gate.bias)
        routed = inner(x, logits)
        if block.shared is None:
            return routed if block.routed_scale == 1 else routed * block.routed_scale
        shares = x.new_full((len(x), 1), block.shared_scale)
        if block.shared_gate is not None:
            shares = shares * F.linear(x, block.shared_gate).sigmoid()
        shared = run_experts(x, block.shared, shares, torch.zeros_like(shares, dtype=torch.int32))
        return shared.add_(routed, alpha=block.routed_scale)


class Rival:
    """Upstream's router and routed experts for the same layer. This class stands for there being none."""

    name = ""
    known_fault = ""  # why its result is wrong for this layer, where a test has proved that

    @property
    def is_fallback(self) -> bool:
        """Whether the layer can be left to it."""
        return bool(self.name) and not self.known_fault

    def rounding(self) -> str:
        """Return what it may round the activations to: "FP8", "int8", "FP4" or nothing."""
        return ""

    def as_it_routes(self, batch: Batch) -> Batch:
        """Return the batch with its own choice, if it would ignore the one that stands in for it."""
        return batch

    def run(self, batch: Batch) -> torch.Tensor:
        raise NotImplementedError

    def can_run(self, batch: Batch) -> bool:
        return False

    def tuned_tiles(self, record: LayerRecord, tokens: int) -> Tiles | None:
        return None

    def undisturbed(self) -> contextlib.AbstractContextManager[None]:
        """Surround trials, so that they leave nothing behind in upstream's state."""
        return contextlib.nullcontext()


@dataclass(frozen=True)
class Subject:
    """One layer on trial."""

    source: Source
    rival: Rival = field(default_factory=Rival)
    surroundings: Surroundings = field(default_factory=Surroundings)
