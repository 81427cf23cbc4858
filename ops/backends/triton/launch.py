"""A kernel launch held as data, so that it can be run, counted, or only compiled."""

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import triton


class Launch(NamedTuple):
    name: str
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments)


# Triton's own two are jitted functions, and take microseconds on the host.
def cdiv(size: int, part: int) -> int:
    return -(-size // part)


def next_power_of_2(size: int) -> int:
    return 1 << (size - 1).bit_length()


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
