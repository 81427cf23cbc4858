"""The pinned llama.cpp as the judge. `ci/llama-cpp` builds it, and `ci/llama-cpp source` only unpacks it."""

import contextlib
import ctypes
import json
import subprocess
from pathlib import Path

import gguf
import torch

ROOT = Path(__file__).parents[1] / ".llama-cpp"
BUILT = ROOT / "build/bin"
EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32")


def source(name):
    path = ROOT / "source" / name
    assert path.exists(), f"{path} is missing; run `ci/llama-cpp source`"
    return path


def tool(name):
    assert (BUILT / name).exists(), f"{BUILT / name} is missing; run `ci/llama-cpp`"
    return BUILT / name


def run(name, *arguments):
    done = subprocess.run(
        [tool(name), *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def quantised_by_ggml(table, name):
    library = ctypes.CDLL(str(tool("libggml-base.so")))
    kind = gguf.GGMLQuantizationType[name]
    *leading, columns = table.shape
    table = table.float().contiguous()
    importance = torch.ones(columns)
    blocks = torch.empty(gguf.quant_shape_to_byte_shape(table.shape, kind), dtype=torch.uint8)
    values, target, weights = (ctypes.c_void_p(each.data_ptr()) for each in (table, blocks, importance))
    sizes = map(ctypes.c_int64, (0, torch.Size(leading).numel(), columns))
    library.ggml_quantize_chunk(int(kind), values, target, *sizes, weights)
    return blocks


@contextlib.contextmanager
def completing(path, scratch, *flags):
    """Give a function from a prompt's ids, and the request's options, to llama-server's greedy reply."""
    from tests.engines.engine import server

    command = [tool("llama-server"), "-m", path, "--no-webui", "-c", "512", "-np", "1", "-t", "1", *EXACT]
    with server([*command, *flags], scratch / "llama.log") as ask:

        def complete(prompt, **options):
            asked = dict(options, prompt=prompt, temperature=0, return_tokens=True, cache_prompt=False)
            return json.loads(ask("/completion", asked))

        yield complete


def greedy_tokens(path, prompts, count, scratch):
    with completing(path, scratch) as complete:
        return [complete(each, n_predict=count)["tokens"] for each in prompts]


def token_ids(path, text, scratch):
    (scratch / "text").write_bytes(text.encode())
    flags = "--ids", "--no-escape", "--log-disable"
    return json.loads(run("llama-tokenize", "-m", path, "-f", scratch / "text", *flags))
