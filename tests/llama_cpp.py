"""llama.cpp as the judge. Its tools must be on PATH; conda-forge has them."""

import ctypes
import json
import shutil
import subprocess
from pathlib import Path

import gguf
import torch


def tool(name):
    path = shutil.which(name)
    assert path, f"put llama.cpp's {name} on PATH; conda-forge has it"
    return Path(path)


def run(name, *arguments):
    done = subprocess.run(
        [tool(name), *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def quantised_by_ggml(table, name):
    library = ctypes.CDLL(str(tool("llama-quantize").resolve().parents[1] / "lib" / "libggml-base.so"))
    kind, (*leading, columns) = gguf.GGMLQuantizationType[name], table.shape
    table, importance = table.float().contiguous(), torch.ones(columns)
    blocks = torch.empty(gguf.quant_shape_to_byte_shape(table.shape, kind), dtype=torch.uint8)
    source, target, weights = (ctypes.c_void_p(each.data_ptr()) for each in (table, blocks, importance))
    sizes = map(ctypes.c_int64, (0, torch.Size(leading).numel(), columns))
    library.ggml_quantize_chunk(int(kind), source, target, *sizes, weights)
    return blocks


def greedy_tokens(path, prompts, count, scratch):
    from tests.engines.engine import server

    command = [
        tool("llama-server"),
        "-m",
        path,
        "--no-webui",
        "-c",
        "512",
        "-np",
        "1",
        "-t",
        "1",
        "-fa",
        "off",
    ]
    with server([*command, "-ctk", "f32", "-ctv", "f32"], scratch / "llama.log") as ask:
        asked = dict(n_predict=count, temperature=0, return_tokens=True, cache_prompt=False)
        return [json.loads(ask("/completion", dict(asked, prompt=each)))["tokens"] for each in prompts]
