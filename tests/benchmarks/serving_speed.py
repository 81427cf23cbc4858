"""Time `vllm serve` in CPU mode beside llama.cpp's server, on one GGUF file and the same threads.

    ci/llama-cpp
    python -m tests.benchmarks.serving_speed --seed 1

Both servers listen on loopback, and take turns. Each stream is one greedy request to `/v1/completions`, with
a prompt that the seed picks from Python's reference manual. A speed is the new tokens of all streams over the
time until the last reply, so it includes the prompts and HTTP.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests import llama_cpp
from tests.engines.engine import server, vllm_serve
from tests.engines.test_granite import GRANITE, manual, quantised_file
from vllm_moe_plugin import settings

CONTEXT = 1024  # tokens for each stream
REST_SECONDS = 2  # until the server that has just answered stops spinning


def granite_file(folder):
    granite = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).requires_grad_(False)
    return quantised_file(granite, "Q4_K_M", folder)


def start_vllm(path, threads, folder):
    """Start it with the flags of the manual's command for a CPU."""
    os.environ.update({settings.HOST: "1", "OMP_NUM_THREADS": str(threads), "VLLM_NO_USAGE_STATS": "1"})
    options = dict(plugins="moe", enforce_eager=True, max_model_len=CONTEXT)
    return vllm_serve(folder / "vllm.log", path, options=options)


def start_llama_cpp(path, threads, streams, folder):
    command = [llama_cpp.tool("llama-server"), "--model", path, "--no-webui", "--threads", str(threads)]
    command += ["--parallel", str(streams), "--ctx-size", str(streams * CONTEXT)]
    return server(command, folder / "llama.log")


def tokens_per_second(ask, prompts, new_tokens):
    def complete(prompt):
        request = dict(prompt=prompt, max_tokens=new_tokens, temperature=0, ignore_eos=True)
        reply = json.loads(ask("/v1/completions", request))
        assert reply["usage"]["completion_tokens"] == new_tokens

    time.sleep(REST_SECONDS)
    with ThreadPoolExecutor(len(prompts)) as clients:
        start = time.perf_counter()
        list(clients.map(complete, prompts))
        return len(prompts) * new_tokens / (time.perf_counter() - start)


def measure(servers, streams, options):
    """Give each server's speed in each round. No prompt comes twice, so neither finds it in a cache."""
    text = AutoTokenizer.from_pretrained(GRANITE).encode(manual())
    draw = random.Random(f"{options.seed} {streams}")
    speeds = {name: [] for name in servers}
    for _ in range(1 + options.rounds):
        starts = draw.sample(range(len(text) - options.prompt_tokens), streams)
        prompts = [text[start : start + options.prompt_tokens] for start in starts]
        for name, ask in servers.items():
            speeds[name].append(tokens_per_second(ask, prompts, options.new_tokens))
    return {name: each[1:] for name, each in speeds.items()}  # the first round warms up


def described(streams, speeds):
    ours = statistics.median(speeds["vllm"])
    theirs = statistics.median(speeds["llama.cpp"])
    return f"{streams} at once: {ours:.1f} tokens a second, llama.cpp {theirs:.1f}, ratio {ours / theirs:.2f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--file", type=Path, help="a GGUF file of Granite; by default, one is made in Q4_K_M")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--streams", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print every round's speed, a record to a line")
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        path = options.file or granite_file(folder)
        ours = stack.enter_context(start_vllm(path, options.threads, folder))
        for streams in options.streams:
            with start_llama_cpp(path, options.threads, streams, folder) as theirs:
                speeds = measure({"vllm": ours, "llama.cpp": theirs}, streams, options)
            record = dict(streams=streams, tokens_per_second=speeds)
            print(json.dumps(record) if options.json else described(streams, speeds), flush=True)


if __name__ == "__main__":
    main()
