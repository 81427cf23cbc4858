"""Run real vLLM engines and servers in child processes, on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.engines.watched import CALL
from tests.families import NEW_TOKENS, PROMPTS

ROOT = Path(__file__).parents[2]
C_KERNELS = ROOT / ".pytest_cache" / "cpu"
TIME_LIMIT = 600
SMALL = dict(dtype="float32", max_model_len=128, enforce_eager=True, skip_tokenizer_init=True)
SMALL |= dict(max_num_batched_tokens=128, max_num_seqs=2, kv_cache_memory_bytes=1 << 26)
COMPILED = dict(enforce_eager=False, compilation_config=dict(mode=3, backend="eager"))
WATCHED = dict(worker_cls="tests.engines.watched.Worker")


def assert_kernels_ran(log, layers=2, steps=NEW_TOKENS):
    """Every layer at every step. The log line alone would also be printed if the layers were bypassed."""
    assert f"moe plugin: {layers}/{layers} layers on triton" in log
    assert (calls := log.count(CALL)) >= layers * steps, f"{calls} calls reached our kernels"


def share_the_c_kernels():
    """Let every engine keep them in one folder. Each test has its own cache, and would build them again."""
    cache = os.environ.get("VLLM_MOE_PLUGIN_CACHE")
    if cache and not (Path(cache) / "cpu").exists():
        C_KERNELS.mkdir(parents=True, exist_ok=True)
        Path(cache).mkdir(parents=True, exist_ok=True)
        (Path(cache) / "cpu").symlink_to(C_KERNELS)


@contextlib.contextmanager
def child(command, log, backend):
    """Ranks are its descendants, so the whole process group goes when the test ends."""
    share_the_c_kernels()
    environment = os.environ | {"VLLM_MOE_PLUGIN_BACKEND": backend, "PYTHONPATH": str(ROOT)}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def generate(scratch, *jobs, backend="triton", time_limit=TIME_LIMIT):
    """For each job, a dict of `LLM` arguments: what tests.engines.generate found. Then the log."""
    answer, log = scratch / "answer.json", scratch / "engine.log"
    jobs = json.dumps([SMALL | WATCHED | job for job in jobs], default=str)
    with child([sys.executable, "-m", "tests.engines.generate", jobs, answer], log, backend) as process:
        assert process.wait(time_limit) == 0, log.read_text()[-6000:]
    return *json.loads(answer.read_text()), log.read_text()


@contextlib.contextmanager
def server(command, log, backend="auto"):
    """Gives a function from a path, and a body to post, to the reply's text."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def ask(path, body=None):
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=1800
        ) as reply:
            return reply.read().decode()

    deadline = time.monotonic() + TIME_LIMIT
    with child([*command, "--host", "127.0.0.1", "--port", str(port)], log, backend) as process:
        while True:
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            with contextlib.suppress(OSError):
                ask("/health")
                break
            time.sleep(0.5)
        yield ask


def vllm_serve(log, model, *flags, backend="auto", options=SMALL | WATCHED):
    given = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    return server(
        [Path(sys.executable).with_name("vllm"), "serve", model, *given, *flags], log, backend=backend
    )


def completed(ask):
    body = dict(prompt=PROMPTS, max_tokens=NEW_TOKENS, temperature=0, return_token_ids=True)
    return [choice["token_ids"] for choice in json.loads(ask("/v1/completions", body))["choices"]]


def served_tokens(scratch, model, *flags, backend="auto"):
    with vllm_serve(log := scratch / "server.log", model, *flags, backend=backend) as ask:
        return completed(ask), log.read_text()
