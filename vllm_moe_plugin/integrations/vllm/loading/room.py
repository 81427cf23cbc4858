"""Divide a model's experts between the card and the host, or refuse. Serving and `explain` both ask this."""

from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .... import settings
from ....plan.memory import Budget, gib


class Refusal(settings.PluginError):
    """The experts cannot be offloaded as the setting asks."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"moe plugin: {settings.RESIDENT} is {settings.resident()}, but {self.reason}"


def split(
    budget: Budget, runners: list[MoERunner], free: int, ranks: int, integrated: bool = False
) -> Budget:
    """Keep as many layers on the card alone as host memory demands."""
    config = runners[0].moe_config
    return budget.within(free, ranks, config.experts_per_token / config.num_local_experts, integrated)


def check_host_memory(needed: int, free: int, what: str) -> None:
    """Refuse to take more host memory than is free. `what` names whatever needs it."""
    if needed > free:
        way_out = "free some, or use a smaller format"
        raise Refusal(f"{what} need {gib(needed)} of host memory, and {gib(free)} is free; {way_out}")


def share_of(budget: Budget, runners: list[MoERunner], asked: float | str) -> float:
    """Return the share of the offloaded experts that the pool will hold, or refuse the one asked for."""
    total = sum(each.moe_config.num_local_experts for each in runners[budget.whole :])
    chosen = runners[0].moe_config.experts_per_token
    share = min(1.0, budget.share) if isinstance(asked, str) else asked
    if budget.share * total < chosen:
        raise Refusal(f"the card has no room for a pool: {budget}. Lower --max-model-len, or use more ranks")
    if share > budget.share:
        raise Refusal(f"at most {budget.share} fits: {budget}. Use auto, or lower --max-model-len")
    if round(share * total) < chosen:
        raise Refusal(
            f"that is {round(share * total)} of {total} experts, and a token needs {chosen} in a layer; "
            f"use at least {chosen / total:.2g}"
        )
    return share
