"""The C kernels beside the reference, whose decoders other tests hold to each format's own library."""

import ctypes
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
import torch

from tests.samples import ACTIVATIONS, assert_close, assert_matches_reference, sample
from vllm_moe_plugin.ops import Experts, Fp4Weight, Fp8Weight, GgufWeight, IntWeight, run_experts
from vllm_moe_plugin.ops.backends import cpu
from vllm_moe_plugin.ops.backends.cpu import library, structs
from vllm_moe_plugin.ops.formats.fp8 import FNUZ
from vllm_moe_plugin.ops.formats.integer import LoadedIntWeight
from vllm_moe_plugin.ops.measure.compare import row_error

GGML = structs.FORMATS[structs.FORMATS.index("Q4_0") :]
ANY_SIZE = ["bf16", "fp16", "fp32", "fp8", "fp8_block32", "fp8_block128", "BF16", "F16"]
FORMATS = [*ANY_SIZE, "int4", "int4_group32", "int8", "int8_group32", "mxfp4", "nvfp4", "nvfp4_fine", *GGML]
HERE = list(library.INSTRUCTIONS)[: 1 + (torch.backends.cpu.get_cpu_capability() == "AVX512")]
pytestmark = pytest.mark.xdist_group("cpu")


@pytest.fixture(scope="module", params=HERE)
def kernels(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: request.param)
        built = library.load.__wrapped__()
    return built


@pytest.fixture
def in_c(kernels, monkeypatch):
    """Gives a function that sets the threads. Nothing may fall to torch."""
    monkeypatch.setattr(library, "load", lambda: kernels)
    monkeypatch.setattr(library, "cores", lambda: 3)
    monkeypatch.setattr(cpu.TorchBackend, "prepare", lambda *_: None)
    return lambda threads: monkeypatch.setattr(torch, "get_num_threads", lambda: threads)


def apart(table):
    """With a gap after each row, and each expert."""
    if table.dim() < 3:
        return table
    wider = table.new_zeros(len(table), table.shape[1] + 1, table.shape[2] + 4)
    return wider[:, :-1, :-4].copy_(table)


