from typing import Any

import torch

Index = int | slice | torch.Tensor


class Weight:
    """A table of expert matrices, `[E, N, K]` once decoded."""

    data: torch.Tensor

    @property
    def _shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def _format(self) -> str:
        """The name that tiles are chosen and tuned by."""
        raise NotImplementedError

    @property
    def _layout(self) -> str:
        return ""

    @property
    def _tensors(self) -> list[torch.Tensor | None]:
        return [self.data, None, None]

    @classmethod
    def _rebuild(cls, layout: str, tensors: list[Any]) -> "Weight":
        raise NotImplementedError

    def _decode(self, experts: Index, dtype: torch.dtype) -> torch.Tensor:
        raise NotImplementedError


def check_table(name: str, data: torch.Tensor) -> None:
    if data.numel() == 0:
        raise ValueError(
            f"{name} is an empty placeholder of shape {list(data.shape)}: a quantiser or a sharded loader "
            "has moved its values elsewhere; pass the tensor that holds them"
        )
    if data.dim() != 3:
        raise ValueError(f"{name} has shape {list(data.shape)}; expected [experts, rows, columns]")
