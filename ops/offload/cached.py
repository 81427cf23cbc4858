"""The public face of a pool for one layer."""

import itertools
import weakref

import torch

from ..backends.base import Backend, Run
from ..backends.prepared import BACKENDS, Recipe
from ..checks import check_choice, check_type
from ..spec import Experts, Work
from .pool import Pool

_keys = itertools.count()
_alive: "weakref.WeakValueDictionary[int, CachedExperts]" = weakref.WeakValueDictionary()


class CachedExperts:
    """`experts`, with `slots` of them at a time on `device`. Pass it to `run_experts` in their place."""

    def __init__(self, experts: Experts, slots: int, device: torch.device | str = "cuda") -> None:
        check_type("experts", experts, Experts)
        if type(slots) is not int or slots < 1:
            raise ValueError(f"slots is {slots!r}; use a whole number of 1 or more")
        check_choice("the device of CachedExperts", torch.device(device).type, ("cuda", "cpu"))
        check_choice(
            "the device of its experts",
            experts.matrices[0].data.device.type,
            ("cpu", torch.device(device).type),
        )
        self.experts, self.device = experts, torch.empty(0, device=device).device
        self.pool = Pool([experts], slots, self.device)
        self.slots, self._key = self.pool.slots, next(_keys)
        self._runs: dict[tuple[object, ...], Run] = {}
        _alive[self._key] = self

    @property
    def hits(self) -> int:
        """Distinct experts that a call needed and found on the device, summed over calls."""
        return self.pool.counts().hits

    @property
    def misses(self) -> int:
        return self.pool.counts().misses

    def clear(self) -> None:
        """Call it after writing to the tables."""
        self.pool.clear()
        self.pool.layers[0].point_at(self.experts)
        self._runs.clear()

    def run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, backend: Backend
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return _op(x, weights, ids, self._key, backend.name)
        if self.pool.layers[0].follow(self.experts):
            self._runs.clear()
        device = backend.describe(x.device)
        if (case := (backend, device, ids.shape[1], x.dtype)) not in self._runs:
            recipe = Recipe.default(backend, Work.of(self.experts, ids.shape[1], x.dtype), device)
            self._runs[case] = self.pool.layers[0].prepare(recipe)
        with torch.no_grad():
            return self._runs[case](x, weights, ids)


# It declares no writes: the result never depends on the pool, so calls may run in any order.
@torch.library.custom_op("vllm_moe::cached_experts", mutates_args=())
def _op(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, key: int, backend: str) -> torch.Tensor:
    _alive[key].experts.check_ids(ids)
    return _alive[key].run(x, weights, ids, BACKENDS[backend])


_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
