import random
from dataclasses import replace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.samples import ACTIVATIONS, assert_close, assert_matches_reference, sample
from tests.stand_ins.card import run_as_on
from vllm_moe_plugin.ops import Experts, Routing, route, run_experts
from vllm_moe_plugin.ops.backends.torch import static
from vllm_moe_plugin.ops.backends.triton import launches
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.measure.compare import row_error, tolerance

each_backend = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
decode_and_prefill = pytest.mark.parametrize("tokens", [3, 70])


def random_layer(seed):
    pick = random.Random(seed)
    experts = pick.choice([1, 3, 8, 13])
    return sample(
        tokens=pick.choice([1, 2, 17, 64, 65, 100]),
        experts=experts,
        hidden=pick.choice([24, 64, 100]),
        width=pick.choice([7, 32, 67]),
        top_k=pick.randint(1, min(experts, 5)),
        dtype=pick.choice(["bf16", "fp16", "fp32"]),
        seed=seed,
        biased=pick.random() < 0.4,
        weight_on_input=pick.random() < 0.3,
        **ACTIVATIONS[seed % len(ACTIVATIONS)],
    )


@each_backend
@pytest.mark.parametrize("seed", range(36))
def test_random_layers(backend, seed):
    assert_matches_reference(backend, *random_layer(seed))


@pytest.mark.parametrize("form", [static.run_gathered, static.run_dense])
@pytest.mark.parametrize("seed", range(24))
def test_the_static_forms_that_accelerators_use(form, seed, monkeypatch):
    monkeypatch.setattr(static, "STEP_ELEMENTS", 20_000)
    x, experts, weights, ids = random_layer(seed)
    ids[1::3, 0] = -1
    assert_close(form(experts, x, weights, ids), run_experts(x, experts, weights, ids, "reference"))


@pytest.mark.parametrize("seed", range(24))
def test_the_cpu_form_skips_idle_slots(seed):
    x, experts, weights, ids = random_layer(seed)
    ids[1::3, 0], weights[1::3, 0] = -1, torch.nan
    assert_matches_reference("torch", x, experts, weights, ids)


def card_and_tokens(arch, tokens):
    # A card's decode tiles make many small programs, and the interpreter's cost is per program.
    in_ci = tokens == 150 or (arch, tokens) in (("gfx942", 1), ("gfx1151", 40))
    return pytest.param(arch, tokens, marks=() if in_ci else pytest.mark.slow)


@pytest.mark.parametrize(
    ("arch", "tokens"), [card_and_tokens(arch, tokens) for arch in PROFILES for tokens in (1, 40, 150)]
)
def test_each_cards_own_tiles(arch, tokens):
    arguments = sample(tokens, experts=3, hidden=136, width=72)
    assert_close(run_as_on(arch, *arguments), run_experts(*arguments, "reference"))


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32", "fp8"])
def test_the_comparison_fails_on_zeros_a_doubled_scale_and_a_swapped_expert(dtype):
    x, experts, weights, ids = sample(dtype=dtype.replace("fp8", "bf16"))
    right, swapped = run_experts(x, experts, weights, ids, "reference"), ids.clone()
    swapped[5, 1] = (ids[5, 1] + 1) % 8
    for wrong in (right * 0, right * 2, right * torch.nan, run_experts(x, experts, weights, swapped)):
        assert row_error(wrong, right) > tolerance(x.dtype, fp8_activations=dtype == "fp8")


@each_backend
@decode_and_prefill
def test_strides_leading_dimensions_and_int64_ids(backend, tokens):
    x, experts, weights, ids = sample(2 * tokens, hidden=40, width=24)
    padded = torch.nn.functional.pad(experts.gate_up, (0, 24), value=torch.nan)[..., :40]
    experts = Experts(padded, experts.down.mT.contiguous().mT)
    x, weights, ids = (each.T.contiguous().T.unflatten(0, (2, tokens)) for each in (x, weights, ids.long()))
    assert_matches_reference(backend, x, experts, weights.bfloat16(), ids)


@each_backend
def test_no_tokens(backend):
    assert run_experts(*sample(0), backend).shape == (0, 256)


@each_backend
@pytest.mark.parametrize("tokens", [2, 40, 70])
def test_all_slots_on_one_expert(backend, tokens):
    x, experts, weights, ids = sample(tokens, experts=16, hidden=32, width=32, top_k=3)
    assert_matches_reference(backend, x, experts, weights, torch.full_like(ids, 5))


