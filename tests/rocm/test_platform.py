"""vLLM's real ROCm platform. Each function below a test runs in that target's process."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import vllm
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner import shared_experts
from vllm.v1.worker import workspace

from tests.quantised import FP8_LAYOUTS
from tests.rocm.layers import PLAIN, Card, Layer, mlp, use_aiter
from tests.samples import assert_close, sample
from tests.stand_ins.rocm import CARDS
from vllm_moe_plugin.integrations.vllm.upstream.describe import experts_of
from vllm_moe_plugin.ops import Routing, route, run_experts
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.tools.bench import vllm_layer
from vllm_moe_plugin.tools.bench.random_layer import RandomLayer

pytestmark = pytest.mark.seam
NEWEST = vllm.__version__ >= "0.35"  # older releases do not pad Triton's rows
WITH_AITER = ("gfx942", "gfx950")
# The other tests need only one target, and come last so that its process is still there.
mi300 = pytest.mark.xdist_group("gfx942")
TABLE = [
    pytest.param(target, aiter, layout, marks=pytest.mark.xdist_group(target))
    for target in sorted(CARDS, key="gfx942".__eq__)
    for aiter in [False, True][: 1 + (target in WITH_AITER)]
    for layout in (*PLAIN, *FP8_LAYOUTS)
]


def faster(tokens):
    return 0.5


@pytest.mark.parametrize(("target", "aiter", "layout"), TABLE)
def test_each_layout_is_adopted_in_place_and_equals_the_checkpoint(on_rocm, target, aiter, layout):
    on_rocm(target, adopted_in_place, aiter, layout)


def adopted_in_place(aiter, layout):
    use_aiter(aiter)
    width = 96 if layout in PLAIN else 128  # AITER pads 96, except in vLLM 0.30
    block = Layer(layout, width=width)
    assert block.kernel == ("AITER" if aiter else "TRITON")
    layer = block.adopted(faster if aiter else None)
    assert layer.whole, layer.plan
    up, down = layer.kernels.source.experts().matrices
    assert (up.data.data_ptr(), up.format.shuffled) == (block.layer.w13_weight.data_ptr(), aiter)
    assert down.shape[2] == (128 if aiter and vllm.__version__ >= "0.33" else width)
    for tokens in (1, 70):
        x, logits = block.batch_of(tokens)
        with block.stepping():
            rounds = bool(layer.plan.at(tokens).kernels[0].activation_quant)
            assert_close(block.experts(x, logits), block.expected(x, logits), rounds)


@mi300
def test_aiter_keeps_what_it_wins_and_what_cannot_be_timed(on_rocm):
    on_rocm("gfx942", aiter_keeps)


def aiter_keeps():
    use_aiter(True)
    plan = Layer("bf16").adopted(lambda tokens: 2 if tokens == 24 else 0.5).plan
    assert [bool(plan.at(tokens).kernels) for tokens in (1, 24, 72)] == [True, False, True]
    untimed = Layer("bf16").adopted(required=True).plan
    assert untimed.backend is None and "AITER keeps" in untimed.objection.reason


FUSED = {
    "grouped": dict(use_grouped_topk=True, num_expert_group=2, topk_group=2),
    "biased": dict(e_score_correction_bias=torch.zeros(4), scoring_func="softmax"),
    "gated": {},
}


@mi300
@pytest.mark.parametrize(("router", "ranks"), [("grouped", 1), ("grouped", 2), ("biased", 2), ("gated", 2)])
def test_shared_experts_in_the_table_count_once(on_rocm, router, ranks):
    on_rocm("gfx942", fused_shared_experts, router, ranks)


def fused_shared_experts(router, ranks):
    use_aiter(True, fused=True)
    gates = [
        torch.nn.Linear(256, count, False, dtype=torch.bfloat16).requires_grad_(False) for count in (4, 1)
    ]
    options = FUSED[router] or dict(gate=gates[0], shared_expert_gate=gates[1])
    x, total = torch.randn(5, 256).bfloat16(), 0
    for rank in range(ranks):
        parallel = dict(use_ep=True, ep_size=ranks, ep_rank=rank) if ranks > 1 else None
        block = Layer("bf16", fused=1, parallel=parallel, **options)
        assert block.adopted(faster).whole, block.experts._moe_plugin.plan
        assert len(block.layer.w2_weight) == 4 // ranks + 1
        with block.stepping():
            total = total + block.experts(x, x if router == "gated" else gates[0](x))
    share = gates[1](x).float().sigmoid() if router == "gated" else 1
    assert_close(total, block.expected(x, gates[0](x).float()) + share * mlp(x, *block.stored[4]))


@mi300
def test_a_range_left_to_vllm_survives_its_workspace_lock(on_rocm):
    on_rocm("gfx942", survives_the_lock)


def survives_the_lock():
    use_aiter(False)
    block = Layer("bf16")
    assert not block.adopted(lambda tokens: 2 if tokens <= 64 else 0.5).whole
    kernel = block.layer.quant_method.moe_kernel.fused_experts
    serving = workspace.WorkspaceManager(torch.device("cpu"))
    with (
        block.stepping(),
        mock.patch.object(workspace, "_manager", serving),
        mock.patch.object(kernel, "apply"),
    ):
        block.experts(*block.batch_of(128))  # the profile run
        serving.lock()
        ids = torch.tensor([[0, 1]] * 64, dtype=torch.int32)
        block.layer.forward_modular(x=block.batch_of(64)[0], topk_weights=ids.float(), topk_ids=ids)


@mi300
def test_shared_experts_keep_their_stream_and_are_timed_on_both_sides(on_rocm):
    on_rocm("gfx942", shared_experts_overlap)


def shared_experts_overlap():
    use_aiter(False)
    calls = []

    class Shared(torch.nn.Linear):
        def forward(self, x):
            calls.append(second.called)
            return super().forward(x)

    shared = Shared(256, 256, dtype=torch.bfloat16)
    block = Layer("bf16", shared_experts=shared)
    with (
        mock.patch("torch.cuda.stream") as second,
        mock.patch.object(shared_experts, "current_stream"),
        block.stepping(),
    ):
        block.adopted(faster)
        x, logits = block.batch_of(8)
        calls.clear()
        second.reset_mock()
        out = block.experts(x, logits)
        assert calls == [True]
        for timed in block.timed[:2]:  # ours, and upstream's
            timed()
        assert len(calls) == second.call_count == 3
        assert_close(out, block.expected(x, logits) + shared(x))
        calls.clear()
        second.reset_mock()
        torch.compile(block.experts, backend="eager", fullgraph=True)(x, logits)
        assert calls == [True]  # a graph that held the shared expert would lose the stream


@mi300
def test_padding_rows_choose_no_expert(on_rocm):
    on_rocm("gfx942", padding_rows)


def padding_rows():
    use_aiter(False)
    block, routes = Layer("bf16"), []
    block.adopted()
    block.experts.router.set_capture_fn(routes.append)
    x, logits = block.batch_of(8)
    with block.stepping():
        get_forward_context().is_padding = torch.arange(16) >= 5
        out = block.experts(x, logits)
    assert (routes[0][5:] == -1).all() and not out[5:].any()
    assert_close(out[:5], block.expected(x, logits)[:5])


@mi300
def test_a_width_that_leaves_fp8_blocks_of_16(on_rocm):
    on_rocm("gfx942", blocks_of_16)


def blocks_of_16():
    """vLLM does not refine blocks below 32. It refuses, unless a named kernel lets it pad the shards."""
    use_aiter(False)
    with pytest.raises(ValueError, match="not divisible"):
        Layer("block", width=640, parallel=dict(tp_size=8))
    if not hasattr(
        pytest.importorskip("vllm.model_executor.layers.fused_moe.oracle.fp8"),
        "pad_tp_shard_to_weight_blocks",
    ):
        return
    x, logits, total = torch.randn(1, 256).bfloat16(), torch.randn(1, 4), 0
    for rank in range(8):
        block = Layer(
            "block", width=640, parallel=dict(tp_size=8, tp_rank=rank), engine=dict(moe_backend="triton")
        )
        assert block.adopted().whole, block.experts._moe_plugin.plan.objection
        with block.stepping():
            total += block.experts(x, logits).float()
    assert_close(total.bfloat16(), block.expected(x, logits))


@mi300
@pytest.mark.skipif(not NEWEST, reason="it serves another layout")
def test_the_benchmarks_rivals_are_what_serves(on_rocm):
    on_rocm("gfx942", rivals)


def rivals():
    use_aiter(False)
    block = Layer("bf16")
    experts = RandomLayer(LayerRecord.plain(Shape(4, 256, 128, 2)), Card(timed=False)).experts
    assert experts.matrices[0].data.stride() == block.layer.w13_weight.stride() == (256 * 384, 384, 1)

    with (
        mock.patch.object(vllm_layer, "_one_rank"),
        mock.patch.object(vllm_layer, "VllmConfig", lambda: block.config),
    ):
        for format, ranks, aiter, kernel in [
            ("bf16", 1, False, "TritonExperts"),
            ("fp8", 2, False, "TritonExperts"),
            ("fp8_block128", 1, True, "Aiter"),
        ]:
            block.config.compilation_config.static_forward_context.clear()
            block.config.kernel_config.moe_backend = "auto"
            x, experts, *_ = sample(3, 4, format=format, fp8=torch.float8_e4m3fnuz)
            experts = (
                replace(experts, expert_map=torch.tensor([0, 1, 2, 3, -1, -1, -1, -1]))
                if ranks > 1
                else experts
            )
            layer = vllm_layer.build(experts, Routing(2), None, x.dtype, aiter)[0].routed_experts
            found = type(layer.quant_method.moe_kernel.fused_experts).__name__
            assert found.startswith(kernel), found
            choice = route(torch.randn(3, 4 * ranks) + 9 * (torch.arange(4 * ranks) == 0), Routing(2))
            assert_close(run_experts(x, experts_of(layer), *choice), run_experts(x, experts, *choice))
