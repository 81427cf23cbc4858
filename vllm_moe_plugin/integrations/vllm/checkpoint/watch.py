"""See each tensor on its way into a layer, as the file gave it."""

import functools
import re
import types
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ....ops.formats.base import ROW_TILE
from .. import stored
from ..methods import convention_of, has_zero_points, method_of, row_of

WATCH = "_moe_plugin_watch"  # where a layer keeps its own
# By vLLM's shard ids. gpt-oss keeps gate and up in one tensor, in alternating rows.
ROLES = {"w1": "gate", "w3": "up", "w2": "down", "gpt_oss_w13": "gate_up", "gpt_oss_w2": "down"}
GPT_OSS_NAME = re.compile(
    r"layers\.(?P<layer>\d+)\.mlp\.experts\.((?P<expert>\d+)\.)?(?P<role>gate_up|down)_proj[._]?"
    r"(?P<ending>|blocks|scales|bias|weight|weight_scale)$"
)
# Written at both ends of each expert's part of a parameter. Its first half is a NaN in fp32.
MARK = (0x5B, 0xE3, 0xD1, 0xFF, 0x9A, 0x27, 0xC6, 0x71)


class _Reading(NamedTuple):
    name: str = ""
    start: int = 0
    size: int = 0


_reading = [_Reading()]


def named(weights: Iterable[tuple[str, Any]], gpt_oss: Mapping[int, Any] = {}) -> Iterator[tuple[str, Any]]:
    """A file's tensors, with a note of the one that is being loaded.

    gpt-oss cuts its tensors before its layers see them, so those layers, by their index, are shown them here.
    """
    for name, tensor in weights:
        if isinstance(tensor, torch.Tensor):
            _reading[0] = _Reading(name, tensor.data_ptr(), tensor.nbytes)
            if (found := GPT_OSS_NAME.search(name)) and (layer := gpt_oss.get(int(found["layer"]))):
                vars(layer)[WATCH].see_in_file(layer, found, tensor)
        yield name, tensor
    _reading[0] = _Reading()


def _name_in_file(tensor: torch.Tensor) -> str:
    name, start, size = _reading[0]
    return name if 0 <= tensor.data_ptr() - start < size else ""


@dataclass
class Sample:
    """Some rows of one matrix. Its tensors are kept whole until the weights tell how many rows it has."""

    convention: stored.Convention
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    total: int = 0
    rows: range = range(0)
    name: str = ""  # of the weights, in the file
    address: int = 0


