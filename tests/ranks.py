"""Run a test's function on several real ranks over gloo. They are forked, so that vLLM is imported once."""

import importlib
import json
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def on_ranks(count, function, *arguments):
    command = [sys.executable, "-m", __name__, str(count), function.__module__, function.__name__]
    done = subprocess.run(
        [*command, json.dumps(arguments, default=str)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr[-6000:]


def _rank(rank, count, store, function, arguments):
    os.environ["VLLM_MOE_PLUGIN_CACHE"] = f"{store}/cache"
    torch.distributed.init_process_group("gloo", f"file://{store}/ranks", rank=rank, world_size=count)
    function(*arguments)
    torch.distributed.barrier()


def _main(count, module, name, arguments):
    job = getattr(importlib.import_module(module), name), json.loads(arguments)
    with tempfile.TemporaryDirectory() as store:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_rank, args=(rank, count, store, *job), daemon=True) for rank in range(count)]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            multiprocessing.connection.wait(running)
            if any(rank.exitcode for rank in ranks):  # the others would wait for it
                break
    sys.exit(any(rank.exitcode for rank in ranks))


if __name__ == "__main__":
    _main(int(sys.argv[1]), *sys.argv[2:])
