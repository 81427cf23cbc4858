"""What share of a rank's experts its card has room for."""

import math
from dataclasses import dataclass, replace

from ..ops.offload.pool import STAGED_LAYERS

GIB = 1 << 30
HOST_RESERVE, HOST_RESERVE_SHARE = 10 * GIB, 1 / 6  # the smaller is left free, where whole layers can do that
# The model of speed. In bytes a second, and seconds.
LINK, CPU_READ, HAND_OVER, CARD_EFFICIENCY = 26e9, 60e9, 40e-6, 0.6


@dataclass(frozen=True)
class Budget:
    """In bytes."""

    card: int  # that vLLM may use
    other_weights: int
    working: int  # the KV cache, activations and graphs
    layers: tuple[int, ...]  # each one's experts
    whole: int = 0  # how many of the first layers are on the card alone, with no copy in host memory

    @property
    def experts(self) -> int:
        return sum(self.layers)

    @property
    def pooled(self) -> int:
        return sum(self.layers[self.whole :])

    @property
    def room(self) -> int:
        return self.card - self.other_weights - self.working

    @property
    def fits(self) -> bool:
        return self.experts <= self.room

    @property
    def share(self) -> float:
        """Of the pooled experts: the largest that fits beside the staging memory, to three places."""
        return max(0, math.floor(1000 * (self.room - self._beside_the_pool) / self.pooled)) / 1000

    @property
    def _beside_the_pool(self) -> int:
        return self.experts - self.pooled + STAGED_LAYERS * max(self.layers)

    def host_bytes(self, share: float, integrated: bool = False) -> int:
        """An integrated card's memory is the host's too."""
        card = int(share * self.pooled) + self._beside_the_pool + self.other_weights + self.working
        return self.pooled + card * integrated

    def within(self, free: int, ranks: int, layers_needed: float, integrated: bool = False) -> "Budget":
        """With as few whole layers as leave the reserve free, or else as many as leave room for a pool."""
        allowed = (free - min(HOST_RESERVE, free * HOST_RESERVE_SHARE)) / ranks
        budget = self
        while budget.host_bytes(budget.share, integrated) > allowed and budget.whole + 1 < len(self.layers):
            more = replace(budget, whole=budget.whole + 1)
            if more.share * (len(self.layers) - more.whole) < layers_needed:  # a token's experts in one layer
                break
            budget = more
        return budget

    def tokens_per_second(
        self, hit_rate: float, used: float, top_k: int, card_speed: float
    ) -> dict[str, float]:
        """Modelled for one sequence, for each way with misses. A token needs the share `used` of a layer."""
        on_card = (self.other_weights + used * self.experts) / (CARD_EFFICIENCY * card_speed)
        missed, hand_overs = (1 - hit_rate) * used * self.pooled, len(self.layers) - self.whole
        on_cpu = missed / CPU_READ + hand_overs * (1 - hit_rate**top_k) * HAND_OVER
        return {"copy": 1 / (on_card + missed / LINK), "cpu": 1 / (on_card + on_cpu)}

    def __str__(self) -> str:
        return (
            f"{gib(self.experts)} of experts, {gib(self.other_weights)} of other weights and "
            f"{gib(self.working)} for the KV cache and activations, beside {gib(self.card)} that vLLM may use"
        )


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / (1 << 20):.1f} MiB"
