"""Weight formats, one module each. Importing a module registers its formats."""

import torch

from ..checks import FLOAT_DTYPES, check_choice
from .aiter import ShuffledFp8Weight, ShuffledWeight
from .base import FORMATS, KINDS, Format, Weight, check_table, format_named, usual_formats
from .dense import DenseWeight
from .exllama import ExLlamaWeight
from .fp4 import Fp4Weight
from .fp8 import Fp8Weight
from .gguf import GgufWeight
from .gguf.pair import GgufPair
from .integer import IntWeight

__all__ = [
    "FORMATS",
    "KINDS",
    "ExLlamaWeight",
    "Format",
    "Fp4Weight",
    "Fp8Weight",
    "GgufPair",
    "GgufWeight",
    "IntWeight",
    "ShuffledFp8Weight",
    "ShuffledWeight",
    "Weight",
    "as_weight",
    "format_named",
    "usual_formats",
]


def as_weight(value: object, name: str) -> Weight:
    """Return a matrix that a user gave as a `Weight`. `name` is its argument's, for errors."""
    if isinstance(value, torch.Tensor):
        check_table(name, value)
        check_choice(f"the dtype of {name}", value.dtype, FLOAT_DTYPES)
        return DenseWeight(value)
    if not isinstance(value, Weight):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor, or a format such as Fp8Weight")
    return value
