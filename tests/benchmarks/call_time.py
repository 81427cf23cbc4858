"""Python's time for one decode call of a real vLLM layer, with the launches left out.

python -m tests.benchmarks.call_time [CHECKOUT ...] times this checkout beside the others, in turns.
"""

import configparser
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import tomllib

ROUNDS = 3


def measure():
    import tests.conftest  # noqa: F401, I001  (chooses the host platform before vLLM is imported)
    import torch
    from tests.real_vllm import Block, config_for
    from vllm_moe_plugin.ops.backends.triton import launch as launcher

    os.environ["VLLM_MOE_PLUGIN_BACKEND"] = "triton"
    block = Block(config_for(dtype="bfloat16"), experts=32, top_k=8, owns_gate=False).adopted()
    x, logits = block.tokens(1), torch.randn(1, 32)
    launcher.run = lambda launches, device: list(launches)
    with torch.inference_mode():
        return (
            min(timeit.repeat(lambda: block.experts._moe_plugin.run(x, logits, None), number=500, repeat=9))
            / 500
        )


def measure_in(checkout):
    """The checkout's own entry points go first on the path, before those of the installed plugin."""
    points = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["entry-points"]
    with tempfile.TemporaryDirectory() as folder:
        (about := Path(folder, "vllm_moe_plugin-0.dist-info")).mkdir()
        (about / "METADATA").write_text("Name: vllm-moe-plugin\nVersion: 0\n")
        (listing := configparser.ConfigParser()).read_dict(points)
        with (about / "entry_points.txt").open("w") as file:
            listing.write(file)
        environment = os.environ | {"PYTHONPATH": f"{checkout}:{folder}"}
        command = [sys.executable, __file__, "--here"]
        return float(subprocess.check_output(command, cwd=checkout, env=environment).split()[-1])


if __name__ == "__main__":
    if sys.argv[1:] == ["--here"]:
        print(1e6 * measure())
        sys.exit()
    times = {folder: [] for folder in [".", *sys.argv[1:]]}
    for _ in range(ROUNDS):
        for folder, taken in times.items():
            taken.append(measure_in(Path(folder).resolve()))
    for folder, taken in times.items():
        print(f"{folder}: {statistics.median(taken):.0f} µs ({min(taken):.0f} to {max(taken):.0f})")
