"""Choose experts for each token."""

import torch

from .._checks import FLOAT_DTYPES, check_choice, check_device, check_shape, resolve_backend
from .reference import route_reference
from .spec import Routing, check_expert_count
from .torch_form import route_torch


def route(
    logits: torch.Tensor, routing: Routing, bias: torch.Tensor | None = None, backend: str = "auto"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Turn logits `[..., E]` into fp32 weights and int32 ids, both `[..., top_k]`, best first.

    `bias` steers the choice only. A NaN score counts as zero, so a row's ids are always distinct
    and in range. Ties go to the lower id, except on `hpu`, where the device decides.
    """
    backend = resolve_backend(backend, logits.device)
    check_choice("the dtype of logits", logits.dtype, FLOAT_DTYPES)
    if logits.dim() == 0:
        raise ValueError("logits has shape []; expected [..., experts]")
    experts = logits.shape[-1]
    check_expert_count(routing, experts)
    if bias is not None:
        check_shape("bias", bias, (experts,), "one value per expert")
        check_choice("the dtype of bias", bias.dtype, FLOAT_DTYPES)
        check_device(logits.device, bias=bias)

    rows = logits.reshape(-1, experts)
    if backend == "reference":
        weights, ids = route_reference(rows, routing, bias)
    elif backend == "triton":
        r = routing
        weights, ids = _route_triton(
            rows, bias, r.top_k, r.scoring, r.renormalize, r.num_groups, r.top_groups, r.scale
        )
    else:
        weights, ids = route_torch(rows, routing, bias, stable=backend != "hpu")
    shape = (*logits.shape[:-1], routing.top_k)
    return weights.reshape(shape), ids.reshape(shape)


def _allocate(
    logits: torch.Tensor, bias: torch.Tensor | None, top_k: int, *options: object
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@torch.library.custom_op("vllm_moe::route", mutates_args=())
def _route_triton(
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    from .. import _launch
    from .._tiles.devices import profile_of
    from .kernel import router_launch

    weights, ids = _allocate(logits, bias, top_k)
    if len(logits):
        routing = Routing(top_k, scoring, renormalize, num_groups, top_groups, scale)
        launch = router_launch(logits, routing, bias, weights, ids, profile_of(logits.device))
        _launch.run([launch], logits.device)
    return weights, ids


_route_triton.register_fake(_allocate)
