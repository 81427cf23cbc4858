"""Argument checks that routing, experts and formats share."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FLOAT_DTYPES = tuple(DTYPES.values())
MAX_EXPERTS = 1024
MAX_TOP_K = 32


class Unsupported(ValueError):
    """The plugin cannot compute this layer. The message says why, and names no layer."""


class Unservable(Unsupported):
    """Neither the plugin nor upstream can compute this layer. The message gives the way out."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Raise ValueError unless `value` is one of `choices`. `name` says what it is."""
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(str, choices))}")


def check_type(name: str, value: object, kind: type) -> None:
    """Raise TypeError unless `value` is a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a {kind.__name__}")


def check_tensors(**tensors: object) -> None:
    """Raise TypeError unless each keyword is a tensor."""
    for name, value in tensors.items():
        check_type(name, value, torch.Tensor)


def check_optional_tensors(**tensors: object) -> None:
    """Raise TypeError unless each keyword is a tensor or None."""
    check_tensors(**{name: value for name, value in tensors.items() if value is not None})


def constant(option: Any) -> Any:
    """Return an option's plain value, where torch.compile would trace a number as a symbol."""
    if isinstance(option, tuple | list):
        return tuple([constant(each) for each in option])
    return guard_scalar(option) if isinstance(option, int | float) else option


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], meaning: str) -> None:
    """Raise ValueError unless `tensor` has that shape. `meaning` explains it to the user."""
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)} ({meaning})")


def check_device(device: torch.device, **tensors: torch.Tensor | None) -> None:
    """Raise ValueError unless each keyword is None or a tensor on `device`."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} and the other tensors on {device}; move it there")
