"""A layer's tensors as rows of bytes, so that copying an expert knows no format."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..formats import Weight
from ..spec import Experts

ALIGNMENT = 64  # of each row in a pool, in bytes


def _biases(experts: Experts) -> dict[str, torch.Tensor]:
    """Return the biases that the layer has, by their fields' names."""
    biases = {"gate_up_bias": experts.gate_up_bias, "down_bias": experts.down_bias}
    return {name: bias for name, bias in biases.items() if bias is not None}


def expert_tables(experts: Experts) -> list[torch.Tensor]:
    """List every tensor that has an expert dimension."""
    tables = []
    for weight in experts.matrices:
        tables += [tensor for name, tensor in weight.tensors.items() if name not in weight.SHARED]
    return [*tables, *_biases(experts).values()]


def _row_bytes(table: torch.Tensor) -> int:
    """Return the bytes from an expert's first element to its last.

    They include any gaps, so that a copy keeps the strides that the kernels were compiled for.
    """
    last = sum((size - 1) * stride for size, stride in zip(table.shape[1:], table.stride()[1:], strict=True))
    return (last + 1) * table.element_size()


def compact(experts: Experts, is_usable: Callable[[torch.Tensor], bool] = lambda _: True) -> Experts:
    """Return the layer with a copy of each table that cannot serve as it is.

    That is a table that `is_usable` refuses, or one whose experts are interleaved, so that copying one of
    them would copy parts of the others.
    """

    def compacted(table: torch.Tensor) -> torch.Tensor:
        if _row_bytes(table) <= 2 * table[0].nbytes:
            return table if is_usable(table) else table.clone()
        # A column-major table stays so, because a BLAS would sum the other layout in another order.
        by_columns = table.dim() == 3 and table.stride(1) == 1
        return table.mT.contiguous().mT if by_columns else table.contiguous()

    up, down = (weight.with_tables(compacted) for weight in experts.matrices)
    biases = {name: compacted(bias) for name, bias in _biases(experts).items()}
    return replace(experts, gate_up=up, down=down, **biases)  # type: ignore[arg-type]


def as_rows(table: torch.Tensor) -> torch.Tensor:
    """View a table as uint8, with a row for each expert."""
    size = table.element_size()
    shape = (len(table), _row_bytes(table))
    strides = (table.stride(0) * size, 1)
    rows = torch.empty(0, dtype=torch.uint8, device=table.device)
    return rows.set_(table.untyped_storage(), int(table.storage_offset()) * size, shape, strides)


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def layout_of(experts: Experts) -> tuple[int, ...]:
    """Return the bytes that one expert takes of each table, in a pool."""
    return tuple(_aligned(_row_bytes(table)) for table in expert_tables(experts))


def split_into_tables(memory: torch.Tensor, layout: Sequence[int], count: int) -> list[torch.Tensor]:
    """Cut flat `memory` into a table of `count` rows for each size in `layout`."""
    starts = itertools.accumulate(layout, initial=0)
    return [
        memory[count * start : count * (start + size)].view(count, size)
        for start, size in zip(starts, layout, strict=False)
    ]


def held_in(
    experts: Experts, rows: Sequence[torch.Tensor], to_device: Callable[[torch.Tensor], torch.Tensor]
) -> Experts:
    """Return the same layer, reading its tables from `rows`. `to_device` moves its few other tensors."""
    remaining = iter(rows)  # in the order of `expert_tables`

    def in_next_rows(table: torch.Tensor) -> torch.Tensor:
        typed = next(remaining).view(table.dtype)
        return typed.as_strided((len(typed), *table.shape[1:]), (typed.stride(0), *table.stride()[1:]))

    def moved(weight: Weight) -> Weight:
        tensors = {
            name: to_device(tensor) if name in weight.SHARED else in_next_rows(tensor)
            for name, tensor in weight.tensors.items()
        }
        return replace(weight, **tensors)  # type: ignore[type-var]

    up, down = map(moved, experts.matrices)
    biases = {name: in_next_rows(bias) for name, bias in _biases(experts).items()}
    expert_map = None if experts.expert_map is None else to_device(experts.expert_map)
    return replace(experts, gate_up=up, down=down, expert_map=expert_map, **biases)  # type: ignore[arg-type]