def random_layer(format, seed):
    draw = random.Random(f"{format} {seed}")
    step = 1 if format in ANY_SIZE else 256 if format.endswith(("_K", "_XS")) else 32
    step = {"int4": 128, "int8": 128, "nvfp4_fine": 16}.get(format, step)
    hidden, width = (step * draw.randint(1, max(2, 200 // step)) for _ in range(2))
    dtype = format if format in ANY_SIZE[:3] else draw.choice(ANY_SIZE[:3])
    options = dict(draw.choice(ACTIVATIONS), biased=draw.random() < 0.5, weight_on_input=draw.random() < 0.3)
    if draw.random() < 0.3:
        options["expert_map"] = torch.tensor([2, -1, 0, 1])
    x, experts, *choice = sample(draw.choice([4, 7, 23]), 3, hidden, width, 2, dtype, format, seed, **options)
    up, down = (each.with_tables(apart) for each in experts.matrices)
    x[:, :: draw.randint(20, 60)] *= 8 if dtype == "fp16" else 100
    return x.T.contiguous().T, replace(experts, gate_up=up, down=down), *choice


@pytest.mark.parametrize("format", FORMATS)
def test_random_layers_on_any_number_of_threads(format, in_c):
    for seed in range(8):
        layer = random_layer(format, seed)
        in_c(1)
        first = assert_matches_reference("cpu", *layer)
        in_c(2 + seed % 2)
        assert torch.equal(run_experts(*layer, "cpu"), first)


@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("size", [1e-3, 1, 300])
def test_every_activation(options, size, in_c):
    x, *rest = sample(2, 4, 40, 50, dtype="fp32", **options)
    assert_matches_reference("cpu", x * size, *rest)


@pytest.mark.parametrize("format", GGML)
def test_ggml_types_beside_the_gguf_library(format, in_c):
    x, experts, *choice = sample(5, 4, 256, 256, dtype="fp32", format=format)
    kind = gguf.GGMLQuantizationType[format]
    plain = [torch.from_numpy(gguf.quants.dequantize(each.data.numpy(), kind)) for each in experts.matrices]
    assert isinstance(experts.down, GgufWeight)
    assert_close(
        run_experts(x, experts, *choice, "cpu"), run_experts(x, Experts(*plain), *choice, "reference")
    )


def stored_otherwise(rows, columns):
    """The ways that vLLM's loaders leave a table, beside those that are sampled."""
    codes, scale = torch.randint(256, (3, rows, columns), dtype=torch.uint8), torch.rand(3, rows, 2) / 99
    nibbles, words = codes[:, :, : columns // 2], codes[:, : rows // 8, :8].clone().view(torch.int32)
    yield IntWeight(nibbles, scale.half())
    yield IntWeight(codes, scale.mT.contiguous().mT, bits=8)
    yield LoadedIntWeight(codes.view(torch.int8), scale[:, :, :1], bits=8)
    yield LoadedIntWeight(nibbles, scale, codes[:, : rows // 2, :2])
    yield LoadedIntWeight(nibbles, scale, words)
    yield LoadedIntWeight(codes, scale, words.repeat(1, 2, 1), bits=8)
    yield Fp8Weight(torch.randn(codes.shape).to(FNUZ), scale[:, 0, 0])
    fine = (scale * 99).repeat(1, 1, columns // 32).to(torch.float8_e4m3fn)
    yield Fp4Weight(nibbles, fine, scale[:, 0])
    yield Fp4Weight(nibbles, fine)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_side_tensors_as_loaders_leave_them(dtype, in_c):
    x, _, *choice = sample(9, 3, 64, 64, dtype=dtype)
    for up, down in zip(stored_otherwise(128, 64), stored_otherwise(64, 64), strict=True):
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
    actual, rounding = run_experts(x, experts, *choice, "cpu"), row_error(exact.half(), exact)
    assert row_error(actual, exact) ** 2 - rounding**2 < rounding**2  # the two errors add as squares
    for not_finite in (torch.inf, torch.nan):
        x[0, 70] = not_finite
        assert run_experts(x, experts, *choice, "cpu").isfinite().any(1).tolist() == [0] + [1] * (tokens - 1)


def test_a_long_batch_runs_in_pieces_and_a_nan_stays_in_its_row(in_c, monkeypatch):
    monkeypatch.setattr(cpu, "PIECE_SLOTS", 10)
    x, *rest = sample(12, format="mxfp4", limit=1.0)
    clean = assert_matches_reference("cpu", x, *rest)
    x[3, 7] = torch.nan
    out = run_experts(x, *rest, "cpu")
    assert out[3].isnan().all() and torch.equal(out[4:], clean[4:])


def test_a_format_with_no_kernel_is_decoded_by_torch(log):
    library.say_once.cache_clear()
    assert_matches_reference("cpu", *sample(3, 4, 256, 256, format="IQ2_XS"))
    assert log == ["moe plugin: the CPU kernels do not read IQ2_XS, so torch decodes those experts, slowly"]


def in_a_new_process(code, **environment):
    root, command = Path(__file__).parents[2], [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=root, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("lacking", "reason"),
    [(dict(CC="no-such-cc"), "no-such-cc"), (dict(ATEN_CPU_CAPABILITY="default"), "AVX2")],
)
def test_with_no_compiler_or_no_avx2_torch_serves(lacking, reason):
    said = in_a_new_process(
        "from tests.samples import *; assert_matches_reference('auto', *sample())", **lacking
    )
    assert reason in said and "the slower torch back end serves" in said


def test_threads_respect_affinity():
    code = (
        f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import {library.__name__} as it"
    )
    assert in_a_new_process(f"{code}; print('cores', it.cores())").startswith("cores 1\n")


def sanitised(path):
    """In a process that has the sanitiser's runtime."""
    library.load, library.cores = lambda: built, lambda: 3
    built, torch.get_num_threads = ctypes.CDLL(path), lambda: 3
    for format in FORMATS:
        for seed in range(3):
            x, experts, *choice = random_layer(format, seed)
            exact = (each.with_tables(torch.Tensor.contiguous) for each in experts.matrices)
            assert_matches_reference(
                "cpu", x, replace(experts, gate_up=next(exact), down=next(exact)), *choice
            )


@pytest.mark.slow
@pytest.mark.parametrize("instructions", HERE)
@pytest.mark.parametrize(("sanitiser", "runtime"), [("address", "libasan.so"), ("thread", "libtsan.so")])
def test_clean_under_the_sanitisers(sanitiser, runtime, instructions, tmp_path):
    """They cannot see into libgomp, so its one entry point is replaced by plain threads."""
    flags = f"-fsanitize={sanitiser}", "-g", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", tmp_path / "built.so"
    subprocess.check_call(
        [*library.compiler_command(instructions), Path(__file__).with_name("threads.c"), *flags]
    )
    found = subprocess.check_output(["cc", f"-print-file-name={runtime}"], text=True).strip()
    preloaded = f"{found} libstdc++.so.6"  # it must see that library from the start, for torch's exceptions
    code = f"from tests.ops.test_cpu import sanitised; sanitised('{tmp_path}/built.so')"
    said = in_a_new_process(code, LD_PRELOAD=preloaded, ASAN_OPTIONS="detect_leaks=0")
    assert "Sanitizer" not in said
