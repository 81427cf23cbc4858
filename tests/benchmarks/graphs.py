"""Graphs and Dynamo's time for twelve real layers, beside upstream's: python -m tests.benchmarks.graphs"""

import tests.conftest  # noqa: F401, I001  (chooses the host platform before vLLM is imported)

import os
import tempfile
import time

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.families import build
from tests.real_vllm import load, runners_of, step
from tests.stand_ins import habana


def measure(folder, backend):
    os.environ["VLLM_MOE_PLUGIN_BACKEND"] = backend
    model, config = load(folder)
    torch._dynamo.reset()
    counter, x = CompileCounter(), torch.randn(8, 64)
    call = torch.compile(
        lambda runner, logits: runner(x, logits), backend=counter, fullgraph=True, dynamic=False
    )
    passes = []
    with step(config), torch._dynamo.config.patch(recompile_limit=99):
        for _ in ("compiles", "only runs"):
            start = time.perf_counter()
            for runner in runners_of(model):
                call(runner, x if runner.gate else torch.randn(8, runner.router.global_num_experts))
            passes.append(time.perf_counter() - start)
    return f"{counter.frame_count} graphs, {passes[0] - passes[1]:.2f} s"


if __name__ == "__main__":
    habana.connect(pytest.MonkeyPatch())
    for family in ("qwen2_moe", "deepseek_v3"):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["VLLM_MOE_PLUGIN_CACHE"] = folder
            build(family, num_hidden_layers=12).save_pretrained(folder)
            for backend in ("hpu", "off"):
                measure(folder, backend)  # pays for Dynamo's imports
            print(f"{family}: plugin {measure(folder, 'hpu')}; upstream {measure(folder, 'off')}")
