"""What share of a rank's experts its card has room for."""

import math
from dataclasses import dataclass

from ..ops.offload.pool import STAGED_LAYERS

GIB = 1 << 30


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    card: int  # that vLLM may use
    other_weights: int
    working: int  # the KV cache, activations and graphs
    experts: int
    largest_layer: int

    @property
    def room(self) -> int:
        return self.card - self.other_weights - self.working

    @property
    def fits(self) -> bool:
        return self.experts <= self.room

    @property
    def share(self) -> float:
        """The largest that fits beside the staging memory, to three places."""
        return (
            max(0, math.floor(1000 * (self.room - STAGED_LAYERS * self.largest_layer) / self.experts)) / 1000
        )

    def host_bytes(self, share: float, integrated: bool) -> int:
        """An integrated card's memory is the host's too."""
        pool = int(share * self.experts) + STAGED_LAYERS * self.largest_layer
        return self.experts + (pool + self.other_weights + self.working if integrated else 0)

    def __str__(self) -> str:
        return (
            f"{gib(self.experts)} of experts, {gib(self.other_weights)} of other weights and "
            f"{gib(self.working)} for the KV cache and activations, beside {gib(self.card)} that vLLM may use"
        )


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / (1 << 20):.1f} MiB"
