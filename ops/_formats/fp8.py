import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from .._checks import FLOAT_DTYPES, check_choice, check_device
from .base import Index, Weight, check_table

FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BLOCK_SIZES = (32, 64, 128)


@dataclass(frozen=True, eq=False)
class Fp8Weight(Weight):
    """FP8 experts: the real value is `data * scale`.

    `data` is `[E, N, K]`, e4m3fn or e4m3fnuz. `scale` is `[E]`, `[E, N]` or, with
    `block=(rows, columns)`, `[E, ceil(N / rows), ceil(K / columns)]`. `input_scale` is one static
    scale for this matrix's input, for the paths that quantise it; without one they scale dynamically.
    """

    data: torch.Tensor
    scale: torch.Tensor
    block: tuple[int, int] | None = None
    input_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        check_choice("the dtype of Fp8Weight data", self.data.dtype, (FN, FNUZ))
        check_table("Fp8Weight data", self.data)
        check_choice("the dtype of Fp8Weight scale", self.scale.dtype, FLOAT_DTYPES)
        check_device(self.data.device, scale=self.scale, input_scale=self.input_scale)
        experts, rows, columns = self.data.shape
        if self.block is None:
            expected = [[experts], [experts, rows]]
        else:
            if len(self.block) != 2:
                raise ValueError(f"Fp8Weight block is {self.block}; expected (rows, columns)")
            for size in self.block:
                check_choice("a side of Fp8Weight block", size, BLOCK_SIZES)
            expected = [[experts, -(-rows // self.block[0]), -(-columns // self.block[1])]]
        if list(self.scale.shape) not in expected:
            raise ValueError(
                f"Fp8Weight scale has shape {list(self.scale.shape)}; {self.data.dtype} data of shape "
                f"{list(self.data.shape)} with block={self.block} needs {' or '.join(map(str, expected))}"
            )
        if self.input_scale is not None and self.input_scale.numel() != 1:
            raise ValueError(
                f"Fp8Weight input_scale has shape {list(self.input_scale.shape)}; expected one value, "
                "such as the largest of the experts' scales"
            )

    def to(self, dtype: torch.dtype) -> "Fp8Weight":
        """The same values in the other FP8 encoding, exactly; `self` if it is in `dtype` already.

        A byte means half as much in e4m3fnuz, so the bytes stay and the scales change.
        """
        check_choice("dtype", dtype, (FN, FNUZ))
        if dtype == self.data.dtype:
            return self
        raw = self.data.view(torch.uint8)
        if dtype == FNUZ:
            raw, factor = raw.masked_fill(raw == 0x80, 0), 2.0  # negative zero would be NaN
        elif bool(((raw & 0x7F) == 0x7F).any()):
            raise ValueError("Fp8Weight data holds ±240, whose byte is NaN in e4m3fn; keep it in e4m3fnuz")
        else:
            factor = 0.5
        input_scale = None if self.input_scale is None else self.input_scale * factor
        return dataclasses.replace(
            self, data=raw.view(dtype), scale=self.scale * factor, input_scale=input_scale
        )

    @property
    def _format(self) -> str:
        return "fp8" if self.block is None else f"fp8_block{self.block[1]}"

    @property
    def _layout(self) -> str:
        return "" if self.block is None else f"{self.block[0]}x{self.block[1]}"

    @property
    def _tensors(self) -> list[torch.Tensor | None]:
        return [self.data, self.scale, self.input_scale]

    @classmethod
    def _rebuild(cls, layout: str, tensors: list[Any]) -> Weight:
        rows, _, columns = layout.partition("x")
        return cls(tensors[0], tensors[1], (int(rows), int(columns)) if layout else None, tensors[2])

    @property
    def _scale_grid(self) -> torch.Tensor:
        """The scales as a view of shape [E, row blocks, column blocks]."""
        if self.scale.dim() == 1:
            return self.scale[:, None, None].expand(-1, self.data.shape[1], 1)
        return self.scale[:, :, None] if self.block is None else self.scale

    def _decode(self, experts: Index, dtype: torch.dtype) -> torch.Tensor:
        scale = self._scale_grid[experts].float()
        if self.block is not None:
            _, rows, columns = self.data.shape
            scale = scale.repeat_interleave(self.block[0], -2)[..., :rows, :]
            scale = scale.repeat_interleave(self.block[1], -1)[..., :columns]
        return (self.data[experts].float() * scale).to(dtype)
