"""The public face of a pool for one layer."""

import itertools
import threading
import weakref

import torch

from ..backends.base import Backend, Run
from ..backends.prepared import BACKENDS, Binding, fitted
from ..checks import check_choice, check_type
from ..spec import Experts
from . import writes
from .compute import OffloadedRun
from .mailbox import worker_threads
from .pool import Pool
from .tables import compact

# A custom op takes only tensors and constants, so it finds its `CachedExperts` by a number.
_keys = itertools.count()
_alive: "weakref.WeakValueDictionary[int, CachedExperts]" = weakref.WeakValueDictionary()


class CachedExperts:
    """This holds `slots` of the `experts` at a time on `device`.

    Pass it to `run_experts` in their place.
    """

    def __init__(
        self, experts: Experts, slots: int, device: torch.device | str = "cuda", misses: str = "copy"
    ) -> None:
        check_type("experts", experts, Experts)
        check_choice("misses", misses, ("copy", "cpu"))
        if type(slots) is not int or slots < 1:
            raise ValueError(f"slots is {slots!r}; use a whole number of 1 or more")
        device_type = torch.device(device).type
        check_choice("the device of CachedExperts", device_type, ("cuda", "cpu"))
        check_choice("the device of its experts", experts.matrices[0].data.device.type, ("cpu", device_type))
        self.experts = experts
        self.device = torch.empty(0, device=device).device  # with the index that a bare "cuda" lacks
        self.pool = Pool([compact(experts)], slots, self.device)
        if misses == "cpu":
            self.pool.compute_misses_on_cpu(worker_threads())
        self.slots = self.pool.entries
        self._key = next(_keys)
        self._lock = threading.Lock()
        self._binding = Binding[dict[object, Run]]()
        _alive[self._key] = self
        # The pool and its layers refer to each other. Part them, or its memory would wait for the collector.
        weakref.finalize(self, self.pool.layers.clear)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the arguments only, so that a copy has a pool of its own and starts empty."""
        misses = "cpu" if self.pool.mailbox else "copy"
        return CachedExperts, (self.experts, self.slots, self.device, misses)

    @property
    def hits(self) -> int:
        """Count the distinct experts that a call found on the device, summed over calls."""
        return self.pool.counts().hits

    @property
    def misses(self) -> int:
        """Count the distinct experts that a call did not find there, summed over calls."""
        return self.pool.counts().misses

    def clear(self) -> None:
        """Empty the pool, and read the tables afresh at the next call."""
        with self._lock:
            self._binding.forget()

    def _start_afresh(self) -> dict[object, Run]:
        """Empty the pool and read the tables again. Return an empty cache of prepared runs."""
        self.pool.clear()
        # A table whose writes could go unseen is copied, so that no write reaches what the pool reads.
        self.pool.layers[0].point_at(compact(self.experts, is_usable=writes.is_watched))
        return {}

    def run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, backend: Backend
    ) -> torch.Tensor:
        """Compute the layer through the pool, which starts afresh if the tables have changed."""
        if self.pool.mailbox and backend.name != "triton":
            raise ValueError(f"misses is 'cpu', and the backend is {backend.name}; use triton, or 'copy'")
        if torch.compiler.is_compiling():
            return _op(x, weights, ids, self._key, backend.name)
        with self._lock, torch.no_grad(), writes.contents(self.experts.tensors) as contents:
            runs = self._binding.get(self.experts.tensors, contents, self._start_afresh)
            top_k = ids.shape[1]
            case = (backend, backend.describe(x.device), top_k, x.dtype)
            if case not in runs:
                runs[case] = OffloadedRun(self.pool.layers[0], fitted(backend, self.experts, top_k, x))
            return runs[case](x, weights, ids)


# It declares no writes: the pool can change only the rounding, so calls may run in any order.
@torch.library.custom_op("vllm_moe::cached_experts", mutates_args=())
def _op(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, key: int, backend: str) -> torch.Tensor:
    _alive[key].experts.check_ids(ids)
    return _alive[key].run(x, weights, ids, BACKENDS[backend])


_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
