"""Changes to a layer's tables that let Intel's op run it."""

from dataclasses import dataclass, replace

import torch

from ... import settings
from ...ops.checks import Unservable
from ...ops.formats import Fp8Weight, Weight
from ...ops.formats.base import IntParts
from ...ops.formats.integer import LoadedIntWeight
from ...ops.spec import Experts
from ...plan.layer import ForeignModule
from ...plan.memory import gib

PREFIXES = ("w13", "w2")


def keep_fp8(module: ForeignModule, prefix: str, data: torch.Tensor, scale: torch.Tensor) -> None:
    """Keep a table in FP8 on the module, as buffers, since vllm-gaudi frees the card by moving modules."""
    module.register_buffer(f"{prefix}_fp8", data, persistent=False)
    module.register_buffer(f"{prefix}_fp8_scale", scale, persistent=False)


def kept_fp8(module: ForeignModule) -> dict[str, Fp8Weight]:
    """Return what `keep_fp8` has kept, by the table's prefix."""
    return {
        prefix: Fp8Weight(getattr(module, f"{prefix}_fp8"), getattr(module, f"{prefix}_fp8_scale"))
        for prefix in PREFIXES
        if hasattr(module, f"{prefix}_fp8")
    }


@dataclass(frozen=True, eq=False)
class OpIntWeight(LoadedIntWeight):
    """Integer weights, with their scales and zero points also as Intel's op takes them."""

    op_scale: torch.Tensor | None = None
    op_zero: torch.Tensor | None = None

    def int_parts(self) -> IntParts:
        assert self.op_scale is not None
        return IntParts(self.op_scale, self.zeros(0) if self.op_zero is None else self.op_zero)


def keep_int_parts(module: torch.nn.Module, matrices: tuple[Weight, Weight]) -> None:
    """Unpack the zero points and convert the scales once, where every step would have to."""
    parts = [weight.int_parts() for weight in matrices]
    is_ready = all(scale.dtype == torch.bfloat16 and isinstance(zero, int) for scale, zero in parts)
    if is_ready or any(weight.format.bits != 4 or weight.format.slow for weight in matrices):
        return
    for prefix, (scale, zero) in zip(PREFIXES, parts, strict=True):
        module.register_buffer(f"{prefix}_op_scale", scale.bfloat16(), persistent=False)
        unpacked = zero.bfloat16() if isinstance(zero, torch.Tensor) else None
        module.register_buffer(f"{prefix}_op_zero", unpacked, persistent=False)


def has_int_parts(module: torch.nn.Module) -> bool:
    return hasattr(module, "w2_op_scale")


def with_int_parts(module: torch.nn.Module, experts: Experts) -> Experts:
    """Return the experts with what `keep_int_parts` has kept, if anything."""
    if not has_int_parts(module):
        return experts

    def joined(prefix: str, weight: Weight) -> Weight:
        assert isinstance(weight, LoadedIntWeight)
        kept = getattr(module, f"{prefix}_op_scale"), getattr(module, f"{prefix}_op_zero")
        return OpIntWeight(weight.data, weight.scale, weight.zero, weight.bits, *kept)

    up, down = experts.matrices
    return replace(experts, gate_up=joined("w13", up), down=joined("w2", down))


def _tables(module: ForeignModule, prefix: str) -> list[torch.Tensor]:
    named = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    return [each for name, each in named if name.startswith(f"{prefix}_") and each.dim() > 1]


def can_interleave(module: ForeignModule, rows: int) -> bool:
    """Whether the first table's rows can be reordered: not if some, but not all, of them share a scale."""
    return all(each.shape[1] in (1, rows) for each in _tables(module, "w13"))


def set_interleaved(module: ForeignModule, wanted: bool) -> None:
    """Make gate's and up's rows alternate, or undo it. It works in place, so that vllm-gaudi's views hold."""
    if getattr(module, "rows_interleaved", False) == wanted:
        return
    module.rows_interleaved = wanted
    for table in _tables(module, "w13"):
        if table.shape[1] > 1:
            halves = table.data.unflatten(1, (2, -1) if wanted else (-1, 2))
            table.data.copy_(halves.transpose(1, 2).flatten(1, 2).clone())


def refuse_reloads(module: ForeignModule) -> None:
    """Make a later load fail, since it would write rows in the checkpoint's order and format."""

    def refuse(*_: object, **__: object) -> None:
        raise RuntimeError(f"the plugin has rearranged {module.layer_name}; restart to load other weights")

    for table in _tables(module, "w13"):
        table.weight_loader = refuse  # type: ignore[attr-defined]


def reencode(module: ForeignModule, matrices: tuple[Weight, Weight], largest: float) -> None:
    """Replace the tables by FP8 with a scale for each row. Only one expert at a time is held in fp32."""
    for prefix, weight in zip(PREFIXES, matrices, strict=True):
        size = torch.Size(weight.shape)
        device = weight.data.device
        free = torch.hpu.mem_get_info()[0] if device.type == "hpu" else None  # type: ignore[attr-defined]
        if free is not None and size.numel() > free:
            raise Unservable(
                f"in FP8 it needs {gib(size.numel())}, and {gib(free)} is free; unset {settings.REENCODE}"
            )
        data = torch.empty(size, dtype=torch.float8_e4m3fn, device=device)
        scale = torch.empty(size[:2], device=device)
        for expert in range(size[0]):
            values = weight.decode(expert, torch.float32)
            scale[expert] = values.abs().amax(1).clamp(min=1e-20) / largest
            data[expert] = (values / scale[expert, :, None]).to(data.dtype)
        for table in _tables(module, prefix):
            if table is not getattr(module, f"{prefix}_bias", None):
                table.data = table.new_empty(0)
        keep_fp8(module, prefix, data, scale)
