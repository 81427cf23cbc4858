"""Time `run_experts` on a CPU beside ggml's kernels and a plain read of memory, on the same threads.

    ci/llama-cpp
    python -m tests.benchmarks.cpu_speed --seed 1

Each format gets a shape drawn from the seed. ggml runs in its plain layout and, where it has one, in its
repacked layout, and the faster counts. To time the AVX2 kernels on a CPU with AVX-512, set
ATEN_CPU_CAPABILITY=avx2, and give `--ggml` the libraries of a ggml that was built for AVX2 too.

One token is also timed with its weights in the cache. If that is little faster, the core bounds the call,
and not the memory.
"""

import argparse
import ctypes
import functools
import json
import math
import random
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import gguf
import torch

from vllm_moe_plugin.ops import Experts, run_experts
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.formats.gguf import GGML_TYPES
from vllm_moe_plugin.ops.measure.compare import row_error
from vllm_moe_plugin.ops.measure.samples import Sampler, in_format
from vllm_moe_plugin.ops.measure.timing import time_side_by_side
from vllm_moe_plugin.ops.spec import Shape

LLAMA_CPP = Path(__file__).parents[2] / ".llama-cpp"
OTHER_FORMATS = ["bf16", "fp8", "fp8_block128", "int8", "int4", "int4_group32", "mxfp4", "nvfp4"]
THREADS = torch.get_num_threads()
ROUND_BYTES = 256 << 20  # of weights that are read before any is read again, so that no cache holds them
SAMPLED_EXPERTS = 4  # a table repeats these, since drawing them all would take longer than the timing
GGML_TOLERANCE = 0.06  # it rounds the tokens to 8 bits


class Call(NamedTuple):
    copy: int  # of the layer
    x: torch.Tensor
    weights: torch.Tensor
    ids: torch.Tensor


def built(name, *flags):
    """Compile the C file of that name beside this one, and load it."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name(f"{name}.c")
        library = f"{folder}/{name}.so"
        options = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.check_call(["cc", *options, source, "-o", library, *flags])
        return ctypes.CDLL(library)


def address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def drawn_shape(seed, format):
    """Draw sizes from the range of today's models with many small experts."""
    draw = random.Random(f"{seed} {format}")
    shape = Shape(
        experts=draw.choice([32, 64, 96, 128]),
        hidden=256 * draw.randint(4, 16),
        width=256 * draw.randint(2, 4),
        top_k=draw.choice([4, 6, 8]),
    )
    return in_format(shape, format)


