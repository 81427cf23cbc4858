"""Time the Python of one decode call.

    python -m tests.benchmarks.call_time [CHECKOUT ...]

It times this checkout beside the others, in turns: a real vLLM layer with its launches left out, and on the
`cpu` back end `run_experts` and a packed dense matrix, both so small that their C takes next to no time.
"""

import configparser
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import tomllib

ROUNDS = 3


def microseconds(call):
    return 1e6 * min(timeit.repeat(call, number=500, repeat=9)) / 500


def measure():
    import tests.conftest  # noqa: F401, I001  (chooses the host platform before vLLM is imported)
    import torch
    from tests.real_vllm import Block, config_for
    from tests.samples import sample
    from vllm_moe_plugin.ops import run_experts
    from vllm_moe_plugin.ops.backends.linear import PackedMatrix
    from vllm_moe_plugin.ops.backends.prepared import BACKENDS
    from vllm_moe_plugin.ops.backends.triton import launch as launcher

    token, experts, *choice = sample(1, 8, 32, 32, top_k=4, format="Q4_0")
    matrix = PackedMatrix(experts.down.data[0], "Q4_0", BACKENDS["cpu"], token.dtype)

    os.environ["VLLM_MOE_PLUGIN_BACKEND"] = "triton"
    block = Block(config_for(dtype="bfloat16"), experts=32, top_k=8, owns_gate=False).adopted()
    x = block.tokens(1)
    logits = torch.randn(1, 32)
    launcher.run = lambda launches, device: list(launches)
    with torch.inference_mode():
        return {
            "vLLM layer": microseconds(lambda: block.experts._moe_plugin.run(x, logits, None)),
            "run_experts": microseconds(lambda: run_experts(token, experts, *choice, "cpu")),
            "dense matrix": microseconds(lambda: matrix(token)),
        }


def measure_in(checkout):
    """Time a checkout in a new process, with its entry points on the path before the installed plugin's."""
    points = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["entry-points"]
    with tempfile.TemporaryDirectory() as folder:
        about = Path(folder, "vllm_moe_plugin-0.dist-info")
        about.mkdir()
        (about / "METADATA").write_text("Name: vllm-moe-plugin\nVersion: 0\n")
        listing = configparser.ConfigParser()
        listing.read_dict(points)
        with (about / "entry_points.txt").open("w") as file:
            listing.write(file)
        environment = os.environ | {"PYTHONPATH": f"{checkout}:{folder}"}
        command = [sys.executable, __file__, "--here"]
        return json.loads(subprocess.check_output(command, cwd=checkout, env=environment).splitlines()[-1])


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        print(json.dumps(measure()))
        sys.exit()
    times = {folder: [] for folder in [".", *sys.argv[1:]]}
    for _ in range(ROUNDS):
        for folder, taken in times.items():
            taken.append(measure_in(Path(folder).resolve()))
    for folder, taken in times.items():
        for call in taken[0]:
            own = [each[call] for each in taken]
            print(f"{folder}, {call}: {statistics.median(own):.0f} µs ({min(own):.0f} to {max(own):.0f})")
