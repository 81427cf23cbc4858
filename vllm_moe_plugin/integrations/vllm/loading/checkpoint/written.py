"""Check that a first load writes every tensor that an MoE block reads.

Each is marked beforehand, every few rows, with bytes that no checkpoint holds. None may be left.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from .. import stored
from ..share import experts_here
from .compare import layers_of
from .mismatch import mismatch
from .sampling import Sampling

# Its first half is a NaN in fp32, and ends in one in fp16 and bf16.
MARK = (0x5B, 0xE3, 0xD1, 0xFF, 0x9A, 0x27, 0xC6, 0x71)
MARKED_EVERY = 8  # rows
LEAST_GAP = 64  # bytes
# What a file gives the gate and the shared experts. Their other parameters may be optional, or unused.
NEEDED = (*stored.DATA, *stored.SCALES, "weight_scale_2", "weight_global_scale", "bias", "tid2eid")
SELECTION_BIAS = "e_score_correction_bias"
BESIDE_THE_RUNNER = ("gate", "router", "shared")  # words in the names of such modules of a block


class Marked(NamedTuple):
    """A marked tensor. `places` are views of its bytes, each [items, marks, bytes]."""

    layer_name: str
    name: str
    experts: list[int] | None  # which one each item is, if they are experts
    places: list[torch.Tensor]

    def check(self) -> None:
        for place in self.places:
            left = (place == _mark_like(place)).all(2).any(1).nonzero()
            if len(left):
                whose = f" of expert {self.experts[int(left[0])]}" if self.experts else ""
                raise mismatch(self.layer_name, f"{self.name}{whose} was never written, or only in part")


@contextlib.contextmanager
def first_load(model: torch.nn.Module) -> Iterator[None]:
    """Surround a loader's `load_weights`, which comes before vLLM processes the weights. Raises Mismatch."""
    marked = []
    for position, layer in enumerate(layers_of(model)):
        layer.sampling = Sampling(position)
        marked += _mark_tables(layer)
    others = list(_other_parameters(model))
    for layer_name, name, module, leaf in others:
        marked.append(Marked(layer_name, name, None, _mark(getattr(module, leaf), items=None)))
    gathering = [each for each in others if getattr(each[2], each[3]).is_meta]
    yield
    for each in marked:
        each.check()
    for layer_name, name, module, leaf in gathering:
        # vLLM makes and quantises such a matrix once all of it has come.
        if leaf == "weight" and module.weight.is_meta:
            raise mismatch(layer_name, f"{name} was never written, or only in part")


def _mark_tables(layer: RoutedExperts) -> list[Marked]:
    watch = layer.watch
    if watch is None or watch.unseen:
        return []
    rows = experts_here(layer)
    experts = sorted(rows, key=rows.__getitem__)
    # Padding need not be written. The watch counts such a layer's tensors instead.
    names = [*watch.input_scales, *(() if _is_padded(layer) else watch.needed)]
    marked = [
        Marked(layer.layer_name, name, experts, _mark(getattr(layer, name), len(rows))) for name in names
    ]
    watch.marked = {each.name for each in marked if each.places}
    return marked


def _is_padded(layer: RoutedExperts) -> bool:
    config = layer.moe_config
    width = config.intermediate_size_per_partition
    return (
        config.hidden_dim != config.hidden_dim_unpadded
        or width != config.intermediate_size_per_partition_unpadded
        or width * config.tp_size != config.intermediate_size
    )


def _other_parameters(model: torch.nn.Module) -> Iterator[tuple[str, str, torch.nn.Module, str]]:
    """Find each block's gate, biases and shared experts: its layer's name, theirs, and where they live."""
    seen: set[int] = set()
    for block_name, block in model.named_modules():
        for runner in block.children():
            if not isinstance(runner, MoERunner):
                continue
            for path, module in block.named_modules(prefix=block_name):
                for leaf, parameter in module.named_parameters(recurse=False):
                    name = f"{path}.{leaf}".lstrip(".")
                    is_new = id(parameter) not in seen
                    if is_new and _is_needed(name.removeprefix(block_name).lstrip("."), module, runner):
                        seen.add(id(parameter))
                        yield runner.layer_name, name, module, leaf


def _is_needed(name_in_block: str, module: torch.nn.Module, runner: MoERunner) -> bool:
    """A block may be a whole decoder layer, so go by what is in the runner or is named like its parts."""
    child, _, _ = name_in_block.partition(".")
    leaf = name_in_block.rpartition(".")[2]
    if leaf == SELECTION_BIAS:
        return True
    is_in_runner = any(module is each for each in runner.modules())
    return leaf in NEEDED and (is_in_runner or any(word in child for word in BESIDE_THE_RUNNER))


def _mark(parameter: torch.Tensor, items: int | None) -> list[torch.Tensor]:
    """Mark the first `items` along the first axis, or with None the whole. Returns where the marks are."""
    if torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return []
    if not (parameter.dim() and parameter.numel() and parameter.is_contiguous()):
        return []
    data = parameter.data[None] if items is None else parameter.data[:items]
    if not len(data):
        return []
    raw = data.view(len(data), -1).view(torch.uint8)
    # Four bytes are enough for a NaN. Any other value needs eight, not to be met by chance.
    size = 4 if data.is_floating_point() and data.element_size() > 1 else 8
    if raw.shape[1] < size:
        return []
    places = [raw[:, None, -size:]]
    if raw.shape[1] >= 2 * size:
        row_bytes = raw.shape[1] // data.shape[1]
        places.append(raw[:, :-size].unfold(1, size, max(LEAST_GAP, MARKED_EVERY * row_bytes)))
    for place in places:
        place.copy_(_mark_like(place))
    return places


def _mark_like(place: torch.Tensor) -> torch.Tensor:
    return torch.tensor(MARK[: place.shape[2]], dtype=torch.uint8, device=place.device)
