"""The C kernels, in each instruction set that this CPU has, beside the `gguf` library and the reference."""

import ctypes
import random
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from tests.ops import test_cpu_step
from tests.ops.cpu_kernels import (
    FORMATS,
    INSTRUCTIONS_HERE,
    apart,
    built_for,
    decoded_by_gguf,
    in_a_new_process,
    multiple_for,
    projected,
    random_layer,
    random_table,
    with_outliers,
)
from tests.samples import ACTIVATIONS, assert_close, assert_matches_reference, sample
from vllm_moe_plugin.ops import Experts, Fp4Weight, Fp8Weight, GgufWeight, IntWeight, formats, run_experts
from vllm_moe_plugin.ops.backends import cpu
from vllm_moe_plugin.ops.backends.cpu import library
from vllm_moe_plugin.ops.backends.linear import PackedMatrix
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.checks import DTYPES
from vllm_moe_plugin.ops.formats import KINDS, GgufPair
from vllm_moe_plugin.ops.formats.fp8 import E8M0, FN, FNUZ
from vllm_moe_plugin.ops.formats.gguf import GGML_TYPES
from vllm_moe_plugin.ops.formats.integer import LoadedIntWeight
from vllm_moe_plugin.ops.measure.compare import row_error

pytestmark = pytest.mark.xdist_group("cpu")


@pytest.fixture(params=INSTRUCTIONS_HERE)
def in_c(request, monkeypatch):
    """Runs a test on each build, where nothing may fall to torch. Gives a function that sets the threads."""
    kernels = built_for(request.param)
    monkeypatch.setattr(library, "load", lambda: kernels)
    monkeypatch.setattr(library, "cores", lambda: 3)
    monkeypatch.setattr(cpu.TorchBackend, "prepare", None)
    monkeypatch.setattr(cpu.TorchBackend, "prepare_projection", None)
    return lambda threads: monkeypatch.setattr(torch, "get_num_threads", lambda: threads)


