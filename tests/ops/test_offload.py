"""A pool gives the resident layer's result bit for bit, and follows a plain model of its policy."""

import contextlib
import copy
import functools
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.samples import sample
from vllm_moe_plugin.ops import CachedExperts, Experts, run_experts
from vllm_moe_plugin.ops.backends.plan import Plan
from vllm_moe_plugin.ops.backends.prepared import BACKENDS
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.ops.formats import FORMATS
from vllm_moe_plugin.ops.measure.samples import with_static_scales
from vllm_moe_plugin.ops.offload import OffloadedRun, Pool, transfer
from vllm_moe_plugin.ops.spec import Work

EVERY_BACKEND = pytest.mark.parametrize("backend", ["torch", "cpu", "triton"])
ON_TRITON_IN_CI = ("bf16", "fp8_block128", "int4", "nvfp4", "MXFP4", "IQ2_XS", "aiter_fp8")


def poisoned(pool):
    for memory in (*pool.staging, *(partition.memory for partition in pool.partitions)):
        memory.fill_(0xFF)  # NaN in every float
    return pool


def runs_of(pool, backend, top_k=2, dtype=torch.float32):
    chosen = BACKENDS[backend]
    return [
        OffloadedRun(
            layer, Plan.of(chosen, Work.of(layer.experts, top_k, dtype), chosen.describe(pool.device))
        )
        for layer in pool.layers
    ]


@pytest.mark.parametrize(
    ("backend", "format"),
    [
        pytest.param(
            backend, name, marks=[pytest.mark.slow] * (backend == "triton" and name not in ON_TRITON_IN_CI)
        )
        for backend in ("torch", "cpu", "triton")
        for name in (*FORMATS, "Q4_K+Q8_0")
    ],
)
def test_every_format_bit_for_bit(backend, format):
    width = 48 if format == "nvfp4_fine" else 256
    x, experts, weights, ids = sample(
        70, 4, 256, width, format=format, biased=True, expert_map=torch.tensor([2, -1, 0, 3, 1])
    )
    x = x.to(experts.matrices[0].data.dtype) if experts.matrices[0].format.family == "dense" else x
    poisoned((cached := CachedExperts(experts, 3, "cpu")).pool)
    for rows in (slice(1), slice(1, 2), slice(2, 7), slice(70)):
        expected = run_experts(x[rows], experts, weights[rows], ids[rows], backend)
        assert torch.equal(run_experts(x[rows], cached, weights[rows], ids[rows], backend), expected)
    assert expected.isfinite().all() and cached.hits and cached.misses


@EVERY_BACKEND
def test_strided_tables_and_static_scales(backend):
    x, experts, *choice = sample(3, 4, 64, 32, dtype="fp32")
    padded = torch.nn.functional.pad(experts.gate_up, (0, 3))[..., :-3]
    odd = Experts(padded, experts.down.permute(2, 1, 0).contiguous().permute(2, 1, 0))
    by_columns = Experts(padded, experts.down.mT.contiguous().mT)
    for each in (odd, by_columns, with_static_scales(sample(3, 4, 64, 32, dtype="fp32", format="fp8")[1])):
        cached = CachedExperts(each, 4, "cpu")
        assert torch.equal(run_experts(x, cached, *choice, backend), run_experts(x, each, *choice, backend))


