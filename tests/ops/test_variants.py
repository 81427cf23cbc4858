"""Nothing compiles in the middle of a request: the guard has launched every variant that serving can."""

import pytest
import torch
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.routing import FusedRouter
from vllm_moe_plugin.ops.spec import make_activation
from vllm_moe_plugin.ops.testing.audit import compiling_pool
from vllm_moe_plugin.ops.testing.offline import _Driver
from vllm_moe_plugin.ops.testing.samples import MODELS, Sampler, in_format
from vllm_moe_plugin.plan.plan import plan
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import runner_named

MOST_TOKENS = 8192


def variants(arch, model, format):
    """Those that the guard tries, and those that serving launches, told apart as Triton's own cache does."""
    runner, (shape, routing) = runner_named(arch), MODELS[model]
    record = LayerRecord(
        in_format(shape, format, runner.device.fp8), make_activation("silu", True, False), routing
    )
    decision, experts = (
        plan(record, runner.device, "triton").up_to(MOST_TOKENS),
        Sampler("meta").experts(record.shape),
    )
    bound = {
        span.last: BoundExperts(experts, record.shape, runner.device, span.kernels[0])
        for span in decision.spans
    }
    backend, router, binders = (
        make_backend(_Driver(PROFILES[arch]).get_current_target()),
        FusedRouter(routing),
        {},
    )

    def launched(tokens, dtype, padding=None):
        x = torch.empty(tokens, shape.hidden, dtype=torch.bfloat16, device="meta")
        routed = router.launch(x.new_empty(tokens, shape.experts, dtype=dtype), None, padding)
        choice = routed.arguments["weights"], routed.arguments["ids"]
        for each in (routed, *bound[decision.at(tokens).last].launches(x, *choice, x)):
            if each.name not in binders:
                binders[each.name] = create_function_from_signature(
                    each.kernel.signature, each.kernel.params, backend
                )
            _, specialisation, options = binders[each.name](**each.arguments)
            yield each.name, tuple(specialisation), tuple(options.items())

    dtypes, mask = (
        (torch.float32, torch.bfloat16),
        torch.empty(MOST_TOKENS + 1, dtype=torch.bool, device="meta"),
    )
    sizes = [
        size
        for first, span in decision.ranges()
        for size in runner.trial_sizes(first, span.last, MOST_TOKENS)
    ]
    tried = {each for size in sizes for dtype in dtypes for each in launched(size, dtype)}
    served = {
        each
        for n in range(1, MOST_TOKENS + 1)
        for each in launched(n, dtypes[n % 2], mask[1:][:n] if n % 3 else None)
    }
    return len(tried), [name for name, *_ in served - tried]


@pytest.mark.parametrize(
    "layer",
    [
        ("gfx942", "deepseek-v3-tp8", "fp8_block128"),
        pytest.param(("gfx942", "mixtral-8x7b", "bf16"), marks=pytest.mark.slow),
        pytest.param(("gfx1100", "qwen3-30b-a3b", "Q4_K"), marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_no_token_count_launches_an_untried_variant(layer):
    with compiling_pool(1) as pool:
        tried, untried = pool.submit(variants, *layer).result()
    assert untried == [] and 10 < tried <= 30
