"""The kernels have no backward pass. A result that lacks its gradient says so when one is asked for."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

import torch

_Result = TypeVar("_Result", torch.Tensor, tuple[torch.Tensor, torch.Tensor])


class _Context(Protocol):
    """This is what `_Refusal` keeps from its forward pass for its backward pass."""

    names: str
    inputs: list[tuple[torch.Size, torch.dtype]]


def refusing_gradients(run: Callable[[], _Result], inputs: Mapping[str, torch.Tensor | None]) -> _Result:
    """Call `run`, and make a backward pass through its result an error that names the inputs.

    The result is a tensor, or a pair of which only the first could have a gradient.
    """
    wanting = {name: each for name, each in inputs.items() if each is not None and each.requires_grad}
    if not (wanting and torch.is_grad_enabled()):
        return run()
    with torch.no_grad():
        result: _Result = run()
    names = ", ".join(wanting)
    if isinstance(result, tuple):
        return (_Refusal.apply(names, result[0], *wanting.values()), *result[1:])
    return _Refusal.apply(names, result, *wanting.values())


class _Refusal(torch.autograd.Function):
    """This passes a result through, and fails when a gradient flows back through it."""

    @staticmethod
    def forward(ctx: _Context, names: str, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.names = names
        ctx.inputs = [(each.shape, each.dtype) for each in inputs]
        return result.clone()

    @staticmethod
    def backward(ctx: _Context, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        # This raises when it is run. While it is only traced, each gradient must depend on it.
        refused = _refuse(gradient, ctx.names)
        gradients = [refused.to(dtype).expand(shape) for shape, dtype in ctx.inputs]
        return None, None, *gradients


# An op, because a compiler traces the backward pass whether or not it is ever run.
@torch.library.custom_op("vllm_moe::refuse_gradient", mutates_args=())
def _refuse(gradient: torch.Tensor, names: str) -> torch.Tensor:
    raise ValueError(
        f"a gradient is required of {names}, and this back end is for inference only; "
        "detach the input, or use backend='reference'"
    )


_refuse.register_fake(lambda gradient, names: gradient.new_empty(()))
