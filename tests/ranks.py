"""Run a test's function on several real ranks over gloo. They are forked, so that vLLM is imported once."""

import importlib
import json
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

TIME_LIMIT = 900


def on_ranks(count, function, *arguments):
    command = [sys.executable, "-m", __name__, str(count), function.__module__, function.__name__]
    done = subprocess.run(
        [*command, json.dumps(arguments, default=str)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=TIME_LIMIT,
    )
    assert done.returncode == 0, done.stderr[-6000:]


def _rank(rank, count, store, function, arguments):
    try:
        os.environ["VLLM_MOE_PLUGIN_CACHE"] = f"{store}/cache"
        torch.distributed.init_process_group("gloo", f"file://{store}/ranks", rank=rank, world_size=count)
        function(*arguments)
        torch.distributed.barrier()
    except BaseException:
        Path(store, f"error-{rank}").write_text(traceback.format_exc())
        raise


def forked(count, function, *arguments):
    """Fork the ranks from this process, which must have joined no group. Raises the first one's failure."""
    with tempfile.TemporaryDirectory() as store:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_rank, args=(rank, count, store, function, arguments)) for rank in range(count)]
        for rank in ranks:
            rank.start()
        running = {rank.sentinel: rank for rank in ranks}
        failed = False
        try:
            while running and not failed:  # after a failure, the others would wait for that rank
                ended = multiprocessing.connection.wait(running, TIME_LIMIT)
                assert ended, "the ranks hang"
                for rank in map(running.pop, ended):
                    rank.join()
                    failed |= rank.exitcode != 0
        finally:
            for rank in ranks:
                rank.kill()
        if not failed:
            return
        errors = sorted(Path(store).glob("error-*"), key=os.path.getmtime)
        raise AssertionError(errors[0].read_text() if errors else "a rank has died")


if __name__ == "__main__":
    count, module, name, arguments = sys.argv[1:]
    forked(int(count), getattr(importlib.import_module(module), name), *json.loads(arguments))
