"""Describe experts to the C kernels, which read their tensors where they lie."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, cast

import torch

from ...checks import Unsupported
from ...formats import Fp4Weight, Fp8Weight, GgufPair, GgufWeight, IntWeight, Weight
from ...formats.fp8 import FNUZ
from ...formats.gguf import GGML_TYPES
from ...formats.gguf.codebooks import GRIDS, codebook
from ...spec import Experts
from . import library, structs

CPU = torch.device("cpu")


class BoundLayer:
    """This is a layer as the kernels take it. It keeps alive the memory that it points to."""

    def __init__(self, layer: structs.LayerStruct, tensors: list[torch.Tensor]) -> None:
        self.layer = layer
        self.tensors = [tensor.detach() for tensor in tensors]
        self.is_projection = layer.up_tables == 0
        self.outputs = layer.down.rows
        self.run = functools.partial(library.load().run_experts, ctypes.byref(layer))


def _view(tensor: torch.Tensor | None, rows_each: int = 1, is_shuffled: bool = False) -> structs.View:
    """Describe a tensor as `[experts, rows, columns]`. It may lack the later dimensions."""
    if tensor is None:
        return structs.View()
    while tensor.dim() < 3:
        tensor = tensor.unsqueeze(-1)
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    start = tensor.data_ptr()
    return structs.View(
        data=start,
        end=start + last + tensor.itemsize,
        expert_stride=strides[0],
        row_stride=strides[1],
        column_stride=strides[2],
        type=structs.TYPES[tensor.dtype],
        columns=tensor.shape[2],
        row_bytes=tensor.shape[2] * tensor.itemsize,
        rows_each=rows_each,
        is_shuffled=is_shuffled,
    )


@functools.cache
def _codebook_tensors(ggml_type: str) -> tuple[torch.Tensor, ...]:
    """Give the fields of a `Codebook`."""
    values = codebook(ggml_type, CPU)
    width = GRIDS[ggml_type].width
    bits = 16 // width  # with which each of an entry's values names its level
    levels, places = values.view(-1, width).unique(return_inverse=True)
    entries = (places << torch.arange(0, 16, bits, device=CPU)).sum(1)
    padded_levels = torch.nn.functional.pad(levels, (0, 2**bits - len(levels)))
    low_bytes = entries.to(torch.uint8)
    high_bytes = (entries >> 8).to(torch.uint8)
    return values, low_bytes, high_bytes, padded_levels.repeat(64 >> bits)


@functools.cache
def _fp8_magnitudes(dtype: torch.dtype) -> torch.Tensor:
    """Give the low bytes, and then the high, of the bfloat16 that each code without a sign stands for."""
    codes = torch.arange(128, dtype=torch.uint8, device=CPU)
    magnitudes = codes.view(dtype).to(torch.bfloat16)
    return magnitudes.view(torch.uint8).view(-1, 2).T.contiguous()


class TableLayout(NamedTuple):
    """This is what a table needs beside its codes."""

    format: str  # as the C library names it
    scale: structs.View = structs.View()
    zero: structs.View = structs.View()
    row_scale: structs.View = structs.View()
    codebook: structs.Codebook = structs.Codebook()
    group: int = 0
    is_signed: bool = False


def _dense(weight: Weight) -> TableLayout:
    if weight.data.stride(1) == 1 and weight.data.stride(2) != 1:  # a BLAS reads these better
        raise Unsupported(f"the CPU kernels do not read {weight.format.name} that is stored by columns")
    return TableLayout(
        {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[weight.data.dtype]
    )


def _fp8(weight: Weight) -> TableLayout:
    weight = cast(Fp8Weight, weight)
    name = "E4M3_FNUZ" if weight.data.dtype == FNUZ else "E4M3"
    low, high = _fp8_magnitudes(weight.data.dtype)
    book = structs.Codebook(low_bytes=low.data_ptr(), high_bytes=high.data_ptr())
    if weight.block is None:
        return TableLayout(name, row_scale=_view(weight.fp8_scales.grid), codebook=book)
    rows, columns = weight.block
    return TableLayout(name, scale=_view(weight.scale, rows), group=columns, codebook=book)


def _integer(weight: Weight) -> TableLayout:
    weight = cast(IntWeight, weight)
    if weight.group % 32 == 0:
        suffix = ""
    elif weight.group % 16 == 0:
        suffix = "_BY_16"
    else:
        suffix = "_BY_1"
    return TableLayout(
        f"INT{weight.bits}{suffix}",
        scale=_view(weight.scale),
        zero=_view(weight.zero, weight.zeros_packed),
        group=weight.group,
        is_signed=weight.data.dtype == torch.int8,
    )


def _mxfp4(weight: Weight) -> TableLayout:
    return TableLayout("MX", scale=_view(cast(Fp4Weight, weight).scale))


def _nvfp4(weight: Weight) -> TableLayout:
    weight = cast(Fp4Weight, weight)
    outer = weight.global_scale
    parts = 2 if outer is not None and outer.dim() == 2 else 1  # gate and up may each have their own
    row_scale = _view(outer, rows_each=weight.shape[1] // parts)
    return TableLayout("NVFP4", scale=_view(weight.scale), row_scale=row_scale)


def _ggml(weight: Weight) -> TableLayout:
    name = weight.format.name
    if name not in GRIDS:
        return TableLayout(name)
    addresses = [each.data_ptr() for each in _codebook_tensors(name)]
    return TableLayout(name, codebook=structs.Codebook(*addresses))


# The formats that the kernels know, by name. A subclass with a layout of its own has a name of its own.
LAYOUTS: dict[str, Callable[[Weight], TableLayout]] = {
    **dict.fromkeys(("fp32", "fp16", "bf16", "aiter_fp16", "aiter_bf16"), _dense),
    **dict.fromkeys(("fp8", "fp8_block32", "fp8_block64", "fp8_block128"), _fp8),
    **dict.fromkeys(("aiter_fp8", "aiter_fp8_block128"), _fp8),
    **dict.fromkeys(("int4", "int4_group32", "int4_fine", "int8", "int8_group32", "int8_fine"), _integer),
    **dict.fromkeys(("nvfp4", "nvfp4_fine"), _nvfp4),
    "mxfp4": _mxfp4,
    **dict.fromkeys(GGML_TYPES, _ggml),
}


def _table(weight: Weight, bias: torch.Tensor | None) -> structs.Table:
    """Describe one matrix of every expert. Raises Unsupported for a format that is not listed."""
    if weight.format.name not in LAYOUTS:
        raise Unsupported(f"the CPU kernels do not read {weight.format.name}")
    layout = LAYOUTS[weight.format.name](weight)
    format_in_c = ctypes.c_char.in_dll(library.load(), f"format_{layout.format}")
    fields = dict(layout._asdict(), format=ctypes.addressof(format_in_c))
    codes = _view(weight.data, is_shuffled=weight.format.shuffled)
    _, rows, columns = weight.shape
    return structs.Table(codes=codes, bias=_view(bias), rows=rows, columns=columns, **fields)


def halves_of(pair: GgufPair, bias: torch.Tensor | None) -> list[tuple[Weight, torch.Tensor | None]]:
    """Give gate and up as tables of their own, each with its bias."""
    halves: list[tuple[Weight, torch.Tensor | None]] = []
    for index, (name, start) in enumerate(pair._starts):
        kind = GGML_TYPES[name]
        data = pair.data.narrow(2, start, pair.columns // kind.block_values * kind.block_bytes)
        if bias is None:
            own_bias = None
        elif pair.alternating:
            own_bias = bias[:, index::2]
        else:
            own_bias = bias.chunk(2, 1)[index]
        halves.append((GgufWeight(data, name), own_bias))
    return halves


def _up_tables(experts: Experts) -> list[structs.Table]:
    """Describe gate and up: as one table, or as two if they differ in type."""
    up = experts.matrices[0]
    if isinstance(up, GgufPair) and experts.gated and up.alternating == experts.interleaved:
        return [_table(*half) for half in halves_of(up, experts.gate_up_bias)]
    return [_table(up, experts.gate_up_bias)]


def layer_of(experts: Experts) -> BoundLayer:
    """Describe a layer's experts and their activation. Raises Unsupported."""
    given = experts.nonlinearity
    activation = structs.ActivationStruct(
        function=structs.FUNCTIONS.index(given.name),
        gated=given.gated,
        interleaved=given.interleaved,
        limit=given.limit or math.inf,
        alpha=given.alpha or 1,
        up_offset=given.up_offset or 0,
        up_limit=given.up_limit or math.inf,
    )
    up = _up_tables(experts)
    down = experts.matrices[1]
    layer = structs.LayerStruct(
        up=tuple(up),
        up_tables=len(up),
        down=_table(down, experts.down_bias),
        expert_map=_view(None if experts.expert_map is None else experts.expert_map[None]),
        activation=activation,
        experts=down.shape[0],
        ids=experts.id_count,
        weight_on_input=experts.weight_on_input,
    )
    return BoundLayer(layer, experts.tensors)


def projection_of(weight: Weight, bias: torch.Tensor | None) -> BoundLayer:
    """Describe one table as a layer that only multiplies by it. Raises Unsupported."""
    layer = structs.LayerStruct(down=_table(weight, bias), experts=weight.shape[0], ids=weight.shape[0])
    return BoundLayer(layer, [each for each in (*weight.tensors.values(), bias) if each is not None])
