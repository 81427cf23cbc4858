"""What share of a rank's experts its card has room for, and a model of the speed that follows."""

import math
from dataclasses import dataclass, replace

from ..ops.offload.pool import STAGED_LAYERS

GIB = 1 << 30
# The smaller of these stays free for the rest of the system.
HOST_RESERVE = 10 * GIB
HOST_RESERVE_SHARE = 1 / 6

# The model of speed.
LINK = 26e9  # bytes a second, over PCIe 4
CPU_READ = 60e9  # bytes a second
HAND_OVER = 40e-6  # seconds, for each layer that gives the CPU a miss
CARD_EFFICIENCY = 0.6  # the share of its memory's bandwidth that a card reaches


@dataclass(frozen=True)
class Budget:
    """What one rank needs of its card, and what it has. All sizes are in bytes."""

    card: int  # that vLLM may use
    other_weights: int
    working: int  # the KV cache, activations and graphs
    layers: tuple[int, ...]  # each one's experts
    whole: int = 0  # how many of the first layers are on the card alone, with no copy in host memory
    draft: int = 0  # a draft model's weights, which are never offloaded

    @property
    def experts(self) -> int:
        return sum(self.layers)

    @property
    def pooled(self) -> int:
        """The experts that offloading keeps in host memory."""
        return sum(self.layers[self.whole :])

    @property
    def all_but_experts(self) -> int:
        return self.other_weights + self.draft + self.working

    @property
    def room(self) -> int:
        """What the card has left for experts."""
        return self.card - self.all_but_experts

    @property
    def fits(self) -> bool:
        return self.experts <= self.room

    @property
    def share(self) -> float:
        """The largest share of the pooled experts that fits beside the staging memory, to three places."""
        return max(0, math.floor(1000 * (self.room - self._beside_the_pool) / self.pooled)) / 1000

    @property
    def _beside_the_pool(self) -> int:
        return self.experts - self.pooled + STAGED_LAYERS * max(self.layers)

    def host_bytes(self, share: float, integrated: bool = False) -> int:
        """Return the host memory that offloading takes. An integrated card's memory is the host's too."""
        if not integrated:
            return self.pooled
        return self.pooled + int(share * self.pooled) + self._beside_the_pool + self.all_but_experts

    def within(self, free: int, ranks: int, layers_needed: float, integrated: bool = False) -> "Budget":
        """Keep as few layers whole as leave the reserve free, or else as many as leave room for a pool.

        `layers_needed` is the smallest pool: a token's experts, as a share of one layer's.
        """
        allowed = less_the_reserve(free) / ranks
        budget = self
        while budget.host_bytes(budget.share, integrated) > allowed and budget.whole + 1 < len(self.layers):
            more = replace(budget, whole=budget.whole + 1)
            if more.share * (len(self.layers) - more.whole) < layers_needed:
                break
            budget = more
        return budget

    def tokens_per_second(
        self, hit_rate: float, used: float, top_k: int, card_speed: float
    ) -> dict[str, float]:
        """Model one sequence's speed, for each way with misses. A token needs the share `used` of a layer."""
        on_card = (self.other_weights + used * self.experts) / (CARD_EFFICIENCY * card_speed)
        missed = (1 - hit_rate) * used * self.pooled
        hand_overs = (len(self.layers) - self.whole) * (1 - hit_rate**top_k)
        on_cpu = missed / CPU_READ + hand_overs * HAND_OVER
        return {"copy": 1 / (on_card + missed / LINK), "cpu": 1 / (on_card + on_cpu)}

    @property
    def needs(self) -> str:
        """The parts of what the rank needs, in words."""
        draft = f", {gib(self.draft)} for the draft" if self.draft else ""
        return (
            f"{gib(self.experts)} of experts, {gib(self.other_weights)} of other weights{draft} and "
            f"{gib(self.working)} for the KV cache and activations"
        )

    def __str__(self) -> str:
        return f"{self.needs}, beside {gib(self.card)} that vLLM may use"


def less_the_reserve(host_bytes: int) -> float:
    """Return how much of some host memory a server may take."""
    return host_bytes - min(HOST_RESERVE, host_bytes * HOST_RESERVE_SHARE)


def likely_hit_rates(share: float) -> list[float]:
    """Return the hit rates of a pool with this share of the experts: for even routes, and for skewed ones.

    The second misses the square of what the first does. That is within a point of the lowest rates measured
    on Granite's real routes at one sequence, and it falls to nothing with the pool.
    """
    skewed = 1 - (1 - share) ** 2
    return [share, skewed] if skewed > share else [share]


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB / 10 else f"{size / (1 << 20):.1f} MiB"
