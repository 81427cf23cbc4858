"""Nothing compiles in the middle of a request: the guard has launched every variant that serving can."""

import itertools
import threading
from unittest import mock

import pytest
import torch
from triton import knobs
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from vllm_moe_plugin.ops.backends.triton import TritonBackend
from vllm_moe_plugin.ops.backends.triton.cards import AMD_TARGETS, PROFILES
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.routing import FusedRouter
from vllm_moe_plugin.ops.backends.triton.tiles import offered_tiles
from vllm_moe_plugin.ops.measure.samples import MODELS, Sampler, in_format
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan.plan import plan
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import platform_named
from vllm_moe_plugin.tools.audit.findings import compiling_pool
from vllm_moe_plugin.tools.audit.offline import _Driver, compile_for

MOST_TOKENS = 8192


def variants(arch, model, format):
    """Those that the guard tries, and those that serving launches, told apart as Triton's own cache does."""
    runner, (shape, routing) = platform_named(arch), MODELS[model]
    record = LayerRecord.plain(in_format(shape, format, runner.profile.fp8), routing)
    decision, experts = (
        plan(record, runner.profile, "triton").up_to(MOST_TOKENS),
        Sampler("meta").experts(record.shape),
    )
    bound = {
        span.last: BoundExperts(experts, record.shape, runner.profile, span.kernels[0].tiles)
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
        for each in bound[decision.at(tokens).last].launches(x, *choice, x, routed):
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
        for n in (*range(1, 600), *range(600, MOST_TOKENS + 1, 13))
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
    assert untried == [] and 10 < tried <= 40


@pytest.mark.parametrize("arch", AMD_TARGETS)
def test_the_first_start_compiles_a_bounded_number_of_gemms(arch):
    """docs/performance.md gives this bound."""
    runner, counts = platform_named(arch), []
    for (shape, routing), format in itertools.product(
        MODELS.values(), ("bf16", "fp8", "fp8_block128", "mxfp4", "Q4_K")
    ):
        record = LayerRecord.plain(in_format(shape, format, runner.profile.fp8), routing)
        spans = plan(record, runner.profile, "triton").spans
        tiles = [kernel.tiles for span in spans for kernel in span.kernels]
        assert max(len(span.kernels) for span in spans) <= 5
        counts.append(
            len(
                {
                    (name, getattr(each, name), each.fp8_activations)
                    for each in tiles
                    for name in ("up", "down")
                }
            )
        )
    print(min(counts), max(counts))
    assert max(counts) <= 80


def compiled_by_threads():
    profile, shape = PROFILES["gfx942"], Shape(8, 128, 64, 2)
    compile_for(profile)
    experts, threads = Sampler("meta").experts(shape), []
    runs = [(BoundExperts(experts, shape, profile, tiles), 16) for tiles in offered_tiles(shape, 16, profile)]
    with mock.patch.object(
        knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread())
    ):
        TritonBackend().compile(runs)
        ahead = list(threads)
        assert all(each.compile().asm for run, _ in runs for each in run.gemm_launches(16))
    return len(ahead), len(threads), threading.main_thread() in threads


def test_candidates_are_compiled_ahead_in_threads():
    with compiling_pool(1) as pool:
        ahead, in_all, in_main = pool.submit(compiled_by_threads).result()
    assert ahead == in_all >= 4 and not in_main
