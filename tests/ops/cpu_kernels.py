"""What the tests of the C kernels share: both builds, and random tables with awkward sizes and strides."""

import functools
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import gguf
import torch

from tests.samples import ACTIVATIONS, sample
from vllm_moe_plugin.ops.backends.cpu import library, tables
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.formats import as_weight, format_named
from vllm_moe_plugin.ops.formats.fp8 import FN
from vllm_moe_plugin.ops.measure.samples import Sampler

FORMATS = list(tables.LAYOUTS)
INSTRUCTIONS_HERE = ["AVX2", "AVX512"] if library.instructions() == "AVX512" else ["AVX2"]
# What the sizes of a sample must be multiples of, where its format's block does not say.
MULTIPLES = {"int4": 128, "int8": 128, "int4_fine": 8, "int8_fine": 8, "nvfp4_fine": 16}


@functools.cache
def built_for(instructions, load=library.load.__wrapped__):
    with mock.patch.object(library, "instructions", lambda: instructions):
        return load()


def multiple_for(format):
    return 32 if format_named(format).shuffled else MULTIPLES.get(format, format_named(format).block_values)


def apart(table):
    """Copy a table, with a gap after each row and each expert. The gaps are NaN in any float."""
    if table.dim() < 3:
        return table
    wider = table.new_empty(len(table), table.shape[1] + 1, table.shape[2] + 4)
    wider.view(torch.uint8).fill_(0xFF)
    return wider[:, :-1, :-4].copy_(table)


def with_outliers(x, draw):
    """Raise some channels, and store the tokens by columns."""
    x[:, :: draw.randint(20, 60)] *= 8 if x.dtype == torch.float16 else 100
    return x.T.contiguous().T


def random_layer(format, seed):
    """Draw the arguments of `run_experts`."""
    draw = random.Random(f"{format} {seed}")
    step = multiple_for(format)
    hidden, width = (step * draw.randint(1, max(2, 300 // step)) for _ in range(2))
    plain_name = format_named(format).plain_name
    dtype = plain_name if plain_name in DTYPES else draw.choice(list(DTYPES))
    options = dict(draw.choice(ACTIVATIONS), biased=draw.random() < 0.5, weight_on_input=draw.random() < 0.3)
    if draw.random() < 0.3:
        options["expert_map"] = torch.tensor([2, -1, 0, 1])
    x, experts, *choice = sample(draw.choice([4, 7, 23]), 3, hidden, width, 2, dtype, format, seed, **options)
    if seed % 2 and not format_named(format).shuffled:
        up, down = (each.with_tables(apart) for each in experts.matrices)
        experts = replace(experts, gate_up=up, down=down)
    return with_outliers(x, draw), experts, *choice


def random_table(format, experts, rows, columns, seed=0):
    found = format_named(format)
    return as_weight(found.kind.sample(found, (experts, rows, columns), Sampler("cpu", seed), FN), "table")


def decoded_by_gguf(table):
    kind = gguf.GGMLQuantizationType[table.ggml_type]
    return torch.tensor(gguf.dequantize(table.data.contiguous().numpy(), kind))


def projected(table, x, rows=None, bias=None):
    """Multiply on the `cpu` back end, by the table's first matrix unless `rows` name others."""
    rows = torch.zeros(len(x), 1, dtype=torch.int32) if rows is None else rows
    return BACKENDS["cpu"].prepare_projection(table, bias, x.dtype, None)(x, rows)


def in_a_new_process(code, **environment):
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr
