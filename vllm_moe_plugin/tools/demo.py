"""`vllm-moe demo`: answer a prompt with a real model, and say what ran its MoE layers."""

import argparse
import contextlib
import os
import sys

from .. import settings
from .machine import device_name, this_device
from .output import print_json, progress


def run(options: argparse.Namespace) -> int:
    """Load the model in vLLM, answer the prompt, print the report, and return the exit status."""
    device = this_device()
    where = device_name(device)
    if device.type == "cpu":
        os.environ[settings.HOST] = "1"
        settings.prepare_host_environment()
        where += ", in CPU mode: no accelerator was found"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that we can ask the model what ran where
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    print(f"Running on {where}", file=sys.stderr)

    with progress() as bar, contextlib.redirect_stdout(sys.stderr):
        task = bar.add_task(f"Loading {options.model}", total=None)
        from vllm import LLM, SamplingParams

        llm = LLM(
            options.model, max_model_len=1024, enforce_eager=True, additional_config={"plugins": ["moe"]}
        )
        bar.update(task, description="Generating")
        greedy = SamplingParams(temperature=0, max_tokens=64)
        (reply,) = llm.chat([{"role": "user", "content": options.prompt}], greedy, use_tqdm=False)

    report = {
        "model": options.model,
        "device": where,
        "prompt": options.prompt,
        "answer": reply.outputs[0].text,
        "layers": "; ".join(llm.apply_model(lambda model: model.moe_plugin.report.lines)[0]),
    }
    if options.json:
        print_json(report)
    else:
        print("\n".join(f"{name:8}{value}" for name, value in report.items()))
    return 0
