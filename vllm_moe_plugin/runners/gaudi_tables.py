"""Changes to a layer's tables that let Intel's op run it."""

from typing import Any

import torch

from .. import settings
from ..ops.checks import Unservable
from ..ops.formats import Fp8Weight, Weight
from ..plan.memory import gib

PREFIXES = ("w13", "w2")


def keep_fp8(module: Any, prefix: str, data: torch.Tensor, scale: torch.Tensor) -> None:
    """As buffers, since vllm-gaudi frees the card by moving the module."""
    module.register_buffer(f"{prefix}_fp8", data, persistent=False)
    module.register_buffer(f"{prefix}_fp8_scale", scale, persistent=False)


def kept_fp8(module: Any) -> dict[str, Fp8Weight]:
    return {
        prefix: Fp8Weight(getattr(module, f"{prefix}_fp8"), getattr(module, f"{prefix}_fp8_scale"))
        for prefix in PREFIXES
        if hasattr(module, f"{prefix}_fp8")
    }


def _tables(module: Any, prefix: str) -> list[torch.Tensor]:
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return [each for name, each in named if name.startswith(f"{prefix}_") and each.dim() > 1]


def can_interleave(module: Any, rows: int) -> bool:
    """Not if a scale is shared by a block of rows, or by a half."""
    return all(each.shape[1] in (1, rows) for each in _tables(module, "w13"))


def set_interleaved(module: Any, wanted: bool) -> None:
    """In place, so that vllm-gaudi's views are right again once it is undone."""
    if getattr(module, "rows_interleaved", False) == wanted:
        return
    module.rows_interleaved = wanted
    for table in _tables(module, "w13"):
        if table.shape[1] > 1:
            halves = table.data.unflatten(1, (2, -1) if wanted else (-1, 2))
            table.data.copy_(halves.transpose(1, 2).flatten(1, 2).clone())


def refuse_reloads(module: Any) -> None:
    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"the plugin has rearranged {module.layer_name}; restart to load other weights")

    for table in _tables(module, "w13"):
        table.weight_loader = refuse  # type: ignore[attr-defined]


def reencode(module: Any, matrices: tuple[Weight, Weight], largest: float) -> None:
    """With a scale for each row. Only one expert is ever wide."""
    for prefix, weight in zip(PREFIXES, matrices, strict=True):
        size, device = torch.Size(weight.shape), weight.data.device
        if device.type == "hpu" and size.numel() > (free := torch.hpu.mem_get_info()[0]):  # type: ignore[attr-defined]
            raise Unservable(
                f"in FP8 it needs {gib(size.numel())}, and {gib(free)} is free; unset {settings.REENCODE}"
            )
        data, scale = (
            torch.empty(size, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(size[:2], device=device),
        )
        for expert in range(size[0]):
            values = weight.decode(expert, torch.float32)
            scale[expert] = values.abs().amax(1).clamp(min=1e-20) / largest
            data[expert] = (values / scale[expert, :, None]).to(data.dtype)
        for table in _tables(module, prefix):
            if table is not getattr(module, f"{prefix}_bias", None):
                table.data = table.new_empty(0)
        keep_fp8(module, prefix, data, scale)
