"""Misses on the CPU: the card's kernels, interpreted, against the live workers."""

import copy
import functools
import gc
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.ops.cpu_kernels import random_table
from tests.ops.test_offload import poisoned, runs_of
from tests.samples import assert_close, sample
from vllm_moe_plugin.ops import CachedExperts, Experts, run_experts
from vllm_moe_plugin.ops.backends.cpu import tables
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.checks import Unsupported
from vllm_moe_plugin.ops.formats import GgufPair
from vllm_moe_plugin.ops.measure import contest, misses
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.ops.offload import Pool, mailbox, policy, protocol
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.tools.audit.assembly import wait_violations

SHARDED = dict(expert_map=torch.tensor([3, -1, 0, 5, -1, 1, 2, 4]))
small = functools.partial(sample, 12, 6, 64, 32, 3, dtype="fp32")


def cached_on_cpu(experts, slots=2):
    cached = CachedExperts(experts, slots, "cpu", misses="cpu")
    poisoned(cached.pool)
    return cached


def check(cached, x, weights, ids, rows):
    given = weights[rows], ids[rows]
    actual = run_experts(x[rows], cached, *given, "triton")
    assert_close(actual, run_experts(x[rows], cached.experts, *given, "reference"))


@pytest.mark.parametrize(
    "options",
    [{}, SHARDED, dict(format="mxfp4", dtype="bf16", biased=True), dict(format="Q8_0", weight_on_input=True)],
    ids=["plain", "EP", "MXFP4", "Q8_0"],
)
def test_each_route_is_computed_exactly_once(options, monkeypatch):
    x, experts, weights, ids = small(**options)
    cached, on_card, run = cached_on_cpu(experts), [], BoundExperts.__call__
    monkeypatch.setattr(BoundExperts, "__call__", lambda *given: on_card.append(given[3]) or run(*given))
    box, sides = cached.pool.mailbox.contents, set()
    for rows in (slice(1), slice(1), slice(1), slice(1, 3), slice(3, 7), slice(7, 10)):
        box.rows.fill_(-1)
        check(cached, x, weights, ids, rows)
        card, cpu = experts.local(on_card[-1]), box.rows[: len(x[rows]), :3]
        assert torch.equal(card.maximum(cpu), experts.local(ids[rows])) and (card.minimum(cpu) == -1).all()
        sides.add((bool((card >= 0).any()), bool((cpu >= 0).any())))
    assert (True, True) in sides
    check(cached, x, weights, ids, slice(12))  # past the mailbox's size, misses are copied


def low_bit_layer(up, down, seed):
    gate, _, other = up.partition("+")
    if other:
        gate_up = GgufPair.of(random_table(gate, 6, 256, 256, seed), random_table(other, 6, 256, 256, seed))
    else:
        gate_up = random_table(gate, 6, 512, 256, seed)
    return Experts(gate_up, random_table(down, 6, 256, 256, seed))


@pytest.mark.parametrize(
    ("formats", "dtype"),
    [
        ([("IQ2_XXS", "Q2_K")] * 2, torch.bfloat16),
        ([("IQ1_M+IQ3_S", "IQ2_S"), ("int4_fine", "int8_fine")], torch.float32),
    ],
    ids=["IQ2_XXS and Q2_K", "a pair, and fine groups"],
)
def test_a_low_bit_model_computes_its_misses_on_the_cpu(formats, dtype):
    layers = [low_bit_layer(up, down, seed) for seed, (up, down) in enumerate(formats)]
    pool = poisoned(Pool(layers, 2, torch.device("cpu")))
    box = pool.compute_misses_on_cpu(threads=2)
    x, _, weights, ids = sample(2, 6, 256, 256, top_k=3)
    x = x.to(dtype)
    for run, experts in zip(runs_of(pool, "triton", 3, dtype), layers, strict=True):
        assert_close(run(x, weights, ids), run_experts(x, experts, weights, ids, "triton"))
    assert box.contents.header[protocol.ANSWERED] == len(layers)
    assert pool.partitions[0].state.counts[2] <= len(layers), "at most one miss is copied in a layer"


def test_when_all_hit_nothing_is_posted():
    x, experts, *choice = small()
    check(cached := cached_on_cpu(experts, slots=6), x, *choice, slice(12))
    cached.pool.mailbox.stop()
    check(cached, x, *choice, slice(2))
    assert cached.pool.mailbox.contents.header[protocol.POSTED] == 0


