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
    """Nor can upstream. The message gives the way out."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(str, choices))}")


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a {kind.__name__}")


def check_tensors(**tensors: object) -> None:
    for name, value in tensors.items():
        check_type(name, value, torch.Tensor)


def check_optional_tensors(**tensors: object) -> None:
    check_tensors(**{name: value for name, value in tensors.items() if value is not None})


def constant(option: Any) -> Any:
    """An option's value, where a compiler with dynamic shapes would trace a number as a symbol."""
    if isinstance(option, tuple | list):
        return tuple([constant(each) for each in option])
    return guard_scalar(option) if isinstance(option, int | float) else option


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)} ({meaning})")


def check_device(device: torch.device, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} and the other tensors on {device}; move it there")
