"""Run the chosen experts and sum their weighted outputs."""

import torch

from .._checks import FLOAT_DTYPES, MAX_TOP_K, check_choice, check_device, check_shape, resolve_backend
from .._formats.dense import DenseWeight
from .._hpu import run_hpu
from .opaque import run_opaque
from .reference import run_reference
from .spec import Experts
from .static import run_static


def run_experts(
    x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor, backend: str = "auto"
) -> torch.Tensor:
    """Return the sum over k of `weights[..., k] * expert ids[..., k] (x)`, shaped and typed as `x`.

    An id of -1 contributes nothing. Any other id outside the table is an error on a CPU; on an
    accelerator, where checking would stall the device, it too contributes nothing.
    """
    backend = resolve_backend(backend, x.device)
    check_inputs(x, experts, weights, ids)
    if x.numel() == 0:
        return torch.empty_like(x)
    top_k = ids.shape[-1]
    arguments = x.reshape(-1, x.shape[-1]), experts, weights.reshape(-1, top_k), ids.reshape(-1, top_k)
    if backend == "reference":
        out = run_reference(*arguments)
    elif backend == "hpu":
        out = run_hpu(*arguments)
    elif backend == "torch" and x.device.type != "cpu":
        out = run_static(*arguments)
    else:
        out = run_opaque(*arguments, backend)
    return out.reshape(x.shape)


def check_inputs(x: torch.Tensor, experts: Experts, weights: torch.Tensor, ids: torch.Tensor) -> None:
    check_choice("the dtype of x", x.dtype, FLOAT_DTYPES)
    check_choice("the dtype of weights", weights.dtype, FLOAT_DTYPES)
    check_choice("the dtype of ids", ids.dtype, (torch.int32, torch.int64))
    for name, weight in (("gate_up", experts._up), ("down", experts._down)):
        if isinstance(weight, DenseWeight) and weight.data.dtype != x.dtype:
            raise ValueError(f"x is {x.dtype} and {name} is {weight.data.dtype}; convert one to the other")
    check_device(experts._up.data.device, x=x, weights=weights, ids=ids)
    check_shape("x", x, (*x.shape[:-1], experts._down._shape[1]), "the experts' hidden size last")
    top_k = ids.shape[-1] if ids.dim() else 0
    if not 1 <= top_k <= MAX_TOP_K:
        raise ValueError(f"ids holds {top_k} experts for each token; use from 1 to {MAX_TOP_K}")
    check_shape("ids", ids, (*x.shape[:-1], top_k), "the leading dimensions of x, then k")
    check_shape("weights", weights, tuple(ids.shape), "one for each id")
    if ids.device.type == "cpu" and ids.numel() and not torch.compiler.is_compiling():
        _check_range("ids", ids, experts._id_count)
        if experts.expert_map is not None:
            _check_range("expert_map", experts.expert_map, experts._down._shape[0])


def _check_range(name: str, ids: torch.Tensor, count: int) -> None:
    for value in map(int, ids.aminmax()):
        if not -1 <= value < count:
            raise ValueError(f"{name} holds {value}; use 0 to {count - 1}, or -1 for no expert")
