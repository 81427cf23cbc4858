"""The two public functions: they check their arguments, and hand over to a back end."""

import contextlib
import copy
import weakref

import torch

from .backends.base import Backend, Choice
from .backends.prepared import OTHER_TENSORS, Binding, Prepared, backend_named, fitted, run_traced
from .backends.routers import BoundRouter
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

_last_used: "weakref.WeakKeyDictionary[Experts, Binding[Prepared]]" = weakref.WeakKeyDictionary()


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
    weights, ids = refusing_gradients(
        lambda: BoundRouter(chosen, routing)(logits.reshape(-1, experts), bias),
        {"logits": logits} if chosen.has_opaque_router else {},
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
    cached, tables = (experts, experts.experts) if isinstance(experts, CachedExperts) else (None, experts)
    check_type("experts", tables, Experts)
    chosen = backend_named(backend, x.device)
    check_tokens(x, tables, None if cached is None else cached.device)
    _check_choice_of_experts(x, tables, weights, ids)
    if x.numel() == 0:
        return torch.empty_like(x)
    top_k = ids.shape[-1]
    rows, weights, ids = x.reshape(-1, x.shape[-1]), weights.reshape(-1, top_k), ids.reshape(-1, top_k)

    def run() -> torch.Tensor:
        with _without_autocast(x.device.type):
            if cached is not None:
                return cached.run(rows, weights, ids, chosen)
            if torch.compiler.is_compiling():
                return run_traced(rows, tables, weights, ids, chosen)
            return _prepared(tables, chosen, top_k, x)(rows, weights, ids)

    opaque = cached is not None or chosen.is_opaque(x.device)
    inputs = {"x": x, "weights": weights, **_named_tensors(tables)} if opaque else {}
    return refusing_gradients(run, inputs).reshape(x.shape)


def _named_tensors(experts: Experts) -> dict[str, torch.Tensor | None]:
    stored = {
        name if field == "data" else f"{name}.{field}": tensor
        for name, weight in zip(("gate_up", "down"), experts.matrices, strict=True)
        for field, tensor in weight.tensors.items()
    }
    return {**stored, **{name: getattr(experts, name) for name in OTHER_TENSORS}}


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    casting = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.autocast(device_type, enabled=False) if casting else contextlib.nullcontext()


def _prepared(experts: Experts, backend: Backend, top_k: int, x: torch.Tensor) -> Prepared:
    # A copy, so that the entry does not keep its own key alive.
    return _last_used.setdefault(experts, Binding()).get(
        experts.tensors,
        (backend, backend.describe(x.device), top_k, x.dtype),
        lambda: Prepared(copy.copy(experts), fitted(backend, experts, top_k, x)),
    )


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
