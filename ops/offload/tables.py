"""A layer's tensors as rows of bytes, so that copying an expert knows no format."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..spec import Experts

BIASES = ("gate_up_bias", "down_bias")
ALIGNMENT = 64


def expert_tables(experts: Experts) -> list[torch.Tensor]:
    """Every tensor that has an expert dimension."""
    stored = [
        each
        for weight in experts.matrices
        for name, each in weight.tensors.items()
        if name not in weight.SHARED
    ]
    return stored + [bias for name in BIASES if (bias := getattr(experts, name)) is not None]


def _row_bytes(table: torch.Tensor) -> int:
    """With any gaps, so that a copy keeps the strides that the kernels were compiled for."""
    last = sum((size - 1) * stride for size, stride in zip(table.shape[1:], table.stride()[1:], strict=True))
    return (last + 1) * table.element_size()


def compact(experts: Experts, is_usable: Callable[[torch.Tensor], bool] = lambda _: True) -> Experts:
    """Copy each table that is not usable, or whose experts are interleaved and so drag each other along."""

    def own(table: torch.Tensor) -> torch.Tensor:
        if _row_bytes(table) <= 2 * table[0].nbytes:
            return table if is_usable(table) else table.clone()
        by_columns = table.dim() == 3 and table.stride(1) == 1  # a BLAS sums in another order
        return table.mT.contiguous().mT if by_columns else table.contiguous()

    up, down = (weight.with_tables(own) for weight in experts.matrices)
    biases = {name: own(bias) for name in BIASES if (bias := getattr(experts, name)) is not None}
    return replace(experts, gate_up=up, down=down, **biases)  # type: ignore[arg-type]


def as_rows(table: torch.Tensor) -> torch.Tensor:
    size = table.element_size()
    rows = torch.empty(0, dtype=torch.uint8, device=table.device)
    shape, strides = (len(table), _row_bytes(table)), (table.stride(0) * size, 1)
    return rows.set_(table.untyped_storage(), int(table.storage_offset()) * size, shape, strides)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def layout_of(experts: Experts) -> tuple[int, ...]:
    """The bytes that one expert takes of each table, in a pool."""
    return tuple(_aligned(_row_bytes(table)) for table in expert_tables(experts))


def carved(memory: torch.Tensor, layout: Sequence[int], count: int) -> list[torch.Tensor]:
    """Rows for `count` experts, in each table."""
    starts = itertools.accumulate(layout, initial=0)
    return [
        memory[count * start : count * (start + size)].view(count, size)
        for start, size in zip(starts, layout, strict=False)
    ]


def held_in(
    experts: Experts, rows: Sequence[torch.Tensor], to_device: Callable[[torch.Tensor], torch.Tensor]
) -> Experts:
    """The same layer, reading its tables from `rows`. `to_device` moves its few other tensors."""
    remaining = iter(rows)

    def moved(table: torch.Tensor) -> torch.Tensor:
        typed = next(remaining).view(table.dtype)
        return typed.as_strided((len(typed), *table.shape[1:]), (typed.stride(0), *table.stride()[1:]))

    up, down = (
        replace(
            weight,
            **{
                name: to_device(each) if name in weight.SHARED else moved(each)
                for name, each in weight.tensors.items()
            },
        )  # type: ignore[type-var]
        for weight in experts.matrices
    )
    others = {name: moved(bias) for name in BIASES if (bias := getattr(experts, name)) is not None}
    expert_map = None if experts.expert_map is None else to_device(experts.expert_map)
    return replace(experts, gate_up=up, down=down, expert_map=expert_map, **others)  # type: ignore[arg-type]
