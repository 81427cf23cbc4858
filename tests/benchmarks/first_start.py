"""Count the kernels that a first start compiles for one kind of block, told apart as Triton's cache does.

python -m tests.benchmarks.first_start

Which kernel wins a range decides which further ones are compiled, so each block has a least and a most.
"""

import itertools

import torch
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from vllm_moe_plugin.ops.backends.triton.routing import FusedRouter
from vllm_moe_plugin.ops.measure.samples import MODELS
from vllm_moe_plugin.plan.plan import plan
from vllm_moe_plugin.runners import platform_named
from vllm_moe_plugin.tools.audit.offline import _Driver, block_launches, meta_launches
from vllm_moe_plugin.tools.bench.survey import named_record

TARGETS = ("gfx942", "gfx950", "gfx1100", "gfx1201")
FORMATS = ("bf16", "fp8", "fp8_block128", "int4", "mxfp4", "Q4_K")
MOST_TOKENS = 8192


def kernel_counts(target, model, format):
    """Return how many kernels are compiled if the default tiles win everywhere, and at most."""
    platform = platform_named(target)
    profile = platform.profile
    record = named_record(model, format, platform)
    compiler = make_backend(_Driver(profile).get_current_target())
    binders = {}

    def variant(launch):
        if launch.name not in binders:
            kernel = launch.kernel
            binders[launch.name] = create_function_from_signature(kernel.signature, kernel.params, compiler)
        _, specialisation, options = binders[launch.name](**launch.arguments)
        return launch.name, tuple(specialisation), tuple(options.items())

    def variants(tiles, tokens, fused):
        if fused:
            launches = block_launches(record.shape, record.routing, record.block, tokens, tiles, profile)
        else:
            launches = meta_launches(record.shape, tokens, tiles, profile, routing=record.routing)
        return {variant(launch) for launch in launches}

    entered = set()
    finalists = []
    for first, span in plan(record, profile, "triton").up_to(MOST_TOKENS).ranges():
        [tokens] = platform.trial_sizes(first, span.last, MOST_TOKENS)
        for kernel in span.kernels:
            entered |= variants(kernel.tiles, tokens, kernel.fused)
        # A fused winner's tiles also run unfused.
        finalists.append([variants(kernel.tiles, tokens, False) for kernel in span.kernels if kernel.fused])
    narrow_logits = torch.empty(1, record.shape.id_count, dtype=torch.bfloat16, device="meta")
    entered.add(variant(FusedRouter(record.routing).launch(narrow_logits, None)))
    routers = sum(name == "route_and_schedule" for name, *_ in entered)  # each also takes narrow logits
    further = [{each for found in options for each in found} - entered for options in finalists]
    most_further = min(sum(min(2, len(each)) for each in further), len(set().union(*further)))
    return len(entered) + routers, len(entered) + routers + most_further


def main():
    for target in TARGETS:
        counts = {case: kernel_counts(target, *case) for case in itertools.product(MODELS, FORMATS)}
        worst = max(counts, key=lambda case: counts[case][1])
        least = [each for each, _ in counts.values()]
        most = counts[worst][1]
        print(f"{target}: {min(least)} to {max(least)} if the defaults win; at most {most}, for {worst}")


if __name__ == "__main__":
    main()