def test_long_batches_run_in_pieces(monkeypatch):
    monkeypatch.setattr(launches, "MAX_TOKENS", 80)
    assert_matches_reference("triton", *sample(170, hidden=32, width=32))


@each_backend
@pytest.mark.parametrize("tokens", [1, 8, 16])
def test_a_clamp_is_honoured(backend, tokens):
    """It fails if a clamp is accepted and ignored."""
    x, experts, weights, ids = sample(tokens, 9, 512, 256, limit=10.0)
    out = assert_matches_reference(backend, x * 12, experts, weights, ids)
    assert row_error(out, run_experts(x * 12, replace(experts, limit=None), weights, ids)) > 0.3


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
def test_the_weight_scales_the_input_once(backend):
    """It fails if the router weight lands on the wrong side of the expert."""
    x, experts, _, ids = sample(experts=16, top_k=1, dtype="fp32")
    weights = 0.3 + torch.rand(33, 1) / 20
    out = run_experts(x, replace(experts, weight_on_input=True), weights, ids, backend)
    assert_close(out, run_experts(x * weights, experts, torch.ones(33, 1), ids, "reference"))


@each_backend
@decode_and_prefill
@pytest.mark.parametrize("owner", [torch.arange(16) // 4, torch.arange(16) % 4], ids=["contiguous", "dealt"])
def test_ranks_add_up_to_the_whole(backend, tokens, owner):
    """It fails if an expert mask is read as a map."""
    x, experts, _, _ = sample(tokens, 16, 32, 32, dtype="fp32")
    weights, ids = route(torch.randn(tokens, 16) - 99 * (owner == 3), Routing(2))
    parts = []
    for rank in range(4):
        mine = owner == rank
        shard = Experts(
            experts.gate_up[mine], experts.down[mine], expert_map=torch.where(mine, mine.cumsum(0) - 1, -1)
        )
        parts.append(run_experts(x, shard, weights, ids, backend))
    assert not parts[3].any()
    assert_close(sum(parts), run_experts(x, experts, weights, ids, "reference"))


@each_backend
def test_a_shared_expert_appended_to_the_table(backend):
    """It fails if a shared expert appended to the table vanishes."""
    x, nine, _, _ = sample(experts=9, dtype="fp32")
    weights, ids = route(torch.randn(33, 8), Routing(2))
    one, last = torch.ones(33, 1), torch.full((33, 1), 8)
    unfused = run_experts(x, Experts(nine.gate_up[:8], nine.down[:8]), weights, ids, "reference")
    unfused += run_experts(x, Experts(nine.gate_up[8:], nine.down[8:]), one, last - 8, "reference")
    assert_close(
        run_experts(x, nine, torch.cat([weights, one], 1), torch.cat([ids, last], 1), backend), unfused
    )


@pytest.fixture
def dirty_memory():
    """New tensors are full of NaN, or of the largest integer."""
    torch.use_deterministic_algorithms(True)
    assert torch.empty(1).isnan().all()
    yield
    torch.use_deterministic_algorithms(False)


@each_backend
@decode_and_prefill
def test_idle_slots_add_nothing(backend, tokens, dirty_memory):
    """It fails if id -1 wraps round, or unwritten scratch is summed."""
    x, experts, weights, ids = sample(tokens, biased=True)
    ids[0], ids[1, 0], weights[0], x[0] = -1, -1, torch.nan, torch.nan
    out = assert_matches_reference(backend, x, experts, weights, ids)
    assert out.isfinite().all() and not out[0].any()
    assert not run_experts(x, experts, weights, torch.full_like(ids, -1), backend).any()


@each_backend
def test_runs_repeat_bit_for_bit(backend):
    """It fails if results differ from run to run."""
    arguments = sample(64, 8, 16, 16, top_k=8)
    first = run_experts(*arguments, backend)
    assert all(torch.equal(run_experts(*arguments, backend), first) for _ in range(19))


@pytest.mark.parametrize("backend", ["reference", "torch", "triton"])
@pytest.mark.parametrize("width", [32, 64])
def test_gate_up_and_down_keep_their_meaning(backend, width):
    """It fails if up and down matrices are taken by position."""
    gate, up, down = torch.randn(1, width, 64), torch.randn(1, width, 64), torch.randn(1, 64, width)
    x, choice = torch.randn(5, 64), (torch.ones(5, 1), torch.zeros(5, 1, dtype=torch.int32))
    expected = (torch.nn.functional.silu(x @ gate[0].T) * (x @ up[0].T)) @ down[0].T
    packed = Experts(down=down, gate_up=torch.cat([gate, up], 1))
    interleaved = Experts(torch.stack([gate, up], 2).flatten(1, 2), down, interleaved=True)
    for experts in (packed, interleaved):
        assert_close(run_experts(x, experts, *choice, backend), expected)


@decode_and_prefill
def test_offsets_past_32_bits(tokens):
    """The large tensors are never touched outside the views, so they take next to no memory."""

    def spread_out(tensor):
        stride = -(-(2**31 + 1) // (len(tensor) - 1))
        room = torch.empty(len(tensor) * stride, dtype=tensor.dtype)
        return room.as_strided(tensor.shape, (stride, *tensor.stride()[1:])).copy_(tensor)

    x, experts, weights, ids = sample(tokens, 4, 32, 16, top_k=4)
    wide = Experts(spread_out(experts.gate_up), experts.down)
    assert_close(
        run_experts(spread_out(x), wide, weights, ids, "triton"), run_experts(x, experts, weights, ids)
    )


@each_backend
@pytest.mark.parametrize("tokens", [1, 33])
@pytest.mark.parametrize("width", [32, 96, 192, 704, 1600])
def test_unaligned_widths(backend, tokens, width):
    """It fails if an unaligned width has no kernel."""
    assert_matches_reference(backend, *sample(tokens, 2, 2880, width, top_k=1))


@pytest.mark.parametrize("tokens", [1, 16])
def test_the_torch_backend_copies_no_weights(tokens):
    arguments = sample(tokens, 8, 1024, 512, dtype="fp32")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        run_experts(*arguments, "torch")
    assert 0 < max(event.cpu_memory_usage for event in run.events()) < arguments[1].down[0].nbytes / 8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, e, w, i: (x[:, :9], e, w, i), r"x has shape \[4, 9\]; expected \[4, 16\]"),
        (lambda x, e, w, i: (x.half(), e, w, i), "x is torch.float16 and gate_up is torch.bfloat16"),
        (lambda x, e, w, i: (x.to("meta"), e, w, i), "x is on meta"),
        (lambda x, e, w, i: (x, e, w[:, :1], i), r"weights has shape \[4, 1\]; expected \[4, 2\]"),
        (lambda x, e, w, i: (x, e, w, i[:3]), r"ids has shape \[3, 2\]"),
        (lambda x, e, w, i: (x, e, w, i.float()), "ids is torch.float32.*int32"),
        (lambda x, e, w, i: (x, e, w, i * 0 + 8), "holds 8; use 0 to 7"),
        (lambda x, e, w, i: (x, e, w, i * 0 - 2), "holds -2"),
        (lambda x, e, w, i: (x, e, w.repeat(1, 17), i.repeat(1, 17)), "34 experts.* 1 to 32"),
        (lambda x, e, w, i: Experts(e.down, e.gate_up), r"must be \[8, 32, 24\]"),
        (lambda x, e, w, i: Experts(e.gate_up[0], e.down), r"expected \[experts, rows, columns\]"),
        (lambda x, e, w, i: Experts(torch.empty(0), e.down), "gate_up is an empty placeholder"),
        (lambda x, e, w, i: replace(e, activation="mish"), "'mish'.*silu"),
        (lambda x, e, w, i: replace(e, alpha=2.0), "alpha is 2.0, but silu takes limit"),
        (lambda x, e, w, i: replace(e, limit=-1.0), "limit is -1.0"),
        (lambda x, e, w, i: replace(e, down_bias=x), r"down_bias has shape \[4, 16\]; expected \[8, 16\]"),
        (lambda x, e, w, i: replace(e, expert_map=torch.ones(8).bool()), "expert_map is torch.bool"),
        (lambda x, e, w, i: (x, replace(e, expert_map=torch.arange(9)), w, i), "expert_map holds 8"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        run_experts(*change(*sample(4, 8, 16, 12)), "triton")


@pytest.mark.parametrize(("tokens", "width"), [(1, 32), (9, 32), (9, 30)])
def test_the_cpu_form_with_biases_and_a_map(tokens, width):
    expert_map = torch.tensor([4, -1, 0, 2, 1, 3, 5])
    assert_matches_reference("torch", *sample(tokens, 8, 64, width, 3, biased=True, expert_map=expert_map))
