"""A kernel launch held as data, so that it can be run, counted, or only compiled."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton


@dataclass(frozen=True)
class Launch:
    name: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments)


def run(launches: Iterable[Launch], device: torch.device) -> None:
    if device.type != "cuda" and not triton.knobs.runtime.interpret:
        raise ValueError(
            f"the triton backend got tensors on {device}; move them to a GPU, use backend='torch', "
            "or set TRITON_INTERPRET=1 before Triton is imported"
        )
    # Triton launches on the current device, wherever the tensors are.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        for launch in launches:
            launch.kernel[launch.grid](**launch.arguments)
