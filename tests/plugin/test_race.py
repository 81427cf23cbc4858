"""The race between a card's candidates and upstream, by a clock that the contenders advance."""

import contextlib
import functools
import types
from dataclasses import replace

import pytest
import torch

from vllm_moe_plugin.integrations.vllm import adopt
from vllm_moe_plugin.integrations.vllm.report import Report
from vllm_moe_plugin.ops import Routing, route, run_experts
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launches, routing
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.spec import Shape, make_activation
from vllm_moe_plugin.ops.testing import timing
from vllm_moe_plugin.plan import guard
from vllm_moe_plugin.plan.plan import plan
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import RocmRunner
from vllm_moe_plugin.tools.random_layer import RandomLayer

RECORD = LayerRecord(Shape(64, 64, 32, 2), make_activation("silu", True, False), Routing(2))
CARD = RocmRunner(PROFILES["gfx942"], torch.device("cpu"))


class Track:
    """A card on which the vector form takes 2.8 µs a token, the grouped form 12, and upstream `theirs`."""

    name, undisturbed = "upstream", contextlib.nullcontext

    def __init__(self, monkeypatch, theirs=lambda tokens: 20, wrong=lambda kernel: False):
        self.now, self.readings, self.theirs, self.source = 0.0, 0, theirs, RandomLayer(RECORD, CARD)
        self.guard = guard.Guard(CARD, 128, timed=True)

        def kernel(bound, x, weights, ids):
            self.now += 1e-6 * (2.8 * len(x) if bound.kernel.form == "vector" else 12)
            return run_experts(x, bound.experts, weights, ids) * (2 if wrong(bound.kernel) else 1)

        monkeypatch.setattr(launches.BoundExperts, "__call__", kernel)
        monkeypatch.setattr(
            routing.FusedRouter, "__call__", lambda router, logits, *_: route(logits, router.routing)
        )
        timer = functools.partial(timing.time_side_by_side, sample_seconds=0, clock=self.clock)
        monkeypatch.setattr(guard, "time_side_by_side", timer)

    def clock(self):
        self.readings += 1
        return self.now

    def run(self, batch):
        self.now += 1e-6 * self.theirs(len(batch.x))
        return run_experts(batch.x, self.source.experts(), *route(batch.logits, RECORD.routing))

    def whole_layer(self, routed):
        return routed

    def can_run(self, batch):
        return True

    def judge(self):
        return self.guard.judge(RECORD, self.source, plan(RECORD, CARD.device, "triton"), self)


def forms(verdict, *token_counts):
    return [span.kernels[0].form if (span := verdict.at(tokens)).kernels else None for tokens in token_counts]


def slow_at_16(tokens):
    return 10 if tokens == 16 else 20


def test_the_fastest_wins_each_range_and_a_loss_costs_only_that_range(monkeypatch):
    assert forms(plan(RECORD, CARD.device, "triton"), 4) == ["grouped"]
    verdict = Track(monkeypatch, slow_at_16).judge()
    assert forms(verdict, 1, 2, 4, 8, 9, 16, 17) == [
        "vector",
        "vector",
        "vector",
        "grouped",
        None,
        None,
        "grouped",
    ]
    assert (verdict.at(2).our_us, verdict.at(2).upstream_us) == (
        pytest.approx((5.6, 5.6, 12)),
        pytest.approx(20),
    )
    _, left, won = Report([verdict], "triton", "gfx942", 41).lines
    assert "at 9 to 16 tokens: the plugin takes 1.20 times as long" in left
    assert "(the guard took 41 s): 1 token 3 µs against 20 (vector); 2 tokens 6 µs" in won


def test_a_quick_but_wrong_candidate_never_wins(monkeypatch, log):
    verdict = Track(monkeypatch, wrong=lambda kernel: kernel.form == "vector").judge()
    assert forms(verdict, 1) == ["grouped"] and "one candidate is dropped" in log[0]


def test_ranks_agree_and_a_restart_times_nothing(monkeypatch):
    ranks, verdicts = [], []
    for theirs in (lambda tokens: 20, slow_at_16):
        ranks.append(Track(monkeypatch, theirs))
        verdicts.append(adopt.Judged(ranks[-1].judge(), RECORD))
    first, *rest = verdicts[1].plan.spans  # on the second rank, another kernel wins at one token
    verdicts[1] = verdicts[1]._replace(
        plan=replace(verdicts[1].plan, spans=(replace(first, kernels=first.kernels[::-1]), *rest))
    )
    monkeypatch.setattr(adopt, "get_tp_group", lambda: types.SimpleNamespace(world_size=2, cpu_group=None))
    monkeypatch.setattr(
        torch.distributed,
        "all_gather_object",
        lambda into, *_, **__: into.__setitem__(slice(None), [[each] for each in verdicts]),
    )
    runner = types.SimpleNamespace(moe_config=types.SimpleNamespace(tp_size=2, ep_size=1))
    agreed = [adopt._agree([own], [runner])[0] for own in verdicts]
    assert agreed[0] == agreed[1] and forms(agreed[0], 1, 8, 16, 32) == ["vector", "grouped", None, "grouped"]

    for rank, decision in zip(ranks[::-1], agreed, strict=True):  # the rank that lost nothing writes last
        rank.guard.store(RECORD, decision)
    restart = Track(monkeypatch)
    assert restart.judge() == agreed[0] and (restart.readings, restart.now) == (0, 0)


def test_a_race_has_at_most_three_of_ours():
    found = [TritonBackend().candidates(RECORD.work, CARD.device, tokens) for tokens in (1, 4, 64, 4096)]
    assert all(1 <= len(each) <= 3 for each in found) and {each.form for each in found[0]} == {
        "vector",
        "grouped",
    }
