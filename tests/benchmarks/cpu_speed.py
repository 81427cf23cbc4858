"""The `cpu` back end beside a plain read of memory, and beside ggml's own kernels, with the same threads.

python -m tests.benchmarks.cpu_speed [FOLDER]. FOLDER has `lib` and `include` of a ggml that was built
for this CPU. ATEN_CPU_CAPABILITY=avx2 times the AVX2 kernels.
"""

import ctypes
import functools
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from rich import print
from rich.table import Table

from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.backends.prepared import BACKENDS, Prepared
from vllm_moe_plugin.ops.measure.compare import row_error
from vllm_moe_plugin.ops.measure.samples import Sampler, in_format
from vllm_moe_plugin.ops.measure.timing import time_side_by_side
from vllm_moe_plugin.ops.spec import Experts, Shape, Work

SHAPE, CPU, THREADS = Shape(128, 2048, 768, 8), torch.device("cpu"), torch.get_num_threads()  # Qwen3-30B-A3B
FORMATS = "bf16", "fp8", "fp8_block128", "int8", "int4", "mxfp4", "nvfp4", "MXFP4", "Q4_K", "Q6_K", "Q8_0"
GGML_TYPES = {"MXFP4": 39, "Q4_K": 12}
CALLS = 16  # each with other experts, so that none is in a cache


def built(name, *flags):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name(f"{name}.c"), f"{folder}/{name}.so"
        subprocess.check_call(
            ["cc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library, *flags]
        )
        return ctypes.CDLL(library)


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def batches(tokens):
    x, order = torch.randn(tokens, SHAPE.hidden).bfloat16(), torch.randperm(SHAPE.experts).int().repeat(4)
    return [(x, torch.rand(ids.shape), ids) for ids in order[: CALLS * tokens * 8].view(CALLS, tokens, 8)]


def reading(experts, read):
    """As many bytes as one token's experts have."""
    size = sum(each.nbytes for each in experts.tensors) * 8 // SHAPE.experts
    pieces = torch.ones(CALLS, size // 4096 * 4096, dtype=torch.uint8)
    return size, [functools.partial(read, address(each), len(each), THREADS) for each in pieces], pieces


def in_ggml(ggml, experts, format, x, weights, ids):
    x, tables = x.float(), [address(each.data) for each in experts.matrices]
    out = torch.empty_like(x)
    sizes = SHAPE.experts, SHAPE.hidden, SHAPE.width, SHAPE.top_k, len(x)
    graph = ggml.layer(GGML_TYPES[format], *tables, *map(address, (x, weights, ids, out)), *sizes)
    return lambda: (ggml.compute(ctypes.c_void_p(graph)), x, out)[2]  # which keeps x alive


def main(ggml_folder=None):
    read, table = (
        built("plain_read", "-fopenmp").plain_read,
        Table("Format", "Tokens", "µs", "Beside", "µs", "Ratio"),
    )
    if ggml_folder:
        search = f"-Wl,--disable-new-dtags,-rpath,{ggml_folder}/lib"  # for what libggml loads, too
        linking = f"-I{ggml_folder}/include", f"-L{ggml_folder}/lib", search
        ggml = built("ggml_layer", *linking, "-lggml", "-lggml-base")
        ggml.layer.restype = ctypes.c_void_p
        ggml.start(THREADS)

    def compare(format, tokens, ours, name, theirs):
        first, second = (each.median_us for each in time_side_by_side([ours, theirs], CPU, samples=15))
        table.add_row(format, str(tokens), f"{first:.0f}", name, f"{second:.0f}", f"{second / first:.2f}")

    for format in FORMATS:
        few = Sampler("cpu").experts(in_format(replace(SHAPE, experts=8), format, None))
        experts = Experts(*(each.with_tables(lambda table: torch.cat([table] * 16)) for each in few.matrices))
        run = Prepared(experts, Plan.of(BACKENDS["cpu"], Work.of(experts, 8, torch.bfloat16), None))
        size, reads, _memory = reading(experts, read)
        compare(
            format, 1, [functools.partial(run, *each) for each in batches(1)], f"read {size >> 20} MiB", reads
        )
        for tokens in (1, 2, 4) if ggml_folder and format in GGML_TYPES else ():
            given = batches(tokens)
            theirs = [in_ggml(ggml, experts, format, *each) for each in given]
            assert row_error(theirs[0](), run(*given[0])) < 0.05  # it rounds the tokens to 8 bits
            compare(format, tokens, [functools.partial(run, *each) for each in given], "ggml", theirs)
    print(table)


if __name__ == "__main__":
    main(*sys.argv[1:])
