"""How long `explain` takes, beside importing vLLM's model loader, which it cannot do without.

python -m tests.benchmarks.explain_time [ROUNDS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.tools.explain.checkpoints_of_2026 import CHECKPOINTS

IMPORT = "import vllm.model_executor.model_loader"
# The commonest case, the largest model, and the slowest: vLLM shuffles each of its experts in turn.
CASES = (("Qwen3.6-35B-A3B", "RX 7900 XTX"), ("GLM-5-FP8", "MI300X"), ("Kimi-K2.5", "RX 7900 XTX"))


def seconds_for(arguments):
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1"}
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def main(rounds):
    with tempfile.TemporaryDirectory() as folder:
        commands = {IMPORT: ["-c", IMPORT]}
        for name, card in CASES:
            model = CHECKPOINTS[name].saved(Path(folder, name))
            commands[f"{name} on {card}"] = ["-m", "vllm_moe_plugin", "explain", model, "--device", card]
        times = {name: [] for name in commands}
        for _ in range(rounds):  # in turns, so that a busy spell slows all alike
            for name, arguments in commands.items():
                times[name].append(seconds_for(arguments))
    for name, each in times.items():
        median = statistics.median(each)
        ratio = median / statistics.median(times[IMPORT])
        print(f"{name}: {median:.1f} s ({min(each):.1f} to {max(each):.1f}), {ratio:.2f} times the import")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 5)
