"""transformers' experts interface. It reads a module's weights in place, and needs no vLLM."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from transformers.integrations import finegrained_fp8
from transformers.integrations.moe import ExpertsInterface

from ..ops import Experts, run_experts
from ..ops.backends.torch.activation import activate
from ..ops.checks import constant
from ..ops.spec import ACTIVATION_OPTIONS, UNGATED_ACTIVATIONS, Activation, make_activation

NAME = "vllm_moe"
WAY_OUT = 'use experts_implementation="grouped_mm"'
# From far below any limit to far above, and with no two alike.
PROBES = [sign * 1.37**power for sign in (1, -1) for power in range(-12, 24)]
# Where families keep their activations' options. Which is which is found by trying them.
OPTION_NAMES = ("limit", "alpha", "swiglu_limit", "swiglu_alpha")

_activations: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[object, Activation]]" = (
    weakref.WeakKeyDictionary()
)


def register() -> None:
    """Make the plugin known to transformers, as `experts_implementation="vllm_moe"`."""
    ExpertsInterface.register(NAME, forward)
    # Quantised experts are looked up in interfaces of their own, which would only say that we are not there.
    finegrained_fp8.FP8ExpertsInterface.register(NAME, _refuse_fp8)


def _refuse_fp8(module: torch.nn.Module, *args: object, **kwargs: object) -> torch.Tensor:
    raise ValueError(f"{type(module).__name__} holds FP8 weights, which {NAME} reads only in vLLM; {WAY_OUT}")


def forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    """Run a transformers experts module, and return each token's weighted sum of its experts.

    `hidden_states` is [tokens, hidden]. `top_k_index` and `top_k_weights` are [tokens, top_k].
    """
    name, *options = _activation_text(module, *map(constant, _numbers(module))).split()
    interleaved = module.has_gate and not module.is_concatenated
    values = [None if each == "None" else float(each) for each in options]
    activation = Activation(name, module.has_gate, interleaved, *values)
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    if module.has_bias:
        names = names + [f"{name}_bias" for name in names]
    tables = [getattr(module, name) for name in names]
    if torch.is_grad_enabled() and any(
        each.requires_grad for each in (hidden_states, top_k_weights, *tables)
    ):
        raise ValueError(
            f"{type(module).__name__} needs gradients, and {NAME} is for inference; "
            f"run under torch.no_grad(), or {WAY_OUT}"
        )
    ids = top_k_index
    if module._is_expert_parallel:  # other ranks' experts have ids past the table's end
        ids = ids.masked_fill(ids >= len(tables[1]), -1)
    x = hidden_states.to(tables[0].dtype)  # they differ under autocast
    return run_experts(x, _experts(module, tables, activation), top_k_weights, ids).to(hidden_states.dtype)


def _experts(module: Any, tables: list[torch.Tensor], activation: Activation) -> Experts:
    """Wrap the module's tables as `Experts`.

    This is done for each call: anything kept would hold the old weights after a move or an offload.
    """
    up, down = (each.mT if module.is_transposed else each for each in tables[:2])
    biases: dict[str, Any] = dict(zip(("gate_up_bias", "down_bias"), tables[2:], strict=False))
    return Experts(up, down, **biases, **activation.keywords())


@torch.compiler.assume_constant_result
def _activation_text(module: Any, *numbers: float) -> str:
    """Return the name and the options of the module's activation, as words.

    A compiler takes text as a constant. Passing the numbers makes it guard on them.
    """
    state = numbers, getattr(module, "act_fn", None), vars(module).get("_apply_gate")
    if _activations.get(module, (None,))[0] != state:
        _activations[module] = state, _proven_activation(module)
    found = _activations[module][1]
    return " ".join(map(str, (found.name, *found[3:])))


def _numbers(module: Any) -> list[float]:
    """Return the module's attributes that could be its activation's options."""
    values: list[Any] = [getattr(module, name, None) for name in OPTION_NAMES]
    return [each for each in values if type(each) in (int, float) and 0 < each < float("inf")]


def _candidates(module: Any) -> Iterator[Activation]:
    """Yield every activation that the kernels have, with the module's own numbers as its options."""
    numbers = [None, *dict.fromkeys(_numbers(module))]
    for name in ACTIVATION_OPTIONS if module.has_gate else UNGATED_ACTIVATIONS:
        options = [option for option in ACTIVATION_OPTIONS[name] if module.has_gate and option != "up_offset"]
        for values in itertools.product(numbers, repeat=len(options)):
            interleaved = module.has_gate and not module.is_concatenated
            yield make_activation(
                name, module.has_gate, interleaved, **dict(zip(options, values, strict=True))
            )


def _proven_activation(module: Any) -> Activation:
    """Find which of the kernels' activations the module has, or raise ValueError.

    Names and attributes vary by family, so the module's own function is run, and must be matched.
    """
    name = type(module).__name__
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{name} normalises each expert's output, which {NAME} cannot; {WAY_OUT}")
    function = module._apply_gate if module.has_gate else module.act_fn
    if any(True for child in module.children() for _ in child.parameters()):
        raise ValueError(
            f"{name} has an activation with weights of its own, which {NAME} cannot run; {WAY_OUT}"
        )
    probes = torch.tensor(PROBES, dtype=torch.float32, device="cpu")
    # Two columns of each half, so that another order of the halves shows.
    pairs = torch.cartesian_prod(probes, probes)
    rows = torch.stack([pairs, pairs.flip(0) * 0.9], 2 if module.is_concatenated else 1).flatten(1)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        expected = function(rows.clone())
        for candidate in _candidates(module):
            ours = activate(rows.clone(), candidate)
            if ours.shape == expected.shape and torch.allclose(ours, expected, rtol=1e-4, atol=1e-5):
                return candidate
    raise ValueError(
        f"{name} has an activation that equals none of {NAME}'s ({', '.join(ACTIVATION_OPTIONS)}); {WAY_OUT}"
    )
