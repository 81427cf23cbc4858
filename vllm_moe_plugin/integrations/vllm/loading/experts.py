"""vLLM's `RoutedExperts`, with the plugin's part in building and loading it."""

import contextlib
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed.eplb.eplb_state import EplbLayerState
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.platforms import current_platform

from ....ops import Experts
from ....ops.checks import Unservable, Unsupported
from ..upstream import fields
from ..upstream.layer import Extended, ending_of, tables_by_name
from ..upstream.methods import LeftAsLoaded, entry_for, method_of
from . import gaudi, gptq, mends, offload, owning
from .checkpoint.sampling import Sampling
from .checkpoint.watch import Watch
from .mends import Arrival, Load
from .share import present_slots, stored_method

# From tokens, their weights and their ids to the experts' sum.
RunExperts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class PluginRoutedExperts(Extended, RoutedExperts):
    """The subclass of vLLM's experts that the plugin registers.

    Every tensor of the checkpoint passes through `load_tensor`, which places, watches and mends it.
    """

    eplb_state: EplbLayerState | None = None  # its router's
    # Moves a table to host memory, if the layer is offloaded.
    home_of_tables: Callable[[torch.Tensor], torch.Tensor] | None = None
    # vLLM's dispatch, the plugin's experts and vLLM's combine, once they are installed.
    dispatched: RunExperts | None = None

    sampling = Sampling()
    watch: Watch | None = None
    # Set by a loader that reads the file a second time, in place of the watch.
    compare_with_file: Callable[[Experts], None] | None = None
    not_compared = "it has not been loaded"  # empty once it is known to equal its checkpoint

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if offload.loading is not None:
            offload.loading.give_back_tables(self)
        self._loaders: dict[str, Load] = {}
        is_known = _is_in_known_tensors(self)
        if is_known:
            self.watch = Watch(self)
        if is_known or self.moe_config.moe_parallel_config.enable_eplb:
            self._stand_before_loaders(mend=is_known and not entry_for(self.quant_method).online)

    def _get_quant_method(self, *args: Any, **kwargs: Any) -> FusedMoEMethodBase:
        self.unknown_options = fields.unknown("RoutedExperts", fields.attribute_names(self), fields.EXPERTS)
        self.vllm_config = get_current_vllm_config()
        vllms = functools.partial(super()._get_quant_method, *args, **kwargs)
        method = _chooser()(self, lambda: gptq.with_its_rule(self, vllms()))
        try:
            mends.prepare_sizes(method, self.moe_config)
        except Unsupported as error:  # an unknown method is vLLM's to check
            if isinstance(error, Unservable):
                raise
        return method

    def _stand_before_loaders(self, mend: bool) -> None:
        for name, table in tables_by_name(self).items():
            vllms = inspect.unwrap(
                table.weight_loader if hasattr(table, "weight_loader") else self.weight_loader
            )
            load: Load = functools.partial(_call, vllms)
            self._loaders[name] = mends.mended(self, ending_of(name), load) if mend else load
            # vLLM copies parameters for reloading. Any reference but a bound method would hold the layer.
            table.weight_loader = types.MethodType(_loader_of(name), self)  # type: ignore[attr-defined]
        if self.quant_method.uses_meta_device:  # such a layer gathers its tensors, and replays them later
            initialize_online_processing(self)

    def load_tensor(self, name: str, arrival: Arrival) -> bool:
        """Load one tensor into the table of that name. Returns whether this rank took it."""
        if self.cached_layer is not None:
            self.cached_layer.pool.clear()
        taken = False
        for slot in present_slots(self, arrival.expert):
            placed = arrival if slot == arrival.expert else arrival._replace(expert=slot)
            if self.watch is not None:
                self.watch.see(ending_of(name), placed, arrival.expert)
            taken |= self._loaders[name](placed)
        return taken

    def get_expert_weights(self) -> Iterable[torch.Tensor]:
        if isinstance(method_of(self), LeftAsLoaded):
            return owning.rows_to_move(self)
        return super().get_expert_weights()

    def forward_modular(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        if self.dispatched is not None:
            return self.dispatched(x, topk_weights, topk_ids)
        return super().forward_modular(x, topk_weights, topk_ids, *args, **kwargs)

    def vllm_forward_modular(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        """Run the experts of vLLM's method, even where the plugin's stand in their place."""
        return super().forward_modular(x=x, topk_weights=weights, topk_ids=ids)


def experts_class(base: type) -> type:
    """Extend one of vLLM's classes of experts, under the same name, which quantisers go by."""
    if base is not RoutedExperts:
        return type(base.__name__, (PluginRoutedExperts, base), {})
    return type(base.__name__, (PluginRoutedExperts,), {})


def _chooser() -> Callable[[RoutedExperts, owning.Build], FusedMoEMethodBase]:
    if offload.loading is not None:
        return offload.loading.method_for
    if current_platform.device_name == "hpu" and "vllm_gaudi.ops" in sys.modules:
        return gaudi.method_for
    if type(current_platform).__name__ == "HostPlatform":
        return owning.plain_method_for
    return owning.method_for


def _is_in_known_tensors(layer: RoutedExperts) -> bool:
    """Whether we can read both the file's tensors and the layer's. A GGUF file has a loader of its own."""
    with contextlib.suppress(Unsupported):
        return "gguf" not in (entry_for(layer.quant_method).kind, entry_for(stored_method(layer)).kind)
    return False


def _call(vllms_loader: Callable[..., bool | None], arrival: Arrival) -> bool:
    return bool(vllms_loader(*arrival, return_success=True))


@functools.cache
def _loader_of(name: str) -> Callable[..., bool | None]:
    """Return a method with the signature of vLLM's `weight_loader`, for the table of that name."""

    def weight_loader(
        layer: PluginRoutedExperts,
        param: torch.nn.Parameter,
        loaded_weight: torch.Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool | None:
        taken = layer.load_tensor(name, Arrival(param, loaded_weight, weight_name, shard_id, expert_id))
        return taken if return_success else None

    weight_loader.supports_moe_loading = True  # type: ignore[attr-defined]
    return weight_loader