def test_a_late_reply_is_waited_for_also_as_the_numbers_wrap():
    x, experts, *choice = small()
    check(cached := cached_on_cpu(experts, slots=1), x, *choice, slice(1))
    (box := cached.pool.mailbox).stop()
    box.contents.header[[protocol.POSTED, protocol.ANSWERED]] = 2**31 - 1

    def start_late():
        while box.contents.header[protocol.POSTED] > 0:
            threading.Event().wait(0.01)
        threading.Event().wait(0.5)
        box.point_at([experts])

    threading.Thread(target=start_late, daemon=True).start()
    check(cached, x, *choice, slice(1, 2))
    assert box.contents.header[protocol.ANSWERED] == -(2**31)


def test_a_stopped_worker_fails_the_step_and_its_late_reply_is_not_taken(monkeypatch):
    layers = [small(seed=seed)[1] for seed in range(3)]
    (x, _, weights, ids), pool = small(), poisoned(Pool(layers, 2, torch.device("cpu")))
    box, runs = pool.compute_misses_on_cpu(threads=2), runs_of(pool, "triton", top_k=3)
    box.stop()
    with monkeypatch.context() as patch:
        patch.setattr(mailbox, "WAIT_SECONDS", 0.002)
        assert all(run(x[:1], weights[:1], ids[:1]).isnan().all() for run in runs[:2])
        with pytest.raises(RuntimeError, match=r"the CPU gave no experts' sum within 1 s; .*MISSES=copy"):
            runs[2](x[:1], weights[:1], ids[:1])
    assert box.contents.header[protocol.POSTED] == 1, "only the first layer waited"
    box.point_at(layers)
    for run, experts in zip(runs, layers, strict=True):
        given = weights[1:3], ids[1:3]
        assert_close(run(x[1:3], *given), run_experts(x[1:3], experts, *given, "reference"))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_unanswered_request_is_logged_by_the_host_but_not_in_a_trial(log, monkeypatch):
    """On ROCm the card's own assertion ends the process, and prints nothing."""
    assert 2 * mailbox.WATCH_SECONDS < mailbox.WAIT_SECONDS
    monkeypatch.setattr(mailbox, "WATCH_SECONDS", 0.01)
    box = cached_on_cpu(small()[1]).pool.mailbox
    box.stop()
    time.sleep(0.1)
    with box.on_trial():
        box.contents.header[protocol.POSTED] = 1
        time.sleep(0.1)
        assert not log
    wait_until(lambda: log)
    time.sleep(0.1)
    (line,) = log
    assert "the CPU gave no experts' sum" in line and "HSA exception" in line and "MISSES=copy" in line


def test_a_worker_that_gives_up_says_why(log):
    box = cached_on_cpu(small()[1]).pool.mailbox
    box.contents.header[protocol.LAYER] = 7
    box.contents.header[protocol.POSTED] = 1
    wait_until(lambda: log)
    assert log[0].endswith("has ended, since the card's request was damaged")


def test_an_idle_worker_sleeps_and_still_answers_a_replayed_graph():
    before = set(threading.enumerate())
    box = cached_on_cpu(small()[1]).pool.mailbox
    (worker,) = (each for each in set(threading.enumerate()) - before if each.name == "moe-misses")

    def wakings():
        status = Path(f"/proc/self/task/{worker.native_id}/status").read_text()
        return int(status.partition("\nvoluntary_ctxt_switches:")[2].split()[0])

    time.sleep(1)
    start = time.monotonic()
    first = wakings()
    time.sleep(0.5)
    assert 0 < wakings() - first < 40 * (time.monotonic() - start)
    box.contents.header[protocol.POSTED] = 1  # as a card does, with no call on the host
    wait_until(lambda: box.contents.header[protocol.ANSWERED] == 1)


def test_a_reload_and_a_copy_and_no_thread_left_behind():
    def threads():
        gc.collect()
        return {each for each in threading.enumerate() if each.name.startswith("moe-misses")}

    x, experts, *choice = small()
    before = threads()
    check(cached := cached_on_cpu(experts), x, *choice, slice(2))
    experts.down.mul_(-2)
    check(cached, x, *choice, slice(2))
    experts.down.data = experts.down.roll(1, 0)
    check(cached, x, *choice, slice(2))
    check(copy.deepcopy(cached), x, *choice, slice(2))
    del cached
    assert all(each.name == "moe-misses-watch" for each in threads() - before)
    wait_until(lambda: threads() <= before)


