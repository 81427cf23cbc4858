"""A whole model's tokens a second, by vLLM's own latency benchmark."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from vllm_moe_plugin import settings

NEW_TOKENS = 256
# Eight layers with the MoE blocks of Qwen3.5-35B-A3B: 14 GB in bf16, and nothing to download.
RANDOM_MODEL = dict(
    architectures=["Qwen3NextForCausalLM"],
    num_hidden_layers=8,
    hidden_size=2048,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    dtype="bfloat16",
)


def tokens_per_second(model: str | None, batch_size: int, plugin: bool) -> float:
    """Generate in a new process, from a short prompt. With no `model`, the weights are random."""
    gc.collect()
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        options: list[object] = ["--model", model]
        if model is None:
            from transformers import AutoConfig

            AutoConfig.for_model("qwen3_next", **RANDOM_MODEL).save_pretrained(folder)
            options = ["--model", folder, "--load-format", "dummy", "--skip-tokenizer-init"]
        result = Path(folder, "latency.json")
        options += ["--batch-size", batch_size, "--input-len", 16, "--output-len", NEW_TOKENS]
        options += [
            "--max-model-len",
            2 * NEW_TOKENS + 16,
            "--max-num-seqs",
            batch_size,
            "--disable-detokenize",
        ]
        options += ["--num-iters-warmup", 1, "--num-iters", 3, "--output-json", result]
        options += ["--plugins", "moe"] if plugin else []
        environment = os.environ | {
            settings.BACKEND: "auto" if plugin else "off",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "bench", "latency", *map(str, options)]
        subprocess.run(command, env=environment, check=True)
        return batch_size * NEW_TOKENS / json.loads(result.read_text())["percentiles"]["50"]
