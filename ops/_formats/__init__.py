"""Weight formats. Each is a layout, a plain decoder and, in `loaders`, an in-kernel tile loader."""

import torch

from .base import Weight
from .dense import DenseWeight
from .fp8 import Fp8Weight
from .gguf import GgufWeight

_FORMATS: dict[str, type[Weight]] = {kind.__name__: kind for kind in (DenseWeight, Fp8Weight, GgufWeight)}


def as_weight(value: object, name: str) -> Weight:
    if isinstance(value, torch.Tensor):
        return DenseWeight(value)
    if not isinstance(value, Weight):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor, an Fp8Weight or a GgufWeight")
    return value


def pack(weight: Weight) -> tuple[str, list[torch.Tensor | None]]:
    """A string and three tensors, which is what a custom op can carry."""
    return f"{type(weight).__name__}:{weight._layout}", weight._tensors


def unpack(tag: str, tensors: list[torch.Tensor | None]) -> Weight:
    kind, layout = tag.split(":")
    return _FORMATS[kind]._rebuild(layout, tensors)
