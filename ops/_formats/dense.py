from dataclasses import dataclass
from typing import Any

import torch

from .base import Index, Weight

DENSE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DENSE_NAMES = {dtype: name for name, dtype in DENSE_DTYPES.items()}


@dataclass(frozen=True, eq=False)
class DenseWeight(Weight):
    data: torch.Tensor

    @property
    def _format(self) -> str:
        return DENSE_NAMES[self.data.dtype]

    @classmethod
    def _rebuild(cls, layout: str, tensors: list[Any]) -> Weight:
        return cls(tensors[0])

    def _decode(self, experts: Index, dtype: torch.dtype) -> torch.Tensor:
        return self.data[experts].to(dtype)
