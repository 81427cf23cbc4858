"""On a Gaudi these run on the real op. Elsewhere they run on the stand-in, which also records its calls."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.samples import ACTIVATIONS, ROUTINGS, assert_close, moved, sample
from tests.stand_ins import habana
from vllm_moe_plugin.ops import Experts, Fp8Weight, route, run_experts
from vllm_moe_plugin.ops.backends.base import KernelConfig
from vllm_moe_plugin.ops.backends.hpu import GATHERED
from vllm_moe_plugin.ops.backends.hpu.chip import CHIPS
from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.backends.prepared import BACKENDS, run_traced
from vllm_moe_plugin.ops.measure.samples import with_static_scales
from vllm_moe_plugin.ops.spec import Shape, Work
from vllm_moe_plugin.plan.record import SILU

both_modes = pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
# Five of twelve experts, not in order.
EXPERT_MAP = torch.tensor([-1, 4, -1, 0, -1, -1, 2, 1, -1, -1, 3, -1])


@pytest.fixture
def stand_in(gaudi):
    if gaudi.device == "hpu":
        pytest.skip("looks inside the stand-in")
    return gaudi


def on(gaudi, compiled, function, *arguments):
    run = gaudi.compile(function) if compiled else function
    return run(*(moved(each, gaudi.device) for each in arguments)).cpu()


def check(gaudi, compiled, *arguments, fp8_activations=False):
    out = on(gaudi, compiled, lambda *each: run_experts(*each, "hpu"), *arguments)
    assert_close(out, run_experts(*arguments, "reference"), fp8_activations)


@both_modes
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("options", ACTIVATIONS, ids=str)
def test_every_activation(gaudi, compiled, sharded, options):
    check(gaudi, compiled, *sample(9, 5, 64, 32, 3, expert_map=EXPERT_MAP if sharded else None, **options))


@both_modes
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_every_routing_as_serving_calls_it(gaudi, compiled, sharded, routing):
    x, experts, _, _ = sample(9, 5 if sharded else 12, 64, 32, expert_map=EXPERT_MAP if sharded else None)
    logits, bias = torch.randn(9, 12), torch.randn(12) / 4 if routing.scoring != "softmax" else None

    def layer(x, experts, logits, bias):
        hpu, work = BACKENDS["hpu"], Work.of(experts, routing.top_k, x.dtype, distinct=True)
        recipe = Plan.of(hpu, work, hpu.describe(x.device))
        return run_traced(x, experts, *route(logits, routing, bias, "hpu"), recipe)

    expected = run_experts(x, experts, *route(logits, routing, bias, "reference"), "reference")
    assert_close(on(gaudi, compiled, layer, x, experts, logits, bias), expected)


@both_modes
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "options",
    [
        dict(biased=True),
        dict(weight_on_input=True),
        dict(limit=0.5),
        dict(biased=True, activation="swigluoai", interleaved=True),
        dict(dtype="fp32", activation="gelu_tanh"),
        dict(format="Q8_0"),
    ],
    ids=str,
)
def test_no_option_is_dropped(gaudi, compiled, tokens, options):
    check(gaudi, compiled, *sample(tokens, 8, 64, 32, **options))


@both_modes
def test_idle_and_repeated_ids(gaudi, compiled):
    x, experts, weights, ids = sample(9, 8, 64, 32, 3)
    ids[:3] = torch.tensor([[-1, -1, -1], [0, -1, 7], [2, 2, 5]])
    check(gaudi, compiled, x, experts, weights, ids)


@both_modes
@pytest.mark.parametrize("routing", [ROUTINGS[0], ROUTINGS[3], ROUTINGS[5]], ids=str)
@pytest.mark.parametrize(
    ("format", "options", "overload"),
    [
        ("bf16", {}, "fused_weights"),
        ("bf16", dict(activation="swigluoai", interleaved=True, biased=True), "bias_fused_weights"),
        ("fp8", {}, "fp8_fused_weights_dynamic"),
        ("static", {}, "fp8_fused_weights"),
        ("static", dict(activation="swigluoai", interleaved=True, biased=True), "bias_fp8_fused_weights"),
        ("fp8_block128", {}, "fp8_fused_weights_blockwise"),
    ],
)
def test_each_router_and_format_reaches_its_overload(gaudi, compiled, routing, format, options, overload):
    """It fails if the HPU op gets the wrong dtypes."""
    x, experts, _, _ = sample(9, 8, 256, 128, format=format.replace("static", "fp8"), **options)
    experts = with_static_scales(experts) if format == "static" else experts
    check(gaudi, compiled, x, experts, *route(torch.randn(9, 8), routing), fp8_activations="fp8" in overload)
    if gaudi.device == "cpu" and (compiled or format != "static"):
        ((called, given),) = gaudi.calls
        assert called == overload
        assert (given.expert_routing_table.dtype, given.router_weights.dtype) == (torch.int64, torch.bfloat16)


@pytest.mark.parametrize(("name", "largest", "chunk"), [("GAUDI2", 240, 256), ("GAUDI3", 448, 512)])
def test_each_chip_gets_its_range_and_chunk_and_the_scales_as_given(stand_in, name, largest, chunk):
    stand_in.name = name
    x, experts, *choice = sample(600, 4, 128, 128, format="fp8")
    experts = Experts(*(Fp8Weight(each.data, each.scale[:, 0]) for each in (experts.gate_up, experts.down)))
    check(stand_in, False, x, experts, *choice, fp8_activations=True)
    ((_, given),) = stand_in.calls
    assert given.hidden_states.float().abs().max() == largest
    assert (given.chunk_size, given.total_experts) == (chunk, 4)
    assert torch.equal(torch.stack(given.d_scale_w3), experts.down.scale)
    assert given.w3[0].data_ptr() == experts.down.data.data_ptr()


def test_lazy_mode_is_a_graph(stand_in, monkeypatch):
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    x, experts, *choice = sample(9, format="fp8")
    check(stand_in, False, x, with_static_scales(experts), *choice, fp8_activations=True)
    assert stand_in.calls[0][0] == "fp8_fused_weights"


def gathered(x, experts, weights, ids):
    hpu, work = BACKENDS["hpu"], Work.of(experts, ids.shape[1], x.dtype)
    return hpu.prepare(experts, work, hpu.describe(x.device), KernelConfig("hpu", GATHERED))(x, weights, ids)


class WeightReads(TorchDispatchMode):
    """Counts the bytes that operations take from the weight tables."""

    def __init__(self, *tables):
        super().__init__()
        self.tables, self.bytes = {table.untyped_storage().data_ptr() for table in tables}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        for each in torch.utils._pytree.tree_leaves(args):
            if torch.is_tensor(each) and each.untyped_storage().data_ptr() in self.tables and not op.is_view:
                self.bytes += (out if op is torch.ops.aten.index.Tensor else each).nbytes
        return out


@pytest.mark.parametrize("tokens", [1, 2, 4, 8])
@pytest.mark.parametrize("format", ["bf16", "fp8_block32"])
def test_decode_reads_only_the_chosen_experts(stand_in, tokens, format):
    """It fails if decode reads every expert."""
    x, experts, weights, ids = sample(tokens, 256, 64, 32, 8, format=format)
    tables = experts.matrices[0].data, experts.matrices[1].data
    for expert in set(range(256)) - set(ids.flatten().tolist()):
        for table in tables:
            table[expert] = torch.nan
    with WeightReads(*tables) as reads:
        gathered(x, experts, weights, ids)
    assert reads.bytes == tokens * 8 * sum(table[0].nbytes for table in tables)
    given = x, experts, weights, ids
    assert_close(on(stand_in, True, gathered, *given), run_experts(*given, "reference"))


def test_the_switch_over_follows_the_shape_and_the_chip():
    assert [CHIPS["gaudi2"].gathers(8 * tokens, 256) for tokens in (8, 10, 11)] == [True, False, False]
    assert [CHIPS["gaudi3"].gathers(8 * tokens, 256) for tokens in (8, 10, 11)] == [True, True, False]
    assert not CHIPS["gaudi3"].gathers(8, 8)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (dict(expert_routing_table=torch.zeros(1, 1, dtype=torch.int32)), "int64"),
        (dict(expert_routing_table=-torch.ones(1, 1, dtype=torch.int64)), "negative"),
        (dict(expert_routing_table=torch.full((1, 1), 4), experts_min=4, experts_max=5), "eager ids"),
        (dict(router_weights=torch.ones(1, 1)), "activation dtype"),
        (dict(activation="swigluoai"), "unknown activation"),
        (dict(experts_max=2), "for each expert"),
    ],
)
def test_the_stand_in_is_strict(stand_in, change, rule):
    x, experts, weights, ids = sample(1, 2, 16, 16, 1)
    run_experts(x, experts, weights, ids, "hpu")
    with pytest.raises(RuntimeError, match=rule):
        torch.ops.hpu.mixture_of_experts.fused_weights(**vars(stand_in.calls[0][1]) | change)


def test_fnuz_is_refused(gaudi):
    arguments = sample(9, format="fp8", fp8=torch.float8_e4m3fnuz)
    with pytest.raises(ValueError, match="e4m3fnuz; Gaudi takes"):
        run_experts(*arguments, "hpu")


def test_another_chip_is_refused(stand_in):
    stand_in.name = "GAUDI"
    arguments = sample(1)
    with pytest.raises(ValueError, match=r"the chip is gaudi; .* gaudi2 and gaudi3"):
        run_experts(*arguments, "hpu")


@both_modes
@pytest.mark.parametrize("format", ["bf16", "fp8", "fp8_block32"])
@pytest.mark.parametrize(
    "options", [dict(activation="relu2", gated=False), dict(weight_on_input=True)], ids=str
)
def test_ungated_experts_and_weights_on_the_input_reach_the_op(gaudi, compiled, format, options):
    check(gaudi, compiled, *sample(9, 8, 64, 64, format=format, **options), fp8_activations=format == "fp8")
    assert gaudi.calls or gaudi.device == "hpu"


@pytest.mark.parametrize("format", ["fp8", "fp8_block64"])
def test_gathered_fp8_is_as_exact_as_bf16_on_ragged_edges(gaudi, format):
    given = sample(2, 16, 200, 150, format=format, biased=True)
    assert_close(on(gaudi, False, gathered, *given), run_experts(*given, "reference"))


@pytest.mark.parametrize(("ranks", "others"), [(1, [GATHERED]), (8, [])])
def test_intels_op_comes_first_and_no_gather_copies_for_other_ranks(ranks, others):
    work = Work(Shape(256 // ranks, 7168, 2048, 8, ranks=ranks), SILU, distinct=True)
    assert [each.form for each in BACKENDS["hpu"].candidates(work, CHIPS["gaudi3"], 1)] == [
        "fused_weights",
        *others,
    ]


@pytest.mark.parametrize(
    "options",
    [dict(limit=2.0), dict(limit=2.0, biased=True), dict(activation="swigluoai", limit=2.0, up_offset=0.5)],
    ids=str,
)
@pytest.mark.parametrize(
    ("format", "overload"),
    [("bf16", "bias"), ("fp8", "bias_fp8"), ("static", "bias_fp8"), ("mxfp4", "bias_mxfp4")],
)
def test_a_clamp_on_the_fused_op(stand_in, format, overload, options, monkeypatch):
    x, experts, *choice = sample(9, format=format.replace("static", "fp8"), interleaved=True, **options)
    given = x * 3, with_static_scales(experts) if format == "static" else experts, *choice
    check(stand_in, True, *given, fp8_activations="fp8" in overload)
    assert [name for name, _ in stand_in.calls] == [f"{overload}_fused_weights"]
    clamping = habana._expert
    monkeypatch.setattr(
        habana, "_expert", lambda name, a, *rest: setattr(a, "limit", 1e30) or clamping(name, a, *rest)
    )
    with pytest.raises(AssertionError):
        check(stand_in, True, *given, fp8_activations="fp8" in overload)


def test_a_scale_for_each_tensor_is_widened_beside_one_for_each_row(gaudi):
    x, experts, *choice = sample(9, format="fp8")
    mixed = Experts(experts.gate_up, Fp8Weight(experts.down.data, experts.down.scale[:, 0]))
    check(gaudi, False, x, mixed, *choice, fp8_activations=True)
