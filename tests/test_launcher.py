"""Every launch through Triton's real AMD driver and launcher, over a HIP library that runs nothing.

The interpreter computes the values beside it, so the real start-up check runs as it would on the card.
"""

import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
from vllm.forward_context import get_forward_context

from ci import binaries
from ci.hip_card import HipCard
from tests.families import build
from tests.real_vllm import load, runners_of, step
from tests.stand_ins.card import rounding_as_hardware
from vllm_moe_plugin.integrations.vllm import startup
from vllm_moe_plugin.ops.backends.triton.launch import Launch
from vllm_moe_plugin.ops.backends.triton.routing import FusedRouter

MOST_TOKENS = 160


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    library = tmp_path_factory.mktemp("hip") / "libamdhip64.so"
    headers = Path(triton.__file__).parent / "backends/amd/include"
    source = Path(__file__).parent / "stand_ins/hip_stub.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    return library


@pytest.fixture
def card(stub, monkeypatch):
    def attached(arch):
        monkeypatch.setenv("TRITON_LIBHIP_PATH", str(stub))
        monkeypatch.setenv("STUB_ARCH", arch)
        return HipCard(interpreted=True).attached()

    with rounding_as_hardware():
        yield attached


def test_nothing_compiles_after_a_first_start_or_a_restart(card, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MOE_PLUGIN_BACKEND", "triton")
    sizes = dict(num_hidden_layers=1, num_experts_per_tok=3, n_routed_experts=8)
    build("deepseek_v3", **sizes).save_pretrained(tmp_path)
    limits = dict(max_num_batched_tokens=MOST_TOKENS, max_num_seqs=4)
    for start in ("first", "again"):
        with card("gfx1100") as gpu, mock.patch.object(startup, "platform_on", lambda *_: gpu.platform):
            model, config = load(tmp_path, dtype="bfloat16", **limits)
            (runner,) = runners_of(model)
            stored = model.moe_plugin.report.seconds is None
            assert runner._moe_plugin.whole and stored == (start == "again")
            assert 5 < len(gpu.compiled) <= 100
            gpu.compiled.clear()
            gpu.interpreted = False
            padding = torch.zeros(MOST_TOKENS + 1, dtype=torch.bool)[1:]
            with step(config):
                for tokens in range(1, MOST_TOKENS + 1):
                    get_forward_context().is_padding = padding if tokens % 3 else None
                    x = torch.randn(tokens, 64).bfloat16()
                    runner(x, x)
            assert gpu.compiled == [] and gpu.launched["gate_and_route"] > 64


def test_the_other_kernels_pass_the_launcher(card):
    with card("gfx942") as gpu:
        wanted = ("a long batch", "a pool", "the mailbox", "bf16, one GEMM")
        checks = [each for each in binaries.all_checks(gpu.platform, []) if each.name in wanted]
        fp8 = binaries.small_record("fp8", gpu.platform, binaries.Shape(4, 32, 32, 2))
        checks.append(
            binaries.Check("fp8", fp8, lambda it: binaries.checks.matches_reference(it, (1, 2, 70)))
        )
        for each in checks:
            outcome = each.outcome(gpu.platform)
            assert outcome == "ok", outcome
        assert len(checks) == 5
        router = FusedRouter(binaries.Routing(2)).launch(torch.randn(1, 8), None)
        too_wide = Launch(router.kernel, router.grid, router.arguments | dict(num_warps=32))
        with pytest.raises(Exception, match="threads"):
            gpu.run([too_wide], torch.device("cpu"))
    assert binaries.KERNELS - gpu.launched.keys() <= {"route_and_schedule"}