class Model:
    """The policy, as its documentation words it."""

    def __init__(self, layers, slots):
        self.layers, self.slots, self.score, self.last = layers, [None] * slots, {}, {}
        self.hits = self.misses = 0

    def call(self, layer, needed, decode):
        missing = sorted(row for row in needed if (layer, row) not in self.slots)
        self.hits, self.misses = self.hits + len(needed) - len(missing), self.misses + len(missing)
        if not decode:
            return
        for row in range(6):
            old, used = self.score.get((layer, row), 0), row in needed
            self.score[layer, row] = (old - old // 32 + 2048 * used) // 2 * 2 + used

        def wait(slot):
            if self.slots[slot] is None:
                return float("inf")
            score = self.score[self.slots[slot]]
            chance = score - score // 8 + 8192 * (score % 2)
            return (self.slots[slot][0] - layer - 1) % self.layers + self.layers * 65536 // (chance + 1)

        for row in missing:
            if free := [
                slot for slot, held in enumerate(self.slots) if held not in {(layer, each) for each in needed}
            ]:
                self.slots[max(free, key=wait)] = layer, row


@EVERY_BACKEND
@pytest.mark.parametrize(("slots", "sharded"), [(1, False), (3, True), (6, False), (10, True)])
def test_the_invariants_hold_against_a_plain_model(backend, slots, sharded):
    draw, expert_map = random.Random(slots), [3, -1, 0, 5, -1, 1, 2, 4] if sharded else list(range(6))
    options = dict(expert_map=torch.tensor(expert_map)) if sharded else {}
    layers = [sample(1, 6, 32, 32, dtype="fp32", seed=seed, **options)[1] for seed in range(3)]
    pool, model = poisoned(Pool(layers, slots, torch.device("cpu"))), Model(3, slots)
    runs, state = runs_of(pool, backend), pool.partitions[0].state
    addresses = [each.data_ptr() for each in state]
    for _ in range(5 if backend == "triton" else 40):
        tokens = draw.choice([1, 1, 1, 2, 9, 65])
        for layer, (run, experts) in enumerate(zip(runs, layers, strict=True)):
            ids = torch.tensor(
                [draw.choices(range(-1, len(expert_map)), k=2) for _ in range(tokens)], dtype=torch.int32
            )
            x, weights = torch.randn(tokens, 32), torch.rand(tokens, 2)
            assert torch.equal(run(x, weights, ids), run_experts(x, experts, weights, ids, backend))
            model.call(layer, {expert_map[each] for each in ids.flatten() if each >= 0} - {-1}, tokens <= 64)
            assert [None if each < 0 else divmod(each, 6) for each in state.owner.tolist()] == model.slots
            held = {place: slot for place, slot in enumerate(state.entry_of.flatten().tolist()) if slot >= 0}
            assert held == {place: slot for slot, place in enumerate(state.owner.tolist()) if place >= 0}
            assert pool.counts()[:2] == (model.hits, model.misses)
    assert addresses == [each.data_ptr() for each in state]


@pytest.fixture
def launched(monkeypatch):
    names, run = [], launch.run
    monkeypatch.setattr(
        launch, "run", lambda each, device: run((names.append(one.name) or one for one in each), device)
    )
    return names


def test_decode_takes_two_more_launches(launched):
    x, experts, *choice = sample(1, 8, 32, 32)
    run_experts(x, CachedExperts(experts, 2, "cpu"), *choice, "triton")
    assert launched == ["plan", "admit", "vector_up", "vector_down"]


def test_prefill_copies_ahead_and_takes_what_the_pool_has(launched):
    x, first, weights, ids = sample(70, 4, 32, 32, dtype="fp32")
    second = sample(1, 4, 32, 32, dtype="fp32", seed=1)[1]
    pool, expected = (
        Pool([first, second], 4, torch.device("cpu")),
        run_experts(x, second, weights, ids, "triton"),
    )
    runs = runs_of(pool, "triton")
    runs[1](x[:1], weights[:1], ids[:1])
    second.down[ids[0].long()] = torch.nan  # now only the pool has these two
    owners, before = pool.partitions[0].state.owner.clone(), pool.counts().bytes_copied
    launched.clear()
    runs[0](x, weights, ids)
    assert torch.equal(runs[1](x, weights, ids), expected) and torch.equal(
        pool.partitions[0].state.owner, owners
    )
    grouped = ["schedule", "grouped_up", "grouped_down", "sum_slots"]
    assert launched == ["plan", "stage", "stage", *grouped, "plan", *grouped]
    assert pool.counts().bytes_copied - before == 6 * (first.gate_up[0].nbytes + first.down[0].nbytes)


@EVERY_BACKEND
def test_layers_of_different_formats_share_the_staging(backend):
    x, dense, *choice = sample(70, 4, 64, 32, dtype="fp32")
    layers = [dense, replace(dense, down=sample(1, 4, 64, 32, format="Q8_0")[1].down), dense]
    pool = poisoned(Pool(layers, 6, torch.device("cpu")))
    assert [partition.entries for partition in pool.partitions] == [4, 2]
    for tokens in (1, 70):
        for run, experts in zip(runs_of(pool, backend), layers, strict=True):
            rows, weights, ids = (each[:tokens] for each in (x, *choice))
            assert torch.equal(run(rows, weights, ids), run_experts(rows, experts, weights, ids, backend))


def test_changed_tables_and_the_compiler():
    x, experts, *choice = sample(2, 4, 32, 32)
    cached = CachedExperts(experts, 4, "cpu")
    compiled = torch.compile(lambda x: run_experts(x, cached, *choice), fullgraph=True, backend="aot_eager")
    first = compiled(x)
    experts.down.neg_()
    cached.clear()
    assert torch.equal(compiled(x), -first)
    experts.down.data = -experts.down
    assert torch.equal(run_experts(x, cached, *choice), first) and cached.hits == 0


@pytest.mark.parametrize(
    ("slots", "device", "message"),
    [(0, "cpu", "slots is 0"), (0.5, "cpu", "slots is 0.5"), (2, "meta", "'meta'.*cuda")],
)
def test_bad_input(slots, device, message):
    with pytest.raises(ValueError, match=message):
        CachedExperts(sample()[1], slots, device)


def one_token_each(count):
    x, experts, weights, ids = sample(count, 8, 32, 32, dtype="fp32")
    calls = [(x[[row]], weights[[row]], ids[[row]]) for row in range(count)]

    def is_right(cached, call):
        x, *choice = call
        return torch.equal(run_experts(x, cached, *choice), run_experts(x, cached.experts, *choice))

    return CachedExperts(experts, 4, "cpu"), calls, is_right


def test_two_threads():
    cached, calls, is_right = one_token_each(300)
    with ThreadPoolExecutor(2) as threads:
        assert all(threads.map(functools.partial(is_right, cached), calls))


def test_an_interrupted_call():
    cached, (call,), is_right = one_token_each(1)
    poisoned(cached.pool)
    with (
        mock.patch.object(transfer.Mover, "admit", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        is_right(cached, call)
    assert is_right(cached, call)


@pytest.mark.parametrize(
    "written", [lambda table: table, lambda table: table.data], ids=["counted", "through data"]
)
def test_a_write_to_the_tables_is_seen(written):
    cached, (call,), is_right = one_token_each(1)
    assert is_right(cached, call)
    written(cached.experts.down).neg_()
    assert is_right(cached, call)


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode], ids=["through data", "inference"]
)
def test_a_write_to_a_few_neurons_is_seen_by_every_pool(mode):
    with mode():
        cached, (call,), is_right = one_token_each(1)
        pools = cached, CachedExperts(cached.experts, 4, "cpu")
        assert all(is_right(each, call) for each in pools)
        cached.experts.down.data[:, :, 1:10] = 0
        assert all(is_right(each, call) for each in pools)
        cached.experts.down.data_ptr()  # which writes nothing
        hits = cached.hits
        assert is_right(cached, call) and cached.hits > hits


def test_a_write_that_cannot_be_seen_does_not_reach_the_pools_tables():
    x, experts, weights, ids = sample(2, 8, 32, 32, dtype="fp32")
    memory = experts.down.numpy().copy()
    experts = Experts(experts.gate_up, torch.from_numpy(memory))
    cached = CachedExperts(experts, 2, "cpu")
    first = run_experts(x, cached, weights, ids)
    memory[:, :, 1:10] = 0
    assert torch.equal(run_experts(x, cached, weights, ids), first)
    cached.clear()
    assert torch.equal(run_experts(x, cached, weights, ids), run_experts(x, experts, weights, ids))


def test_a_copy_has_its_own_pool():
    cached, ((x, *choice),), _ = one_token_each(1)
    first, twin = run_experts(x, cached, *choice), copy.deepcopy(cached)
    twin.experts.down.neg_()
    compiled = torch.compile(lambda x: run_experts(x, twin, *choice), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), -first) and torch.equal(run_experts(x, cached, *choice), first)


def test_a_pool_takes_its_share_and_goes_at_once():
    dense = sample(1, 8, 32, 32)[1]
    cached = CachedExperts(
        Experts(*(each.transpose(0, 1).contiguous().transpose(0, 1) for each in (dense.gate_up, dense.down))),
        4,
        "cpu",
    )
    assert cached.pool.nbytes == (dense.gate_up.nbytes + dense.down.nbytes) // 2
    memory = weakref.ref(cached.pool.partitions[0].memory)
    del cached
    assert memory() is None
