"""The two public functions: they check their arguments, and hand over to a back end."""

import contextlib
import copy
import weakref
from collections.abc import Mapping

import torch

from .backends.base import Backend, Choice, Run
from .backends.prepared import OTHER_TENSORS, PreparedExperts, backend_named, fingerprint, fitted, run_traced
from .backends.routers import BoundRouter
from .backends.triton import TRITON
from .checks import (
    FLOAT_DTYPES,
    MAX_TOP_K,
    check_choice,
    check_device,
    check_optional_tensors,
    check_shape,
    check_tensors,
    check_type,
)
from .gradients import refusing_gradients
from .offload import CachedExperts
from .spec import Experts, Routing, check_expert_count

FEW_IDS = 64  # up to this many, Python finds the least and the greatest sooner than torch does
MOST_SIGNATURES = 256
READ_MEMORY_ITSELF = ("cpu", "triton")


class _Bound:
    """Experts bound to a back end, with the kinds of call that have passed every check.

    One token's experts can take a CPU only 100 µs, so checking each call in full would show.
    """

    def __init__(self, experts: Experts, backend: Backend, top_k: int, x: torch.Tensor) -> None:
        self.backend = backend
        self.device = x.device
        self.device_type = x.device.type
        self.tensors = experts.tensors
        self.state = self.current_state()
        self.made_for = backend, top_k, x.dtype
        # A copy, so that the entry does not keep its own key alive.
        self.prepared = PreparedExperts(copy.copy(experts), fitted(backend, experts, top_k, x))
        self.checked: dict[object, Run] = {}  # by signature
        self.id_count = experts.id_count

    def current_state(self) -> object:
        """Give what the binding depends on, and what may change behind its back."""
        return fingerprint(self.tensors), self.backend.describe(self.device)

    def checked_run(
        self, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, backend: str
    ) -> Run | None:
        """Give the kernel for a call like an earlier one, unless its surroundings need more."""
        run = self.checked.get(_signature(x, weights, ids, backend))
        if run is None or self.current_state() != self.state or _is_autocasting(self.device_type):
            return None
        if torch.is_grad_enabled():
            for tensor in (x, weights, *self.tensors):
                if tensor.requires_grad:
                    return None
        return run

    def check_ids(self, experts: Experts, ids: torch.Tensor) -> None:
        if ids.is_cpu and ids.numel() <= FEW_IDS and experts.expert_map is None:
            rows = ids.tolist()
            if min(map(min, rows)) >= -1 and max(map(max, rows)) < self.id_count:
                return
        experts.check_ids(ids)


def _signature(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, backend: str) -> object:
    """Give all that the checks ask of the arguments, but for the ids' values."""
    return (
        backend,
        (x.shape, x.dtype, x.device, x.is_neg()),
        (weights.shape, weights.dtype, weights.device, weights.is_neg()),
        (ids.shape, ids.dtype, ids.device, ids.is_neg()),
    )


_last_used: "weakref.WeakKeyDictionary[Experts, _Bound]" = weakref.WeakKeyDictionary()


def route(
    logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None = None, backend: str = "auto"
) -> Choice:
    """Turn logits `[..., E]` into fp32 weights and int32 ids, both `[..., top_k]`, best first.

    `bias` steers the choice only. A NaN score counts as zero, so a row's ids are always distinct
    and in range. Ties go to the lower id, except on `hpu`, where the device decides.
    """
    check_tensors(logits=logits)
    check_type("routing", routing, Routing)
    check_optional_tensors(bias=bias)
    chosen = backend_named(backend, logits.device)
    check_choice("the dtype of logits", logits.dtype, FLOAT_DTYPES)
    if logits.dim() == 0:
        raise ValueError("logits has shape []; expected [..., experts]")
    experts = logits.shape[-1]
    check_expert_count(routing, experts)
    if bias is not None:
        check_shape("bias", bias, (experts,), "one value per expert")
        check_choice("the dtype of bias", bias.dtype, FLOAT_DTYPES)
        check_device(logits.device, bias=bias)
        bias = _resolved(bias)
    weights, ids = refusing_gradients(
        lambda: BoundRouter(chosen, routing)(_resolved(logits).reshape(-1, experts), bias),
        {"logits": logits} if chosen is TRITON else {},
    )
    shape = (*logits.shape[:-1], routing.top_k)
    return weights.reshape(shape), ids.reshape(shape)


