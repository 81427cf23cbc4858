"""The installed libraries that `bench` times the plugin beside."""

import functools
import importlib.util

import torch

from ...ops import Experts, Routing, route
from ...ops.measure.bench import Contender, Forward

THROUGH_VLLM = {"vLLM": "vllm", "AITER": "aiter"}
TRANSFORMERS_FORMS = ("eager", "grouped_mm", "batched_mm")


def installed_rivals(device: torch.device, dtype: torch.dtype) -> dict[str, Contender]:
    if device.type != "cuda":
        forms = TRANSFORMERS_FORMS if importlib.util.find_spec("transformers") else ()
        return {f"transformers {form}": functools.partial(_transformers, form) for form in forms}
    if not importlib.util.find_spec("vllm"):
        return {}
    from .vllm_layer import contender

    return {
        name: functools.partial(contender, dtype, package == "aiter")
        for name, package in THROUGH_VLLM.items()
        if importlib.util.find_spec(package)
    }


def _transformers(form: str, experts: Experts, routing: Routing, bias: torch.Tensor | None) -> Forward:
    """Its experts behind our router, so that only the experts differ."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    if not experts.matrices[0].format.is_dense or not experts.gated or experts.expert_map is not None:
        raise NotImplementedError("transformers runs only gated dense experts on one rank")
    count, hidden, width = experts.matrices[1].shape
    config = MixtralConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=width)
    config._experts_implementation = form
    with torch.device("meta"):
        module = MixtralExperts(config)
    module.gate_up_proj, module.down_proj = (
        torch.nn.Parameter(each.data, False) for each in (experts.matrices)
    )

    def forward(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        copied = len(x) * routing.top_k * module.gate_up_proj[0].nbytes
        if form == "batched_mm" and copied > 1 << 30:
            raise MemoryError(f"it would copy {copied >> 30} GiB of weights")
        weights, ids = route(logits, routing, bias, "torch")
        return module(x, ids.long(), weights.to(x.dtype))

    return forward
