"""Opening the header of a real vocabulary, beside the `gguf` library's reader.

python -m tests.benchmarks.gguf_header, after `ci/llama-cpp source`.
"""

import functools
import timeit

import gguf

from tests import llama_cpp
from vllm_moe_plugin.integrations.gguf.file import opened

if __name__ == "__main__":
    path = llama_cpp.source("models/ggml-vocab-qwen2.gguf")  # 151,936 tokens
    for name, read in (("the plugin", opened), ("the gguf library", gguf.GGUFReader)):
        print(f"{name}: {min(timeit.repeat(functools.partial(read, path), number=1, repeat=3)):.3f} s")