@pytest.mark.parametrize("format", FORMATS)
def test_random_layers_on_any_number_of_threads(format, in_c):
    for seed in range(8):
        layer = random_layer(format, seed)
        in_c(1)
        first = assert_matches_reference("cpu", *layer)
        in_c(2 + seed // 4)
        assert torch.equal(run_experts(*layer, "cpu"), first)


@pytest.mark.parametrize("name", GGML_TYPES)
def test_each_weight_is_the_gguf_librarys(name, in_c):
    """The product with an identity matrix is the table itself. One token at a time takes another path."""
    table = random_table(name, 1, 150, 512)
    expected = decoded_by_gguf(table)[0].T
    identity = torch.eye(512)
    one_by_one = torch.cat([projected(table, row[None]) for row in identity[:256]])
    torch.testing.assert_close(projected(table, identity), expected, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(one_by_one, expected[:256], rtol=1e-6, atol=1e-7)


def check_random_projection(name, seed):
    draw = random.Random(f"{name} {seed}")
    step = multiple_for(name)
    rows = draw.randint(5, 90)
    columns = step * draw.randint(1, 800 // step)
    table = random_table(name, 3, rows, columns, seed)
    tokens = draw.choice([1, 2, 5, 19, 140])
    x = with_outliers(torch.randn(tokens, columns, dtype=draw.choice(list(DTYPES.values()))), draw)
    bias = torch.randn(3, rows)
    chosen = torch.randint(3, (tokens, 2))
    expected = torch.einsum("tk,enk->ten", x.double(), decoded_by_gguf(table).double()) + bias
    actual = projected(table.with_tables(apart) if seed % 2 else table, x, chosen, bias)
    assert_close(actual, expected[torch.arange(tokens)[:, None], chosen].flatten(0, 1))


@pytest.mark.parametrize("name", GGML_TYPES)
def test_random_projections_beside_the_gguf_library(name, in_c):
    for seed in range(9):
        in_c(1 + seed % 3)
        check_random_projection(name, seed)


def test_a_dense_matrix_of_a_gguf_file(in_c):
    table = random_table("Q6_K", 1, 77, 512)
    matrix = PackedMatrix(table.data[0], "Q6_K", BACKENDS["cpu"], torch.bfloat16)
    for tokens in (1, 3, 1, 70):
        x = torch.randn(tokens, 512).bfloat16()
        assert_close(matrix(x), x.float() @ decoded_by_gguf(table)[0].T)


@pytest.mark.parametrize("alternating", [False, True])
@pytest.mark.parametrize(("gate", "up"), [("Q6_K", "IQ1_M"), ("MXFP4", "Q4_K"), ("F16", "Q8_0")])
def test_gate_and_up_in_different_types(gate, up, alternating, in_c):
    halves = [random_table(name, 3, 37, 256) for name in (gate, up)]
    plain = torch.stack([decoded_by_gguf(half) for half in halves], 2 if alternating else 1).flatten(1, 2)
    pair = GgufPair.of(*halves, alternating)
    x, twin, *choice = sample(9, 3, 256, 37, dtype="fp32", biased=True, interleaved=alternating)
    twin = replace(twin, gate_up=plain)
    actual = run_experts(x, replace(twin, gate_up=pair), *choice, "cpu")
    assert_close(actual, run_experts(x, twin, *choice, "reference"))
    assert_close(projected(pair, x, bias=twin.gate_up_bias), x @ plain[0].T + twin.gate_up_bias[0])


@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_every_activation(options, size, in_c):
    x, *rest = sample(2, 4, 40, 50, dtype="fp32", **options)
    assert_matches_reference("cpu", x * size, *rest)


def stored_otherwise(rows, columns):
    """Yield the ways that vLLM's loaders leave a table, beside those that are sampled."""
    codes = torch.randint(256, (3, rows, columns), dtype=torch.uint8)
    scale = torch.rand(3, rows, 2) / 99
    nibbles = codes[:, :, : columns // 2]
    words = codes[:, : rows // 8, :8].clone().view(torch.int32)
    yield IntWeight(nibbles, scale.half())
    yield IntWeight(codes, scale.mT.contiguous().mT, bits=8)
    yield IntWeight(codes.mT.contiguous().mT, scale, bits=8)
    yield LoadedIntWeight(codes.view(torch.int8), scale[:, :, :1], bits=8)
    yield LoadedIntWeight(nibbles, scale, codes[:, : rows // 2, :2])
    yield LoadedIntWeight(nibbles, scale, words)
    yield LoadedIntWeight(codes, scale, words.repeat(1, 2, 1), bits=8)
    yield Fp8Weight(torch.randn(codes.shape).to(FNUZ), scale[:, 0, 0])
    fine = (scale * 99).repeat(1, 1, columns // 16)[:, :, : columns // 16].to(FN)
    yield Fp4Weight(nibbles, fine, scale[:, 0])
    yield Fp4Weight(nibbles, fine)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("size", [64, 96, 48, 576], ids=lambda size: f"groups of {size // 2}")
def test_side_tensors_as_loaders_leave_them(dtype, size, in_c):
    x, _, *choice = sample(9, 3, size, size, dtype=dtype)
    for up, down in zip(stored_otherwise(2 * size, size), stored_otherwise(size, size), strict=True):
        assert_matches_reference("cpu", x, Experts(up, down), *choice)


@pytest.mark.parametrize("format", ["int4", "int4_group32", "mxfp4", "nvfp4", "MXFP4", "Q4_K"])
@pytest.mark.parametrize("tokens", [1, 2, 3, 9])
def test_tokens_rounded_to_integers_lose_less_than_a_float16_does(format, tokens, in_c):
    hidden = {"Q4_K": 512, "int4": 384}.get(format, 320)
    x, experts, *choice = sample(tokens, 2, hidden, 256, dtype="fp16", format=format)
    x[:, 32:64] = 0
    x[:, :32] /= 30
    x[:, 5] = 30
    exact = run_experts(x.float(), experts, *choice, "reference")
    actual = run_experts(x, experts, *choice, "cpu")
    rounding = row_error(exact.half(), exact)
    assert row_error(actual, exact) ** 2 - rounding**2 < rounding**2  # the two errors add as squares
    for not_finite in (torch.inf, torch.nan):
        x[0, 70] = not_finite
        assert run_experts(x, experts, *choice, "cpu").isfinite().any(1).tolist() == [0] + [1] * (tokens - 1)


def with_a_column_of_zeros(format, column):
    """Give a table of those random rows whose weight in that column is zero."""
    pool = random_table(format, 1, 8000, 256)
    rows = (pool.decode(0, torch.float32)[:, column] == 0).nonzero().flatten()[:20]
    assert len(rows) >= 4
    return pool.with_tables(lambda each: each[:, rows] if each.dim() > 1 else each)


@pytest.mark.parametrize(
    "format",
    ["mxfp4", "nvfp4", "int4", "int8", "MXFP4", "Q4_0", "Q5_0", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q6_K"],
)
def test_an_outlier_that_meets_weights_of_zero_leaves_the_rest_whole(format, in_c):
    table = with_a_column_of_zeros(format, 7)
    weights = table.decode(0, torch.float32).double()
    outliers = {
        torch.bfloat16: (1e3, 1e5, 1e20),
        torch.float16: (100, 6e4),
        torch.float32: (100, 123456.7, 1e9),
    }
    for dtype, sizes in outliers.items():
        x = torch.randn(len(sizes), 256, dtype=dtype)
        x[:, 7] = torch.tensor(sizes)
        assert_close(projected(table, x), x.double() @ weights.T)
        assert_close(projected(table, x[-1:]), x[-1:].double() @ weights.T)


@pytest.mark.parametrize("where", ["one channel", "every group", "between the matrices"])
def test_such_outliers_in_a_whole_layer(where, in_c):
    x, experts, *choice = sample(5, 4, 256, 256, format="mxfp4", biased=True)
    if where == "between the matrices":
        experts.gate_up_bias[:, [6, 256 + 6]] = 300
        experts.down.data[:, :, 3] = 0
    else:
        step = 256 if where == "one channel" else 16
        x[:, 6::step] = 1e5
        experts.gate_up.data[:, :, 3 :: step // 2] = 0
    assert_matches_reference("cpu", x, experts, *choice)


@pytest.mark.parametrize("format", ["Q4_0", "Q4_1", "Q5_1", "Q8_0", "int8", "Q2_K", "Q6_K"])
def test_the_largest_codes_and_tokens_do_not_overflow(format, in_c):
    table = random_table(format, 1, 16, 256)
    codes = table.data
    if format in GGML_TYPES:
        block = GGML_TYPES[format].block
        fields = block.split(table.data.view(-1, block.size))
        fields.high_bits.fill_(255)
        codes = fields.codes
    codes.fill_(127 if format == "Q8_0" else 255)
    x = torch.tensor([[1.0], [-1.0]]).repeat(3, 256)  # every integer of a token is then the largest
    expected = x.double() @ table.decode(0, torch.float32).double().T
    assert_close(projected(table, x.repeat(2, 1)), expected.repeat(2, 1))
    assert_close(torch.cat([projected(table, row[None]) for row in x]), expected)


@pytest.mark.parametrize("tokens", [1, 2, 5])
@pytest.mark.parametrize("format", ["fp8", "fp8_block32"])
@pytest.mark.parametrize("encoding", [FN, FNUZ], ids=str)
def test_every_fp8_code_nan_among_them(tokens, format, encoding, in_c):
    data = torch.zeros(1, 256, 72, dtype=torch.uint8)
    data[0, torch.arange(256), torch.arange(256) % 72] = torch.arange(256, dtype=torch.uint8)
    table = replace(random_table(format, 1, 256, 72), data=data.view(encoding))
    x = torch.randn(tokens, 72)
    expected = x @ table.decode(0, torch.float32).T
    assert expected.isnan().any()
    torch.testing.assert_close(projected(table, x), expected, rtol=1e-5, atol=0, equal_nan=True)


def test_a_scale_that_is_nan_spoils_its_rows_and_no_others(in_c):
    mx = random_table("mxfp4", 1, 64, 64)
    mx.scale[0, 33, 0] = 255
    nvfp4 = random_table("nvfp4_fine", 1, 64, 48)
    nvfp4.scale.view(torch.uint8)[0, 33, 0] = 0x7F
    blocks = random_table("fp8_block32", 1, 64, 64)
    blocks = replace(blocks, scale=torch.tensor([[[127, 127], [127, 255]]], dtype=torch.uint8).view(E8M0))
    for table in (mx, nvfp4, blocks):
        x = torch.randn(1, table.shape[2])
        expected = x @ table.decode(0, torch.float32).T
        assert expected.isnan().any()
        assert torch.equal(projected(table, x).isnan(), expected.isnan())


def test_a_block_of_zeros_is_zero_under_any_scale(in_c):
    x, experts, *choice = sample(3, 2, 64, 64, format="mxfp4")
    for matrix in experts.matrices:
        matrix.data[..., :16] = 0
        matrix.scale[..., 0] = 254
    assert_matches_reference("cpu", x, experts, *choice)


def test_a_long_batch_runs_in_pieces_and_a_nan_stays_in_its_row(in_c, monkeypatch):
    monkeypatch.setattr(cpu, "PIECE_SLOTS", 10)
    x, *rest = sample(12, format="mxfp4", limit=1.0)
    clean = assert_matches_reference("cpu", x, *rest)
    x[3, 7] = torch.nan
    out = run_experts(x, *rest, "cpu")
    assert out[3].isnan().all() and torch.equal(out[4:], clean[4:])


def test_a_subclass_with_a_layout_of_its_own_is_decoded_by_torch(log):
    @dataclass(frozen=True, eq=False)
    class Inverted(GgufWeight):
        @classmethod
        def formats(cls):
            return []

        @property
        def format(self):
            return replace(super().format, name="inverted")

        def decode(self, experts, dtype):
            return GgufWeight(~self.data, self.ggml_type).decode(experts, dtype)

    del KINDS["Inverted"]
    library.say_once.cache_clear()
    x, experts, *choice = sample(3, 4, 64, 32, format="Q4_0")
    inverted = replace(experts, down=Inverted(~experts.down.data, "Q4_0"))
    assert_close(run_experts(x, inverted, *choice, "cpu"), run_experts(x, experts, *choice, "reference"))
    assert log == ["moe plugin: the CPU kernels do not read inverted, so torch decodes those experts, slowly"]


@pytest.mark.parametrize("format", sorted(formats.FORMATS.keys() - FORMATS))
def test_a_format_that_the_kernels_do_not_know_is_decoded_by_torch(format, log):
    """ExLlama's order, for one, is a subclass of the integers that they do read."""
    library.say_once.cache_clear()
    x, experts, *choice = sample(3, 4, 256, 256, format=format)
    assert_matches_reference("cpu", x, experts, *choice)
    assert log == [
        f"moe plugin: the CPU kernels do not read {format}, so torch decodes those experts, slowly"
    ]
    assert_close(projected(experts.down, x), x.float() @ experts.down.decode(0, torch.float32).T)


def sanitised(path):
    """Run the random cases, in a process that has the sanitiser's runtime."""
    kernels = ctypes.CDLL(path)
    library.load = lambda: kernels
    library.cores = lambda: 3
    for seed in range(6):
        torch.get_num_threads = lambda seed=seed: 1 + seed % 3
        for format in FORMATS:
            assert_matches_reference("cpu", *random_layer(format, seed))
        for name in GGML_TYPES:
            check_random_projection(name, seed)
    for size in (48, 64, 96):
        x, _, *choice = sample(9, 3, size, size)
        for up, down in zip(stored_otherwise(2 * size, size), stored_otherwise(size, size), strict=True):
            assert_matches_reference("cpu", x, Experts(up, down), *choice)
    for check in test_cpu_step.CHECKS:
        test_cpu_step.check_random_cases(check)


@pytest.mark.slow
@pytest.mark.parametrize("instructions", INSTRUCTIONS_HERE)
@pytest.mark.parametrize(
    ("sanitiser", "runtime"), [("address,undefined", "libasan.so"), ("thread", "libtsan.so")]
)
def test_clean_under_the_sanitisers(sanitiser, runtime, instructions, tmp_path):
    """They cannot see into libgomp, so its one entry point is replaced by plain threads."""
    flags = [f"-fsanitize={sanitiser}", "-DMOST_KEPT_BYTES=0", "-g1", "-shared", "-fPIC", "-Wl,-Bsymbolic"]
    threads = Path(__file__).with_name("threads.c")
    built = tmp_path / "built.so"
    subprocess.check_call([*library.compiler_command(instructions), threads, *flags, "-o", built])
    found = subprocess.check_output(["cc", f"-print-file-name={runtime}"], text=True).strip()
    preloaded = f"{found} libstdc++.so.6"  # it must see that library from the start, for torch's exceptions
    code = f"from tests.ops.test_cpu import sanitised; sanitised('{built}')"
    said = in_a_new_process(code, LD_PRELOAD=preloaded, ASAN_OPTIONS="detect_leaks=0")
    assert "Sanitizer" not in said and "runtime error" not in said, said[-4000:]
