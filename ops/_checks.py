"""Argument checks that routing and experts share."""

from collections.abc import Collection

import torch

BACKENDS = ("auto", "reference", "torch", "triton", "hpu")
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_EXPERTS = 1024
MAX_TOP_K = 32


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; use one of {', '.join(map(str, choices))}")


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)} ({meaning})")


def check_device(device: torch.device, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} and the other tensors on {device}; move it there")


def resolve_backend(backend: str, device: torch.device) -> str:
    check_choice("backend", backend, BACKENDS)
    if backend == "auto":
        return {"cuda": "triton", "hpu": "hpu"}.get(device.type, "torch")
    return backend
