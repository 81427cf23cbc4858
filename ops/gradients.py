"""The kernels have no backward pass. A result that lacks its gradient says so when one is asked for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch


def refusing_gradients(run: Callable[[], Any], inputs: Mapping[str, torch.Tensor | None]) -> Any:
    """The result of `run`: a tensor, or a tuple that starts with the one that has a gradient."""
    wanting = {name: each for name, each in inputs.items() if each is not None and each.requires_grad}
    if not (wanting and torch.is_grad_enabled()):
        return run()
    with torch.no_grad():
        result = run()
    first = _Refusal.apply(
        ", ".join(wanting), result[0] if isinstance(result, tuple) else result, *wanting.values()
    )
    return (first, *result[1:]) if isinstance(result, tuple) else first


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, names: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.names, ctx.inputs = names, [(each.shape, each.dtype) for each in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        never = _refuse(gradient, ctx.names)
        return None, None, *[never.to(dtype).expand(shape) for shape, dtype in ctx.inputs]


# An op, because a compiler traces the backward pass whether or not it is ever run.
@torch.library.custom_op("vllm_moe::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor, names: str) -> torch.Tensor:
    raise ValueError(
        f"a gradient is required of {names}, and this back end is for inference only; "
        "detach the input, or use backend='reference'"
    )


_refuse.register_fake(lambda gradient, names: gradient.new_empty(()))
