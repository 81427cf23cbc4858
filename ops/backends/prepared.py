"""Experts bound to a kernel for each range of token counts, and the custom op that hides that choice.

vLLM traces a model once and drops the guards, so a Python branch outside the op would be frozen.
"""

import ast
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import torch

from ..checks import check_choice, constant
from ..formats import KINDS
from ..spec import Activation, Experts, Work
from .base import Backend, Run, filled
from .cpu import CpuBackend, library
from .hpu import HpuBackend
from .plan import SERVING, Plan, Span
from .reference import ReferenceBackend
from .torch import TorchBackend
from .triton import TRITON

BACKENDS = {
    each.name: each for each in (ReferenceBackend(), TorchBackend(), CpuBackend(), TRITON, HpuBackend())
}
OTHER_TENSORS = ("gate_up_bias", "down_bias", "expert_map")

T = TypeVar("T")
_bound: "weakref.WeakValueDictionary[object, PreparedExperts]" = weakref.WeakValueDictionary()


def backend_named(name: str, device: torch.device) -> Backend:
    """Return the back end of that name, or for "auto" the best one for the device."""
    check_choice("backend", name, ("auto", *BACKENDS))
    if name != "auto":
        return BACKENDS[name]
    if device.type == "cpu":
        return BACKENDS[library.best_backend()]
    return BACKENDS[{"cuda": "triton", "hpu": "hpu"}.get(device.type, "torch")]


def fitted(plan: Plan | Backend, experts: Experts, top_k: int, x: torch.Tensor) -> Plan:
    """Return the plan if it was made for these experts, and else the back end's default plan for them.

    Tiles hold only for what they were chosen for, which a conversion may have changed.
    """
    if isinstance(plan, Backend):
        return Plan.of(plan, Work.of(experts, top_k, x.dtype), plan.describe(x.device))
    work = Work.of(experts, top_k, x.dtype, plan.work.distinct)
    return plan if work == plan.work else Plan.of(backend_of(plan), work, plan.profile)


def backend_of(plan: Plan | Backend) -> Backend:
    return plan if isinstance(plan, Backend) else BACKENDS[plan.spans[0].kernels[0].backend]


class PreparedExperts:
    """The routed experts alone, as a call from tokens, routing weights and ids into an output."""

    def __init__(self, experts: Experts, plan: Plan) -> None:
        self.experts = experts
        self.plan = plan
        self._writes_in_place = backend_of(plan) is TRITON
        self._runs: dict[int, Run] = {}

    def ready(self) -> "PreparedExperts":
        """Bind every range now, and let the custom op find the result."""
        for span in self.plan.spans:
            self.run_for(span.last)
        layout, tensors = flatten(self.experts)
        _bound[layout, self.plan.key, fingerprint(tensors)] = self
        return self

    def run_for(self, tokens: int) -> Callable[..., torch.Tensor]:
        """Return the kernel that is bound for this many tokens."""
        span = self.plan.at(tokens)
        if span.last not in self._runs:
            self._runs[span.last] = _bind(self.experts, self.plan, span)
        return self._runs[span.last]

    def __call__(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        run = self.run_for(x.shape[0])
        return run(x, weights, ids, out) if self._writes_in_place else filled(out, run(x, weights, ids))


def _bind(experts: Experts, plan: Plan, span: Span) -> Run:
    return backend_of(plan).prepare(experts, plan.work, plan.profile, span.kernels[0])


class Binding(Generic[T]):
    """Something built from tensors, and built again once one of them has moved or a fact has changed."""

    def __init__(self) -> None:
        self._key: object = None

    def get(self, tensors: Iterable[torch.Tensor], facts: object, build: Callable[[], T]) -> T:
        key = fingerprint(tensors), facts
        if key != self._key:
            self.value = build()
            self._key = key
        return self.value

    def forget(self) -> None:
        """Let go of what was built, and of the tensors that it holds."""
        self._key = None
        vars(self).pop("value", None)


def fingerprint(tensors: Iterable[torch.Tensor]) -> tuple[object, ...]:
    """Return a key that changes when a tensor is replaced, moved or converted, but not when refilled."""
    return tuple([(each.data_ptr(), each.dtype, each.shape, each.stride()) for each in tensors])


def run_traced(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, plan: Plan | Backend
) -> torch.Tensor:
    """Run the experts under a compiler, which sees either the kernel's own operations or one op."""
    if backend_of(plan).is_opaque(x.device):
        layout, tensors = flatten(experts)
        return _op(x, weights, ids, tensors, layout, plan.key if isinstance(plan, Plan) else plan.name)
    plan = fitted(plan, experts, ids.shape[1], x)
    return _bind(experts, plan, plan.at(x.shape[0]))(x, weights, ids)


def flatten(experts: Experts) -> tuple[str, list[torch.Tensor]]:
    """Turn the experts into a string and some tensors, which is all that a custom op can carry."""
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
) -> PreparedExperts:
    """Find the experts that `flatten` took apart, already bound if they serve. It runs inside the op."""
    prepared = _bound.get((layout, plan, fingerprint(tensors)))
    if prepared is not None:
        return prepared
    experts = _unflatten(layout, tensors)
    return PreparedExperts(experts, fitted(BACKENDS.get(plan) or SERVING[plan], experts, top_k, x))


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
