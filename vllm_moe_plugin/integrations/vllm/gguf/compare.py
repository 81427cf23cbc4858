"""A layer beside its file, as the `gguf` library decodes it before any cut or merge."""

from typing import Any

import torch

from ....ops import Experts
from ....ops.formats.base import ROW_TILE
from ...gguf.file import GgufFile
from ..loading.checkpoint.compare import check_close
from ..loading.share import experts_here, span_of


def compare_with_file(file: GgufFile, index: int, layer: Any, experts: Experts) -> None:
    gate, up, down = file.expert_tensors(index)
    _, hidden, width = file.tensor(down).shape
    own, here = span_of(layer, width), experts_here(layer)
    for expert, end in zip(
        layer.sampling.turns(list(here)), (slice(ROW_TILE), slice(-ROW_TILE, None)), strict=False
    ):
        row, step = here[expert], 2 if experts.interleaved else 1
        for half, name in enumerate((gate, up)):
            rows = range(len(own))[end]
            start = own.start + rows.start + (width if half and gate == up else 0)
            first = step * rows.start + (0 if experts.interleaved else half * len(own))
            held = range(first, first + step * len(rows))
            own_half = slice(half if experts.interleaved else 0, None, step)
            stored = expert, slice(start, start + len(rows))
            check_close(
                layer, name, experts.matrices[0].decode_rows(row, held)[own_half], file.decoded(name, stored)
            )
            if experts.gate_up_bias is not None:
                bias = name.replace(".weight", ".bias")
                found = experts.gate_up_bias[row, held.start : held.stop]
                check_close(layer, bias, found[own_half], file.decoded(bias, stored))
        rows = range(hidden)[end]
        expected = file.decoded(down, (expert, end))[:, own.start : own.stop]
        check_close(layer, down, experts.matrices[1].decode_rows(row, rows), expected)
        if experts.down_bias is not None:
            whole = file.decoded(bias := down.replace(".weight", ".bias"), expert)
            once = torch.zeros_like(whole) if layer.moe_config.tp_rank else whole  # the ranks' are summed
            check_close(layer, bias, experts.down_bias[row], once)