def copies_of_a_layer(shape, sampler):
    """Make enough copies to hold ROUND_BYTES."""
    few = sampler.experts(replace(shape, experts=SAMPLED_EXPERTS))

    def repeated(table):
        return torch.cat([table] * (shape.experts // SAMPLED_EXPERTS))

    count = math.ceil(ROUND_BYTES / (shape.experts * shape.expert_bytes))
    return [Experts(*(matrix.with_tables(repeated) for matrix in few.matrices)) for _ in range(count)]


def cached_layer(experts):
    """Make a layer whose experts all share the first one's memory, which the cache can hold."""

    def aliased(table):
        return table[:1].expand_as(table)

    return Experts(*(matrix.with_tables(aliased) for matrix in experts.matrices))


def bound(experts, call):
    return functools.partial(run_experts, call.x, experts, call.weights, call.ids, "cpu")


def round_of_calls(shape, copies, tokens, sampler):
    """Draw calls with even routing that read ROUND_BYTES, of which no two share an expert."""
    calls = []
    read_bytes = 0
    for copy in range(copies):
        unused = sampler.normal(shape.experts).argsort()
        while read_bytes < ROUND_BYTES:
            weights, ids = sampler.logits(tokens, shape.experts).softmax(1).topk(shape.top_k)
            distinct, places = ids.unique(return_inverse=True)
            if len(distinct) > len(unused):
                break
            x = sampler.normal(tokens, shape.hidden, dtype=DTYPES[shape.dtype])
            calls.append(Call(copy, x, weights, unused[places].int()))
            unused = unused[len(distinct) :]
            read_bytes += len(distinct) * shape.expert_bytes
    return calls


class PlainRead:
    """This reads the bytes of the experts that a call chooses, and computes nothing."""

    def __init__(self):
        self.library = built("plain_read", "-fopenmp")

    def bound(self, experts, call):
        rows = [table[expert] for expert in call.ids.unique() for table in experts.tensors]
        numbers = [number for row in rows for number in (row.data_ptr(), row.nbytes)]
        spans = (ctypes.c_int64 * len(numbers))(*numbers)
        return functools.partial(self.library.plain_read, spans, len(rows), THREADS)


class Ggml:
    """This runs a layer as llama.cpp does."""

    def __init__(self, libraries):
        self.library = built(
            "ggml_layer",
            f"-I{LLAMA_CPP}/source/ggml/include",
            f"-L{libraries}",
            f"-Wl,--disable-new-dtags,-rpath,{libraries}",
            "-lggml-cpu",
            "-lggml-base",
        )
        for name in ("plain_table", "repacked_table", "new_layer"):
            getattr(self.library, name).restype = ctypes.c_void_p
        self.library.start(THREADS)

    def layouts(self, copies):
        """Give the two tables of each copy, in each layout that ggml has for their type."""
        makers = {"plain": self.library.plain_table, "repacked": self.library.repacked_table}
        found = {}
        for name, make in makers.items():
            tables = [[self._table(make, matrix) for matrix in experts.matrices] for experts in copies]
            if all(tables[0]):
                found[name] = tables
        return found

    @staticmethod
    def _table(make, matrix):
        number = int(gguf.GGMLQuantizationType[matrix.ggml_type])
        return ctypes.c_void_p(make(address(matrix.data), number, *matrix.shape))

    def free(self, layouts):
        for tables in layouts.get("repacked", []):
            for table in tables:
                self.library.free_table(table)

    def bound(self, tables, call):
        """Give a function that runs the call. Its tokens are in fp32, which is ggml's own type for them."""
        layer = ctypes.c_void_p(self.library.new_layer(*tables, call.ids.shape[1], len(call.x)))
        x = call.x.float()
        out = torch.empty_like(x)
        arguments = [layer, *map(address, (x, call.weights, call.ids, out))]

        def run(keeps_alive=x):
            self.library.compute(*arguments)
            return out

        return run


def measure(format, seed, token_counts, reader, ggml):
    """Yield the microseconds of each contender, for each number of tokens."""
    shape = drawn_shape(seed, format)
    sampler = Sampler("cpu", seed)
    copies = copies_of_a_layer(shape, sampler)
    layouts = ggml.layouts(copies) if format in GGML_TYPES else {}
    for tokens in token_counts if layouts else [1]:
        calls = round_of_calls(shape, len(copies), tokens, sampler)
        if tokens > 64:  # one such call is far longer than a cache's worth of reading
            calls = calls[:2]
        ours = [bound(copies[call.copy], call) for call in calls]
        contenders = {"ours": ours}
        for name, tables in layouts.items():
            contenders[name] = [ggml.bound(tables[call.copy], call) for call in calls]
            assert row_error(contenders[name][0](), ours[0]()) < GGML_TOLERANCE
        if tokens <= 4:
            contenders["read"] = [reader.bound(copies[call.copy], call) for call in calls]
        if tokens == 1:
            cached = cached_layer(copies[0])
            contenders["cached"] = [bound(cached, call) for call in calls]
        samples = 5 if tokens > 64 else 15
        timings = time_side_by_side(list(contenders.values()), torch.device("cpu"), samples)
        times = {name: timing.median_us for name, timing in zip(contenders, timings, strict=True)}
        sizes = [shape.experts, shape.hidden, shape.width, shape.top_k]
        yield dict(format=format, shape=sizes, tokens=tokens, us=times)
    ggml.free(layouts)


def described(result):
    times = result["us"]
    line = (
        f"{result['format']:<13}{result['shape']!s:<22}{result['tokens']:>4} tokens {times['ours']:>9.0f} µs"
    )
    if "plain" in times:
        layout = min(("plain", "repacked"), key=lambda name: times.get(name, math.inf))
        line += f"  {times[layout] / times['ours']:5.2f} times ggml's speed ({layout:<8})"
    if "read" in times:
        line += f"  {times['read'] / times['ours']:5.2f} of a plain read"
    if "cached" in times:
        line += f", or {times['read'] / times['cached']:.2f} from the cache"
    return line


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--formats", nargs="+", default=[*GGML_TYPES, *OTHER_FORMATS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 32, 512])
    parser.add_argument("--ggml", type=Path, default=LLAMA_CPP / "build/bin", help="has ggml's libraries")
    parser.add_argument("--json", action="store_true", help="print the times themselves, a record to a line")
    options = parser.parse_args()

    reader = PlainRead()
    ggml = Ggml(options.ggml.resolve())
    for format in options.formats:
        for result in measure(format, options.seed, options.tokens, reader, ggml):
            print(json.dumps(result) if options.json else described(result), flush=True)


if __name__ == "__main__":
    main()
