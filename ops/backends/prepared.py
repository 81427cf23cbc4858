"""Experts bound to a kernel for each range of token counts, and the custom op that hides that choice.

vLLM traces a model once and drops the guards, so a Python branch outside the op would be frozen.
"""

import ast
import bisect
import copy
import functools
import hashlib
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..checks import check_choice, constant
from ..formats import KINDS
from ..spec import Activation, Experts, Work
from .base import Backend, Device, KernelConfig, Run
from .hpu import HpuBackend
from .reference import ReferenceBackend
from .torch import TorchBackend
from .triton import TritonBackend

BACKENDS = {each.name: each for each in (ReferenceBackend(), TorchBackend(), TritonBackend(), HpuBackend())}
OTHER_TENSORS = ("gate_up_bias", "down_bias", "expert_map")

# A graph can carry only a recipe's key. Planning repeats at every start, so a cached graph finds it too.
_recipes: dict[str, "Recipe"] = {}
_bound: "weakref.WeakValueDictionary[object, Prepared]" = weakref.WeakValueDictionary()


def backend_named(name: str, place: torch.device) -> Backend:
    check_choice("backend", name, ("auto", *BACKENDS))
    return BACKENDS[{"cuda": "triton", "hpu": "hpu"}.get(place.type, "torch") if name == "auto" else name]


@dataclass(frozen=True)
class Recipe:
    """A kernel for each range of token counts, by where the range ends."""

    work: Work
    device: Device
    steps: tuple[tuple[int, KernelConfig], ...]
    key: str = field(default="", compare=False, repr=False)

    @classmethod
    def default(cls, backend: Backend, work: Work, device: Device) -> "Recipe":
        edges = backend.edges(work, device)
        return cls(work, device, tuple((last, backend.candidates(work, device, last)[0]) for last in edges))

    def registered(self) -> "Recipe":
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        # Layers share it. A part shared with only the first of them would cost Dynamo a second graph.
        return _recipes.setdefault(key, Recipe(copy.deepcopy(self.work), self.device, self.steps, key))

    @property
    def backend(self) -> Backend:
        return BACKENDS[self.steps[0][1].backend]

    def fitted(self, experts: Experts, top_k: int, dtype: torch.dtype) -> "Recipe":
        """Tiles hold only for what they were chosen for, which a conversion may have changed."""
        work = Work.of(experts, top_k, dtype, self.work.distinct)
        return self if work == self.work else Recipe.default(self.backend, work, self.device)


class Prepared:
    def __init__(self, experts: Experts, recipe: Recipe) -> None:
        self.experts, self.recipe = experts, recipe
        self._edges = [last for last, _ in recipe.steps]
        self._runs: list[Run | None] = [None] * len(self._edges)

    def ready(self) -> "Prepared":
        """Bind every range now, and let the custom op find the result."""
        for place in range(len(self._edges)):
            self._bind(place)
        layout, tensors = flatten(self.experts)
        _bound[layout, self.recipe.key, fingerprint(tensors)] = self
        return self

    def _bind(self, place: int) -> Run:
        kernel = self.recipe.steps[place][1]
        run = BACKENDS[kernel.backend].prepare(self.experts, self.recipe.work, self.recipe.device, kernel)
        self._runs[place] = run
        return run

    def run_for(self, tokens: int) -> Run:
        place = bisect.bisect_left(self._edges, tokens)
        return self._runs[place] or self._bind(place)

    def __call__(self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self.run_for(x.shape[0])(x, weights, ids)


def fingerprint(tensors: Iterable[torch.Tensor]) -> tuple[object, ...]:
    """Changes when a tensor is replaced, moved, emptied or converted; not when it is filled anew."""
    return tuple([(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors])


def run_traced(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, plan: Recipe | Backend
) -> torch.Tensor:
    """What a compiler sees of a call: the kernel's own operations, or one op."""
    backend = plan.backend if isinstance(plan, Recipe) else plan
    if backend.is_opaque(x.device):
        layout, tensors = flatten(experts)
        return _op(x, weights, ids, tensors, layout, plan.key if isinstance(plan, Recipe) else plan.name)
    recipe = _recipe(plan, experts, x, ids.shape[1])
    for last, kernel in recipe.steps:
        if x.shape[0] <= last:
            return BACKENDS[kernel.backend].prepare(experts, recipe.work, recipe.device, kernel)(
                x, weights, ids
            )
    raise ValueError(f"x has {x.shape[0]} tokens; use at most {recipe.steps[-1][0]}")


def _recipe(plan: Recipe | Backend, experts: Experts, x: torch.Tensor, top_k: int) -> Recipe:
    if isinstance(plan, Recipe):
        return plan.fitted(experts, top_k, x.dtype)
    return Recipe.default(plan, Work.of(experts, top_k, x.dtype), plan.describe(x.device))


def flatten(experts: Experts) -> tuple[str, list[torch.Tensor]]:
    """A string and some tensors, which is what a custom op can carry."""
    constants = [{name: constant(value) for name, value in w.constants.items()} for w in experts.matrices]
    matrices = [
        f"({type(w).__name__!r}, {list(w.tensors)}, {given})"
        for w, given in zip(experts.matrices, constants, strict=True)
    ]
    others = [name for name in OTHER_TENSORS if getattr(experts, name) is not None]
    options = f"{constant(tuple(experts.nonlinearity))}, {experts.weight_on_input}"
    return f"({matrices[0]}, {matrices[1]}), {others}, {options}", experts.tensors


def _unflatten(layout: str, tensors: list[torch.Tensor]) -> Experts:
    matrices, others, activation, weight_on_input = _parsed(layout)
    given = iter(tensors)
    up, down = (
        KINDS[kind](**{name: next(given) for name in names}, **rest) for kind, names, rest in matrices
    )
    options: dict[str, Any] = Activation(*activation).keywords() | dict(zip(others, given, strict=True))
    return Experts(up, down, weight_on_input=weight_on_input, **options)


_parsed = functools.cache(ast.literal_eval)


def prepared_from(
    tensors: list[torch.Tensor], layout: str, plan: str, x: torch.Tensor, top_k: int
) -> Prepared:
    """Inside a custom op."""
    if prepared := _bound.get((layout, plan, fingerprint(tensors))):
        return prepared
    experts = _unflatten(layout, tensors)
    return Prepared(experts, _recipe(BACKENDS.get(plan) or _recipes[plan], experts, x, top_k))


@torch.library.custom_op("vllm_moe::experts", mutates_args=())
def _op(
    x: torch.Tensor,
    weights: torch.Tensor,
    ids: torch.Tensor,
    tensors: list[torch.Tensor],
    layout: str,
    plan: str,
) -> torch.Tensor:
    if not x.shape[0]:
        return x.new_empty(x.shape)
    if plan in BACKENDS and ids.is_cpu:  # the public function could not check them while it was traced
        _unflatten(layout, tensors).check_ids(ids)
    return prepared_from(tensors, layout, plan, x, ids.shape[1])(x, weights, ids)


_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
