"""See each tensor on its way into a layer, as the file gave it."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts

from ...upstream.layer import ending_of, tables_by_name
from ...upstream.methods import entry_for, has_zero_points
from .. import stored
from ..conventions import convention_of
from ..mends import Arrival
from ..share import experts_here, own_rows, stored_method
from .sampling import sampled_rows

# By vLLM's shard ids. gpt-oss keeps gate and up in one tensor, in alternating rows.
ROLES = {"w1": "gate", "w3": "up", "w2": "down", "gpt_oss_w13": "gate_up", "gpt_oss_w2": "down"}
GPT_OSS_NAME = re.compile(
    r"layers\.(?P<layer>\d+)\.mlp\.experts\.((?P<expert>\d+)\.)?(?P<role>gate_up|down)_proj[._]?"
    r"(?P<ending>|blocks|scales|bias|weight|weight_scale)$"
)
GPT_OSS_ENDINGS = {"": "weight", "blocks": "weight", "scales": "weight_scale"}
EXPERT_NUMBER = re.compile(r"(?:^|\.)experts\.(\d+)\.")
Named = tuple[str, torch.Tensor]


class _Reading(NamedTuple):
    """The tensor that the loader has last taken from the file."""

    name: str = ""
    start: int = 0
    size: int = 0


def named(weights: Iterable[Named], gpt_oss: Mapping[int, "Watch"] | None = None) -> Iterator[Named]:
    """Pass a file's tensors on, with a note of the one that is being loaded.

    gpt-oss cuts its tensors before its layers see them, so their watches, by index, are shown them here.
    """
    for name, tensor in weights:
        if _has_data(tensor):
            Watch.reading = _Reading(name, tensor.data_ptr(), tensor.nbytes)
            found = GPT_OSS_NAME.search(name) if gpt_oss else None
            if gpt_oss and found and int(found["layer"]) in gpt_oss:
                gpt_oss[int(found["layer"])].see_in_file(found, tensor)
        yield name, tensor
    Watch.reading = _Reading()


def _has_data(tensor: object) -> bool:
    """Whether a tensor has values.

    vLLM plans an update by tracing the loaders with tensors of a class that has none.
    """
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta  # type: ignore[attr-defined]


@dataclass
class Sample:
    """Some rows of one matrix. Its tensors are kept whole until the weights tell how many rows it has."""

    convention: stored.Convention
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    total: int = 0
    rows: range = range(0)
    name: str = ""  # of the weights, in the file
    address: int = 0


class Watch:
    """What has passed into one layer since it was last compared."""

    reading: ClassVar[_Reading] = _Reading()

    def __init__(self, layer: RoutedExperts) -> None:
        self.layer = layer
        self.method = stored_method(layer)
        self.needed = self._needed_tables()
        is_fp8 = entry_for(self.method).kind == "fp8" and not entry_for(layer.quant_method).online
        self.input_scales = [
            name for name in tables_by_name(layer) if is_fp8 and name.endswith("input_scale")
        ]
        self.marked: set[str] = set()  # tables that a first load has been shown to write
        self.serving: set[int] = set()  # the addresses of the tables, when they were last compared
        self.forget()

    def _needed_tables(self) -> list[str]:
        """List the parameters that the file must fill."""
        row = entry_for(self.method)
        endings = {"weight"} if row.online else set(stored.KNOWN) - {"bias"}
        if row.kind != "int" or not has_zero_points(self.method):
            endings -= set(stored.ZEROS)
        if self.layer.moe_config.has_bias:
            endings.add("bias")
        return [name for name in tables_by_name(self.layer) if ending_of(name) in endings]

    def forget(self) -> None:
        """Drop all that was seen, ready for another load."""
        self.shapes: dict[tuple[str, str], dict[int, torch.Size]] = defaultdict(dict)  # by role and ending
        self.samples: dict[tuple[int, str], Sample] = {}
        self.renumbered: dict[int, str] = {}  # a tensor for each difference of its number from its expert's
        self.in_new_memory = False
        self.seen_in_file = False
        # Why the layer cannot be compared, if that is so. Only newer releases have such a loader.
        is_filled_elsewhere = vars(self.layer).get("shared_expert_online_loader") is not None
        self.unseen = "vLLM fills some of its experts from elsewhere" if is_filled_elsewhere else ""
        vars(self).pop("turns", None)

    @functools.cached_property
    def turns(self) -> dict[int, int]:
        return self.layer.sampling.turns(list(experts_here(self.layer)))

    def see_in_file(self, name: re.Match[str], tensor: torch.Tensor) -> None:
        """Note one of gpt-oss's tensors, which holds one expert or all."""
        ending = GPT_OSS_ENDINGS.get(name["ending"], name["ending"])
        self.in_new_memory = True
        self.seen_in_file = True
        experts = [(int(name["expert"]), tensor)] if name["expert"] else enumerate(tensor)
        for expert, each in experts:
            self._keep(ending, each, name["role"], expert, transposed=not name["ending"])

    def see(self, ending: str, arrival: Arrival, first_slot: int) -> None:
        """Note a tensor that is about to be loaded. `first_slot` is its place unless EPLB has moved it."""
        param, tensor, _, shard, expert = arrival
        if not _has_data(tensor):
            self.forget()  # the planned update will pass the loaders by
            return
        if self.seen_in_file or ending not in stored.KNOWN or param.is_meta:  # a reload first counts there
            return
        holds_all_experts = tensor.ndim == 3 and shard in ("w1", "w2", "w3")
        if shard not in ROLES or (holds_all_experts and self.layer.use_ep):
            self.unseen = "the model cuts its tensors before the layer sees them"
            return
        if ending in stored.DATA:
            self.in_new_memory = self.in_new_memory or param.data_ptr() not in self.serving
            self._note_number(tensor, first_slot)
        transposed = shard.startswith("gpt_oss") and entry_for(self.method).kind in ("dense", "fp8")
        for index, each in enumerate(tensor) if holds_all_experts else [(expert, tensor)]:
            self._keep(ending, each, ROLES[shard], index, transposed)

    def _note_number(self, tensor: torch.Tensor, first_slot: int) -> None:
        name = self._name_in_file(tensor)
        found = EXPERT_NUMBER.search(name)
        if found and first_slot < self.layer.moe_config.num_logical_experts:
            self.renumbered[int(found[1]) - first_slot] = name

    def _name_in_file(self, tensor: torch.Tensor) -> str:
        name, start, size = self.reading
        return name if 0 <= tensor.data_ptr() - start < size else ""

    def _keep(self, ending: str, tensor: torch.Tensor, role: str, expert: int, transposed: bool) -> None:
        self.shapes[role, ending][expert] = tensor.shape
        if expert not in self.turns or self.unseen:
            return
        try:
            self._sample(ending, tensor, role, expert, transposed)
        except (RuntimeError, ValueError, IndexError) as error:
            self.unseen = f"its {role} {ending} is in a layout that the plugin does not know ({error})"

    def _sample(self, ending: str, tensor: torch.Tensor, role: str, expert: int, transposed: bool) -> None:
        convention = convention_of(self.method)
        if transposed:
            convention = convention._replace(transposed=True)
        sample = self.samples.setdefault((expert, role), Sample(convention))
        uncut = {ending: tensor}
        if ending in stored.DATA:
            if not sample.total:
                uncut = sample.tensors | uncut
            sample.name = self._name_in_file(tensor)
            sample.address = tensor.data_ptr()
            sample.total = stored.row_count(tensor, convention)
            own = own_rows(self.layer, role, sample.total)
            sample.rows = sampled_rows(self.turns[expert], own, sample.total)
        for name, each in uncut.items():
            is_cut = sample.total > 0
            kept = stored.some_rows(each, convention, sample.total, sample.rows) if is_cut else each.clone()
            sample.tensors[name] = kept