def run_experts(
    x: torch.Tensor,
    experts: Experts | CachedExperts,
    weights: torch.Tensor,
    ids: torch.Tensor,
    backend: str = "auto",
) -> torch.Tensor:
    """Return the sum over k of `weights[..., k] * expert ids[..., k] (x)`, shaped and typed as `x`.

    An id of -1 contributes nothing. Any other id outside the table is an error on a CPU; on an
    accelerator, where checking would stall the device, it too contributes nothing.
    """
    check_tensors(x=x, weights=weights, ids=ids)
    if isinstance(experts, Experts) and isinstance(backend, str) and not torch.compiler.is_compiling():
        bound = _last_used.get(experts)
        run = bound and bound.checked_run(x, weights, ids, backend)
        if bound and run:
            bound.check_ids(experts, ids)
            return run(x, weights, ids)
    return _check_and_run(x, experts, weights, ids, backend)


def _check_and_run(
    x: torch.Tensor, experts: Experts | CachedExperts, weights: torch.Tensor, ids: torch.Tensor, backend: str
) -> torch.Tensor:
    cached = experts if isinstance(experts, CachedExperts) else None
    tables = experts.experts if isinstance(experts, CachedExperts) else experts
    check_type("experts", tables, Experts)
    chosen = backend_named(backend, x.device)
    check_tokens(x, tables, None if cached is None else cached.device)
    _check_choice_of_experts(x, tables, weights, ids)
    stored = _named_tensors(tables)
    if cached is not None or chosen.name in READ_MEMORY_ITSELF:
        _check_not_negated(stored)
    if x.numel() == 0:
        return torch.empty_like(x)
    rows, weights, ids = (_resolved(each).reshape(-1, each.shape[-1]) for each in (x, weights, ids))

    def run() -> torch.Tensor:
        with _without_autocast(x.device.type):
            if cached is not None:
                return cached.run(rows, weights, ids, chosen)
            if torch.compiler.is_compiling():
                return run_traced(rows, tables, weights, ids, chosen)
            return _bound_run(tables, chosen, rows, weights, ids, backend)(rows, weights, ids)

    opaque = cached is not None or chosen.is_opaque(x.device)
    inputs = {"x": x, "weights": weights, **stored} if opaque else {}
    return refusing_gradients(run, inputs).reshape(x.shape)


def _bound_run(
    experts: Experts, chosen: Backend, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, name: str
) -> Run:
    """Give the kernel for a call that has passed the checks, and remember that it has."""
    tokens, top_k = ids.shape
    bound = _last_used.get(experts)
    if bound is None or bound.made_for != (chosen, top_k, x.dtype) or bound.current_state() != bound.state:
        bound = _last_used[experts] = _Bound(experts, chosen, top_k, x)
    if len(bound.checked) >= MOST_SIGNATURES:
        bound.checked.clear()
    run = bound.checked[_signature(x, weights, ids, name)] = bound.prepared.run_for(tokens)
    return run


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    """Give a tensor whose memory holds its values. That of `z.conj().imag` holds their negatives."""
    return tensor if torch.compiler.is_compiling() else tensor.resolve_neg()  # an op's dispatch does it


def _check_not_negated(stored: Mapping[str, torch.Tensor | None]) -> None:
    if torch.compiler.is_compiling():
        return
    for name, tensor in stored.items():
        if tensor is not None and tensor.is_neg():
            raise ValueError(
                f"{name} is negated lazily, which the kernels cannot see; pass its resolve_neg()"
            )


def _named_tensors(experts: Experts) -> dict[str, torch.Tensor | None]:
    stored = {
        name if field == "data" else f"{name}.{field}": tensor
        for name, weight in zip(("gate_up", "down"), experts.matrices, strict=True)
        for field, tensor in weight.tensors.items()
    }
    return {**stored, **{name: getattr(experts, name) for name in OTHER_TENSORS}}


def _is_autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    if _is_autocasting(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


def check_tokens(x: torch.Tensor, experts: Experts, device: torch.device | None = None) -> None:
    check_choice("the dtype of x", x.dtype, FLOAT_DTYPES)
    up, down = experts.matrices
    for name, weight in (("gate_up", up), ("down", down)):
        if weight.format.family == "dense" and weight.data.dtype != x.dtype:
            raise ValueError(f"x is {x.dtype} and {name} is {weight.data.dtype}; convert one to the other")
    check_device(device or up.data.device, x=x)
    check_shape("x", x, (*x.shape[:-1], down.shape[1]), "the experts' hidden size last")


def _check_choice_of_experts(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor
) -> None:
    check_choice("the dtype of weights", weights.dtype, FLOAT_DTYPES)
    check_choice("the dtype of ids", ids.dtype, (torch.int32, torch.int64))
    check_device(x.device, weights=weights, ids=ids)
    top_k = ids.shape[-1] if ids.dim() else 0
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"ids holds {top_k} experts for each token; use from 1 to {MAX_TOP_K}")
    check_shape("ids", ids, (*x.shape[:-1], top_k), "the leading dimensions of x, then k")
    check_shape("weights", weights, tuple(ids.shape), "one for each id")
    if not torch.compiler.is_compiling():
        experts.check_ids(ids)