def span_of(layer: Any, width: int) -> range:
    """This rank's part of an unsharded width. Ranks of MXFP4 and of padded FP8 take whole blocks."""
    config = layer.moe_config
    block = 32 if row_of(method_of(layer)).kind == "mxfp4" else 1
    each = -(-width // (block * config.tp_size)) * block
    if getattr(config, "tp_shard_with_padding", False):
        each = config.intermediate_size_per_partition
    return range(min(config.tp_rank * each, width), min((config.tp_rank + 1) * each, width))


def experts_here(layer: Any) -> dict[int, int]:
    """Each routed expert that this rank holds, and its row."""
    count = layer.moe_config.num_experts
    rows = range(count) if layer._expert_map is None else layer._expert_map[:count].tolist()
    return {expert: row for expert, row in enumerate(rows) if row >= 0}


def sampled_experts(layer: Any) -> list[int]:
    """Systematic faults show in any expert. Each layer draws another, so the model covers many."""
    here = list(experts_here(layer))
    return [here[zlib.crc32(layer.layer_name.encode()) % len(here)], here[-1]] if here else []


class Watch:
    def __init__(self, layer: Any) -> None:
        self.loaders: dict[str, Callable[..., Any]] = {}
        self.unseen = ""  # why this layer cannot be compared
        self.marked: set[str] = set()
        self.serving: set[int] = set()  # the addresses of the tables, when they were last compared
        self.sampled = sampled_experts(layer)
        self.forget()

    def forget(self) -> None:
        self.shapes: dict[tuple[str, str], dict[int, torch.Size]] = defaultdict(dict)  # by role and ending
        self.samples: dict[tuple[int, str], Sample] = {}
        self.unwritten: list[tuple[str, int]] = []  # parameters and rows
        self.in_new_memory = self.seen_in_file = False

    def see_in_file(self, layer: Any, name: re.Match[str], tensor: torch.Tensor) -> None:
        ending = {"": "weight", "blocks": "weight", "scales": "weight_scale"}.get(
            name["ending"], name["ending"]
        )
        self.in_new_memory = self.seen_in_file = True
        for expert, each in [(int(name["expert"]), tensor)] if name["expert"] else enumerate(tensor):
            self._keep(layer, ending, each, name["role"], expert, transposed=not name["ending"])

    def see(self, layer: Any, ending: str, param: Any, tensor: torch.Tensor, shard: Any, expert: Any) -> None:
        if self.seen_in_file:
            return
        if shard not in ROLES or (tensor.ndim == 3 and shard in ("w1", "w2", "w3")):
            if shard not in ROLES or layer.use_ep:
                self.unseen = "the model cuts its tensors before the layer sees them"
                return
            for index, each in enumerate(tensor):
                self.see(layer, ending, param, each, shard, index)
            return
        if expert in self.sampled and ending in stored.DATA:
            self.in_new_memory |= param.data_ptr() not in self.serving
        transposed = shard.startswith("gpt_oss") and row_of(method_of(layer)).kind in ("dense", "fp8")
        self._keep(layer, ending, tensor, ROLES[shard], expert, transposed)

    def _keep(
        self, layer: Any, ending: str, tensor: torch.Tensor, role: str, expert: int, transposed: bool
    ) -> None:
        self.shapes[role, ending][expert] = tensor.shape
        if expert not in self.sampled:
            return
        convention = convention_of(layer)._replace(transposed=True) if transposed else convention_of(layer)
        sample = self.samples.setdefault((expert, role), Sample(convention))
        if ending in stored.DATA:
            sample.name, sample.address = _name_in_file(tensor), tensor.data_ptr()
            waiting = {} if sample.total else sample.tensors
            sample.total = stored.row_count(tensor, convention)
            sample.rows = self._rows_to_keep(layer, role, sample.total, last=expert != self.sampled[0])
            for name, each in waiting.items():
                waiting[name] = stored.some_rows(each, convention, sample.total, sample.rows)
        if sample.total:
            sample.tensors[ending] = stored.some_rows(tensor, convention, sample.total, sample.rows)
        else:
            sample.tensors[ending] = tensor.clone()

    def _rows_to_keep(self, layer: Any, role: str, total: int, last: bool) -> range:
        """This rank's first rows of one expert, and its last of the other."""
        own = own_rows(layer, role, total)
        first = (own.stop - 1 if last else min(own.start, total - 1)) // ROW_TILE * ROW_TILE
        return range(first, min(first + ROW_TILE, total))

    def expected_names(self, layer: Any) -> list[str]:
        """The parameters that the file must fill."""
        method = method_of(layer)
        endings = ("weight",) if row_of(method).online else [each for each in stored.KNOWN if each != "bias"]
        if row_of(method).kind != "int" or not has_zero_points(method):
            endings = [each for each in endings if each not in stored.ZEROS]
        return [name for name in self.loaders if name.partition("_")[2] in endings]

    def mark(self, layer: Any) -> None:
        """Before a first load. Padded tables are left as they are: their ends need not be written."""
        config = layer.moe_config
        sizes = config.hidden_dim, config.intermediate_size_per_partition * config.tp_size
        if (
            self.unseen
            or sizes != (config.hidden_dim_unpadded, config.intermediate_size)
            or _is_padded(config)
        ):
            return
        for name in self.expected_names(layer):
            for end, mark in _ends(layer, getattr(layer, name)):
                end[:] = mark
                self.marked.add(name)

    def find_marks(self, layer: Any) -> None:
        """After it, and before vLLM processes the weights."""
        for name in self.marked:
            left = [(end == mark).all(1) for end, mark in _ends(layer, getattr(layer, name))]
            if left:
                self.unwritten += [(name, row) for row in torch.stack(left).any(0).nonzero()[:, 0].tolist()]


def own_rows(layer: Any, role: str, total: int) -> range:
    """Of a matrix's rows in the file."""
    if role == "down":
        return range(total)
    parts = 2 if role == "gate_up" else 1
    span = span_of(layer, total // parts)
    return range(parts * span.start, parts * span.stop)


def _is_padded(config: Any) -> bool:
    """By the model, which then names a larger width than its checkpoint has."""
    return config.intermediate_size_per_partition_unpadded != config.intermediate_size_per_partition


def _ends(layer: Any, parameter: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The first and last bytes of each routed expert, where they are too many to equal the mark by chance."""
    if parameter.is_meta or not (parameter.dim() and parameter.numel() and parameter.is_contiguous()):
        return []
    raw = parameter.data.view(len(parameter), -1).view(torch.uint8)[: len(experts_here(layer))]
    size = 4 if parameter.dtype == torch.float32 else 8
    mark = torch.tensor(MARK[:size], dtype=torch.uint8, device=raw.device)
    ends = [raw[:, :size]] if raw.shape[1] >= size else []
    return [(end, mark) for end in ([*ends, raw[:, -size:]] if raw.shape[1] >= 2 * size else ends)]


def watch_of(layer: Any) -> Watch | None:
    return vars(layer).get(WATCH)


def watch_loading(method: Any) -> None:
    """Of a method whose layout we know. It has yet to create the layer's parameters."""
    create = method.create_weights

    def create_weights(layer: Any, **options: Any) -> None:
        watch = vars(layer)[WATCH] = Watch(layer)
        if getattr(layer, "shared_expert_online_loader", None) or hasattr(layer, "expert_substitution"):
            watch.unseen = "vLLM fills some of its experts from elsewhere"
        if row_of(method).online:  # vLLM wraps the loader, and replays the tensors through it later
            watch.loaders = dict.fromkeys(("w13_weight", "w2_weight"), options["weight_loader"])
            create(layer=layer, **options | {"weight_loader": _watched(layer, "")})
            return
        create(layer=layer, **options)
        for name, parameter in layer.named_parameters(recurse=False):
            if name.startswith(("w13_", "w2_")) and name.partition("_")[2] in stored.KNOWN:
                watch.loaders[name] = getattr(parameter, "weight_loader", layer.weight_loader)
                parameter.weight_loader = _watched(layer, name)

    method.create_weights = create_weights


def _watched(layer: Any, name: str) -> Callable[..., Any]:
    """A bound method: vLLM copies parameters for reloading, and any other reference would hold the layer."""
    return types.MethodType(_loader(name), layer)


@functools.cache
def _loader(name: str) -> Callable[..., Any]:
    def weight_loader(
        layer: Any,
        param: Any,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: Any,
        expert_id: Any,
        return_success: bool = False,
    ) -> Any:
        watch = vars(layer)[WATCH]
        if not param.is_meta:  # a reload first counts the tensors there
            ending = name.partition("_")[2] or ("bias" if weight_name.endswith("bias") else "weight")
            watch.see(layer, ending, param, loaded_weight, shard_id, expert_id)
        load = watch.loaders[name or "w2_weight"]
        return load(param, loaded_weight, weight_name, shard_id, expert_id, return_success=return_success)

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    return weight_loader
