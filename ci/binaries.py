"""Run the real AMD binaries on whatever HIP runtime is here, emulated or not: `python -m ci.binaries`.

It checks small blocks against the reference, until every kernel has run. Given a model, it then serves that
in vLLM's CPU mode with its MoE blocks on the card, and compares the tokens with transformers'.
"""

import os

from vllm_moe_plugin import settings

# Before Triton or vLLM is imported. The child that holds the card starts with the interpreter off.
if __name__ == "__main__":
    os.environ.update({settings.HOST: "1", settings.BACKEND: "triton", "VLLM_NO_USAGE_STATS": "1"})
    settings.prepare_host_environment()

import argparse
import functools
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.formats import usual_formats
from vllm_moe_plugin.ops.measure.samples import block_of, in_format
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import Platform

from . import gpu_checks as checks
from .gpu_checks import Check
from .hip_card import HipCard

KERNELS = {
    *("gate_and_route", "router", "route_and_schedule", "schedule", "count_slots", "scan_counts"),
    *("vector_up", "vector_down", "grouped_up", "grouped_down", "sum_slots", "quantize"),
    *("plan", "admit", "stage", "post", "collect"),
}
FORMATS = ("bf16", "fp8", "fp8_block128", "int4", "int4_rdna3", "int4_exllama", "mxfp4", "nvfp4", "Q4_K")
SMALL = Shape(experts=16, hidden=256, width=256, top_k=2)
PROMPT = [5, 17, 99, 3, 42]


def small_record(format: str, platform: Platform, shape: Shape = SMALL, grouped: bool = False) -> LayerRecord:
    """Describe a small block like Qwen3.5's, or with `grouped`, like DeepSeek's."""
    shape = in_format(shape, format, platform.profile.fp8)
    routing = Routing(shape.top_k, "sigmoid", True, 4, 2) if grouped else Routing(shape.top_k)
    block = block_of("deepseek-v3-tp8" if grouped else "qwen3.5-35b-a3b", shape, ranks=2)
    block = replace(block, routed_scale=2.5, logits_dtype="fp32") if grouped else block
    return replace(LayerRecord.plain(shape, routing, selection_bias=grouped), block=block)


def all_checks(platform: Platform, formats: Sequence[str]) -> Iterator[Check]:
    """List a check for each format in both forms, and for every other kernel."""
    record = functools.partial(small_record, platform=platform)
    right = checks.matches_reference
    for format in formats:
        yield Check(format, record(format), functools.partial(right, token_counts=(1, 5, 70)))
    for format in ("bf16", "int4"):
        every = functools.partial(checks.every_candidate_is_right, token_counts=(1, 4))
        yield Check(f"{format}, every candidate", record(format), every)
    shared = record("bf16", shape=replace(SMALL, experts=8, ranks=2), grouped=True)
    yield Check("groups, on one of two ranks", shared, functools.partial(right, token_counts=(1, 3, 40)))
    tiny = record("bf16", shape=Shape(8, 32, 32, 4))
    yield Check("a long batch", tiny, functools.partial(right, token_counts=[300]))
    yield Check("repeats", tiny, functools.partial(checks.repeats_bit_for_bit, token_counts=(1, 9), runs=2))
    yield Check(
        "a pool", tiny, functools.partial(checks.offloads_bit_for_bit, token_counts=(1, 66), replays=1)
    )
    yield Check("the mailbox", tiny, checks.hands_misses_over)
    for format in ("bf16", "Q4_K"):
        yield Check(
            f"{format}, one GEMM", record(format), functools.partial(checks.projects, token_counts=(1, 20))
        )


def check_layers(formats: Sequence[str]) -> bool:
    """Run every check on the card, and return whether all passed and every kernel was launched."""
    with HipCard().attached() as card:
        print(f"On {card.profile.arch}, with Triton's AMD driver.", flush=True)
        passed = True
        for check in all_checks(card.platform, formats):
            outcome = check.outcome(card.platform)
            print(f"{check.name}: {outcome}", flush=True)
            passed &= outcome == "ok"
    print(f"{len(card.compiled)} binaries ran in {card.launched.total()} launches: {dict(card.launched)}")
    # Cards with no FP8 instructions quantise nothing, and nor does any other format.
    in_fp8 = card.profile.fp8 is not None and "fp8" in formats
    expected = KERNELS if in_fp8 else KERNELS - {"quantize"}
    missing = expected - card.launched.keys()
    if missing:
        print(f"Never launched: {', '.join(sorted(missing))}")
    return passed and not missing


def check_engine(model: str, dtype: str, new_tokens: int) -> bool:
    """Serve a model with its MoE blocks on the card, and return whether that went right.

    The tokens must equal transformers', the fused router must have run, and nothing may compile after
    start-up.
    """
    from transformers import AutoModelForCausalLM
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        dtype=dtype,
        worker_cls="ci.hip_worker.Worker",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=32,
        max_num_batched_tokens=32,
        max_num_seqs=1,
        kv_cache_memory_bytes=1 << 27,
    )
    llm.collective_rpc("take_counts")
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    (reply,) = llm.generate([{"prompt_token_ids": PROMPT}], greedy)
    ((launched, compiled),) = llm.collective_rpc("take_counts")
    served = list(reply.outputs[0].token_ids)

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokens = torch.tensor([PROMPT])
    with torch.no_grad():
        for _ in range(new_tokens):
            logits = reference(tokens, use_cache=False).logits
            tokens = torch.cat([tokens, logits[:, -1:].argmax(2)], 1)
    expected = tokens[0, len(PROMPT) :].tolist()
    print(f"vLLM gave {served}, and transformers {expected}. The request launched {launched}.")
    if compiled:
        print(f"Compiled after start-up: {compiled}")
    return served == expected and "gate_and_route" in launched and not compiled


def main() -> int:
    """Check the layers, then the model if one is named, and return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a hub name or a folder, to serve after the layers")
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="`all`, or none to run only the model")
    parser.add_argument("--dtype", default="bfloat16", help="the model's")
    parser.add_argument("--new-tokens", type=int, default=3)
    options = parser.parse_args()
    formats = usual_formats(slow=True) if options.formats == ["all"] else options.formats
    with tempfile.TemporaryDirectory() as cache:
        os.environ[settings.CACHE] = cache  # so that no stored verdict skips a trial
        passed = not formats or check_layers(formats)
        if options.model:
            passed &= check_engine(options.model, options.dtype, options.new_tokens)
    print("passed" if passed else "FAILED")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
