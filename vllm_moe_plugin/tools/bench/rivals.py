"""The installed libraries that the plugin is timed beside."""

import functools
import importlib.util

import torch

from ...ops import route
from ...plan.subject import Subject
from .harness import BlockCall, Contender
from .random_layer import RandomLayer

THROUGH_VLLM = {"vLLM": "vllm", "AITER": "aiter"}  # each one's package
TRANSFORMERS_FORMS = ("eager", "grouped_mm", "batched_mm")


def installed_rivals(device: torch.device) -> dict[str, Contender]:
    """Return vLLM's blocks on a GPU, and transformers' experts elsewhere."""
    if device.type != "cuda":
        forms = TRANSFORMERS_FORMS if importlib.util.find_spec("transformers") else ()
        return {f"transformers {form}": functools.partial(_transformers, form) for form in forms}
    if not importlib.util.find_spec("vllm"):
        return {}
    from .vllm_layer import contender

    return {
        name: functools.partial(contender, package == "aiter")
        for name, package in THROUGH_VLLM.items()
        if importlib.util.find_spec(package)
    }


def _transformers(form: str, layer: RandomLayer, subject: Subject) -> BlockCall:
    """Put its experts inside our block, so that only the routed experts differ."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    experts = subject.source.experts()
    up, down = experts.matrices
    if not up.format.is_dense or not experts.gated or experts.expert_map is not None:
        raise NotImplementedError("transformers runs only gated dense experts on one rank")
    count, hidden, width = down.shape
    config = MixtralConfig(num_local_experts=count, hidden_size=hidden, intermediate_size=width)
    config._experts_implementation = form
    with torch.device("meta"):
        module = MixtralExperts(config)
    module.gate_up_proj = torch.nn.Parameter(up.data, requires_grad=False)
    module.down_proj = torch.nn.Parameter(down.data, requires_grad=False)

    def routed(x: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        copied = len(x) * layer.routing.top_k * module.gate_up_proj[0].nbytes
        if form == "batched_mm" and copied > 1 << 30:
            raise MemoryError(f"it would copy {copied >> 30} GiB of weights")
        weights, ids = route(logits, layer.routing, layer.bias, "torch")
        return module(x, ids.long(), weights.to(x.dtype))

    return lambda batch: subject.surroundings.around(routed, batch.x, batch.logits, fused=False)