def test_what_cannot_be_honoured_is_refused():
    x, experts, *choice = small()
    with pytest.raises(ValueError, match="misses is 'cpu', and the backend is torch"):
        run_experts(x, cached_on_cpu(experts), *choice, "torch")
    with pytest.raises(Unsupported, match="do not read fp32 that is stored by columns"):
        cached_on_cpu(replace(experts, down=experts.down.mT.contiguous().mT))


def test_the_kernel_admits_as_the_policy_does_and_that_as_documented():
    layers = [small(seed=seed)[1] for seed in range(2)]
    pools = [Pool(layers, 5, torch.device("cpu")) for _ in range(2)]
    state, admitted = pools[0].partitions[0].state, 0
    for step in range(40):
        ids = torch.multinomial(torch.tensor([8.0, 5, 3, 2, 1, 1]).roll(step // 14 * 3), 3)[None]
        before = state.owner.clone()
        for pool, in_triton in zip(pools, (False, True), strict=True):
            pool.layers[step % 2].mover(in_triton).plan(ids, policy.Admit.ONE, False)
        assert all(map(torch.equal, state, pools[1].partitions[0].state))
        changed, score = (before != state.owner).nonzero().flatten(), state.score.flatten()
        assert len(changed) <= 1
        for old, new in zip(before[changed], state.owner[changed], strict=True):
            assert old < 0 or score[new] >= 1.5 * score[old]
        admitted += len(changed)
    assert 5 < admitted == state.counts[2] < state.counts[1] / 2


@pytest.mark.parametrize(
    ("fault", "cpu_seconds", "kept", "said"),
    [
        (None, {1: 1, 2: 1, 4: 3}, 2, "3000.0 ms against 2000.0 by copying, at 4 tokens"),
        (None, {1: 3}, 0, "at 1 tokens"),
        ("wrong", {1: 1}, 0, "the CPU's result is wrong"),
        ("stopped", {1: 1}, 0, "no answer"),
    ],
)
def test_the_cpu_is_kept_only_where_it_is_right_and_faster(fault, cpu_seconds, kept, said, monkeypatch):
    experts = small()[1]
    pool = Pool([experts], 3, torch.device("cpu"))
    if fault == "wrong":
        monkeypatch.setattr(tables, "layer_of", lambda it, real=tables.layer_of: real(replace(it, limit=0.1)))
    box = pool.compute_misses_on_cpu(threads=1)
    if fault == "stopped":
        box.stop()
        monkeypatch.setattr(mailbox, "WAIT_SECONDS", 0.002)

    seconds = iter(cpu_seconds.values())
    [run] = runs_of(pool, "triton", top_k=3)
    routes = []

    def run_and_note_the_routes(x, weights, ids, out):
        routes.append(ids.clone())
        run(x, weights, ids, out)

    def timed(contenders, *args, **kwargs):
        (computing,), (copying,) = contenders
        routes.clear()
        for _ in range(3):
            copying()
        assert not box.most_tokens and not all(torch.equal(routes[0], each) for each in routes)
        computing()
        assert box.most_tokens
        return [Timing(1e6 * each, 0, 0) for each in (next(seconds), 2)]

    monkeypatch.setattr(contest, "time_side_by_side", timed)
    layers = [(run_and_note_the_routes, Shape.of(experts, 3, torch.float32))]
    outcome = misses.race(pool, box, layers, timed=True)
    assert said in outcome.account
    assert outcome.most_tokens == box.most_tokens == kept


READ_THE_CLOCK = "s_memrealtime s[0:1]\n\ts_waitcnt lgkmcnt(0)"


def test_the_audit_sees_a_reading_of_the_clock_that_is_not_waited_for():
    assembly = "\ts_memrealtime s[0:1]\n\ts_waitcnt vmcnt(0)\n"
    assert wait_violations(assembly) == ["the clock's register is used before its value has arrived"]


@pytest.mark.parametrize(
    ("before", "inside", "lifted"),
    [
        ("global_load_b32 v0, v1 glc", READ_THE_CLOCK, "load"),
        (READ_THE_CLOCK, "s_nop 0", "bound"),
    ],
)
def test_the_audit_sees_what_the_compiler_has_lifted(before, inside, lifted):
    assembly = f"\t{before}\n.LBB0_1: ; =>This Inner Loop Header\n\t{inside}\n\ts_cbranch_vccnz .LBB0_1\n"
    assert wait_violations(assembly) == [f"the wait's {lifted} is outside its loop"]
