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
    """A tensor that must be written. It is looked up by name, since a loader may put another in its place."""

    layer_name: str
    name: str  # for the user
    module: torch.nn.Module
    attribute: str
    experts: list[int] | None = None  # which one each of its first rows is, if they are experts

    def places(self) -> list[torch.Tensor]:
        """Return the marks' bytes, as views of [experts or 1, marks, bytes]."""
        tensor = getattr(self.module, self.attribute)
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return []
        if not (tensor.dim() and tensor.numel() and tensor.is_contiguous()):
            return []
        return _places_in(tensor.data[None] if self.experts is None else tensor.data[: len(self.experts)])

    def mark(self) -> bool:
        """Write the marks, and return whether there is room for any."""
        places = self.places()
        for place in places:
            place.copy_(_mark_like(place))
        return bool(places)

    def check(self) -> None:
        """Raise Mismatch if any marked place still holds its mark."""
        whose = ""
        # vLLM makes a matrix that it quantises as it loads only once all of it has come.
        is_unwritten = self.attribute == "weight" and getattr(
            self.module._parameters.get("weight"), "is_meta", False
        )
        for place in self.places():
            left = (place == _mark_like(place)).all(2).any(1).nonzero()
            if len(left):
                is_unwritten = True
                whose = f" of expert {self.experts[int(left[0])]}" if self.experts else ""
        if is_unwritten:
            raise mismatch(self.layer_name, f"{self.name}{whose} was never written, or only in part")


@contextlib.contextmanager
def first_load(model: torch.nn.Module) -> Iterator[None]:
    """Surround a loader's `load_weights`, which comes before vLLM processes the weights. Raises Mismatch."""
    needed = list(_other_parameters(model))
    for each in needed:
        each.mark()
    for position, layer in enumerate(layers_of(model)):
        layer.sampling = Sampling(position)
        if layer.watch is not None and not layer.watch.unseen:
            tables = [each for each in _tables(layer) if each.mark()]
            layer.watch.marked = {each.name for each in tables}
            needed += tables
    yield
    for each in needed:
        each.check()


def _tables(layer: RoutedExperts) -> list[Marked]:
    rows = experts_here(layer)
    experts = sorted(rows, key=rows.__getitem__)
    # Padding need not be written. The watch counts such a layer's tensors instead.
    names = [*layer.watch.input_scales, *(() if _is_padded(layer) else layer.watch.needed)]
    return [Marked(layer.layer_name, name, layer, name, experts) for name in names if experts]


def _is_padded(layer: RoutedExperts) -> bool:
    config = layer.moe_config
    width = config.intermediate_size_per_partition
    return (
        config.hidden_dim != config.hidden_dim_unpadded
        or width != config.intermediate_size_per_partition_unpadded
        or width * config.tp_size != config.intermediate_size
    )


def _other_parameters(model: torch.nn.Module) -> Iterator[Marked]:
    """Find each block's gate, selection bias and shared experts."""
    seen: set[int] = set()
    for block_name, block in model.named_modules():
        runner = next((each for each in block.children() if isinstance(each, MoERunner)), None)
        if runner is None:
            continue
        in_runner = set(runner.modules())
        for path, module in block.named_modules():
            # A block may be a whole decoder layer, so go by what is in the runner or named like its parts.
            child = path.partition(".")[0]
            is_part = module in in_runner or any(word in child for word in BESIDE_THE_RUNNER)
            for attribute, parameter in module.named_parameters(recurse=False):
                is_needed = attribute == SELECTION_BIAS or (is_part and attribute in NEEDED)
                if is_needed and id(parameter) not in seen:
                    seen.add(id(parameter))
                    name = ".".join(filter(None, (block_name, path, attribute)))
                    yield Marked(runner.layer_name, name, module, attribute)


def _places_in(data: torch.Tensor) -> list[torch.Tensor]:
    """Choose the last bytes of each item along the first axis, and the first of every few of its rows."""
    raw = data.view(len(data), -1).view(torch.uint8)
    # Four bytes are enough for a NaN. Any other value needs eight, not to be met by chance.
    size = 4 if data.is_floating_point() and data.element_size() > 1 else 8
    if raw.shape[1] < size:
        return []
    places = [raw[:, None, -size:]]
    if raw.shape[1] >= 2 * size:
        row_bytes = raw.shape[1] // data.shape[1]
        places.append(raw[:, :-size].unfold(1, size, max(LEAST_GAP, MARKED_EVERY * row_bytes)))
    return places


def _mark_like(place: torch.Tensor) -> torch.Tensor:
    return torch.tensor(MARK[: place.shape[2]], dtype=torch.uint8, device=place.device)
