"""Compare a loaded layer with its file, as the `gguf` library decodes it before any cut or merge."""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ....ops import Experts
from ...vllm.loading.checkpoint.compare import check_close
from ...vllm.loading.checkpoint.sampling import sampled_rows
from ...vllm.loading.share import experts_here, span_of
from ..file import GgufFile


def bias_of(matrix: str) -> str:
    return matrix.replace(".weight", ".bias")


def compare_with_file(file: GgufFile, index: int, layer: RoutedExperts, experts: Experts) -> None:
    """Compare the layer's sample of rows. Raises Mismatch."""
    _, hidden, width = experts.matrices[1].shape
    for expert, turn in layer.sampling.turns(list(experts_here(layer))).items():
        for compare, count in ((_compare_gate_and_up, width), (_compare_down, hidden)):
            rows = sampled_rows(turn, range(count), count)
            compare(file, index, layer, experts, expert, slice(rows.start, rows.stop))


def _compare_gate_and_up(
    file: GgufFile, index: int, layer: RoutedExperts, experts: Experts, expert: int, sampled: slice
) -> None:
    gate, up, down = file.expert_tensors(index)
    width = file.tensor(down).shape[2]
    own = span_of(layer, width)
    rows = range(len(own))[sampled]
    table_row = experts_here(layer)[expert]
    for half, name in enumerate((gate, up)):
        start = own.start + rows.start + (half * width if gate == up else 0)
        in_the_file = expert, slice(start, start + len(rows))
        if experts.interleaved:
            held = range(2 * rows.start, 2 * rows.stop)
            of_this_half = slice(half, None, 2)
        else:
            held = range(half * len(own) + rows.start, half * len(own) + rows.stop)
            of_this_half = slice(None)
        found = experts.matrices[0].decode_rows(table_row, held)
        check_close(layer, name, found[of_this_half], file.decoded(name, in_the_file))
        if experts.gate_up_bias is not None:
            found = experts.gate_up_bias[table_row, held.start : held.stop]
            check_close(layer, bias_of(name), found[of_this_half], file.decoded(bias_of(name))[in_the_file])


def _compare_down(
    file: GgufFile, index: int, layer: RoutedExperts, experts: Experts, expert: int, sampled: slice
) -> None:
    down = file.expert_tensors(index)[2]
    _, hidden, width = file.tensor(down).shape
    own = span_of(layer, width)
    table_row = experts_here(layer)[expert]
    expected = file.decoded(down, (expert, sampled))[:, own.start : own.stop]
    check_close(layer, down, experts.matrices[1].decode_rows(table_row, range(hidden)[sampled]), expected)
    if experts.down_bias is not None:
        whole = file.decoded(bias_of(down), expert)
        expected = torch.zeros_like(whole) if layer.moe_config.tp_rank else whole  # the ranks' are summed
        check_close(layer, bias_of(down), experts.down_bias[table_row], expected)
