"""The race between a card's candidates and upstream, by a clock that the contenders advance."""

import functools
import json
import types
from dataclasses import replace

import pytest
import torch
from vllm.model_executor.layers.fused_moe import fused_moe

from tests.samples import grouped
from vllm_moe_plugin.integrations.vllm import judging
from vllm_moe_plugin.integrations.vllm.report import Report
from vllm_moe_plugin.integrations.vllm.upstream import tuned
from vllm_moe_plugin.ops import Routing, route, run_experts
from vllm_moe_plugin.ops.backends.triton import TritonBackend, launches, routing
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.measure import contest, timing
from vllm_moe_plugin.ops.offload import CachedLayer, Pool
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan import guard
from vllm_moe_plugin.plan.plan import plan
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.plan.subject import Rival, Subject
from vllm_moe_plugin.runners import Rocm
from vllm_moe_plugin.tools.bench.random_layer import RandomLayer

RECORD = LayerRecord.plain(Shape(64, 64, 32, 2), Routing(2))
CARD = Rocm(PROFILES["gfx942"], torch.device("cpu"))


def by_form(tiles, tokens):
    return sum(1.4 * tokens if tile.form == "vector" else 6 for tile in (tiles.up, tiles.down))


class Track(Rival):
    """A card on which a GEMM takes 1.4 µs a token in the vector form and 6 in the grouped one."""

    name = "upstream"

    def __init__(self, monkeypatch, theirs=lambda tokens: 20, wrong=lambda tiles: False, ours=by_form):
        self.now, self.readings, self.theirs = 0.0, 0, theirs
        self.source = RandomLayer(RECORD, CARD).subjects()[0].source
        self.guard = guard.Guard(CARD, guard.Serving(most_tokens=128))
        monkeypatch.setattr(timing, "MOST_TURNS", 2)

        def kernel(bound, x, weights, ids, router=None):
            if router:
                weights[:], ids[:] = route(router.arguments["logits"].data, RECORD.routing)
            ids = ids if bound.slots.entries is None else bound.slots.entries[ids]
            self.now += 1e-6 * ours(bound.tiles, len(x))
            return run_experts(x, bound.experts, weights, ids) * (2 if wrong(bound.tiles) else 1)

        monkeypatch.setattr(launches.BoundExperts, "__call__", kernel)
        monkeypatch.setattr(TritonBackend, "compile", lambda *_: None)
        monkeypatch.setattr(
            routing.FusedRouter, "__call__", lambda router, logits, *_: route(logits, router.routing)
        )
        timer = functools.partial(timing.time_side_by_side, sample_seconds=0, clock=self.clock)
        monkeypatch.setattr(contest, "time_side_by_side", timer)

    def clock(self):
        self.readings += 1
        return self.now

    def run(self, batch):
        self.now += 1e-6 * self.theirs(len(batch.x))
        return run_experts(batch.x, self.source.experts(), *route(batch.logits, RECORD.routing))

    def can_run(self, batch):
        return True

    def raced(self, record=RECORD):
        return self.guard.judge(record, [Subject(self.source, self)], plan(record, CARD.profile, "triton"))

    def judge(self, record=RECORD):
        verdict = self.raced(record)
        self.guard.store(record, verdict)
        return verdict


def forms(verdict, *token_counts):
    return [span.kernels[0].form if (span := verdict.at(tokens)).kernels else None for tokens in token_counts]


def slow_at_16(tokens):
    return 10 if tokens == 16 else 20


def test_the_fastest_wins_each_range_and_a_loss_costs_only_that_range(monkeypatch):
    assert forms(plan(RECORD, CARD.profile, "triton"), 4) == ["grouped"]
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
    times = verdict.at(2).our_us
    assert (times[0], times[-1], verdict.at(2).upstream_us) == pytest.approx((5.6, 12, 20))
    _, left, won = Report([verdict], "triton", "gfx942", 41).lines
    assert "at 9 to 16 tokens: the plugin takes 1.20 times as long" in left
    assert "(the start-up check took 41 s): 1 token 3 µs against 20 (vector); 2 tokens 6 µs" in won


def test_a_quick_but_wrong_candidate_never_wins(monkeypatch, log):
    verdict = Track(monkeypatch, wrong=lambda tiles: "vector" in tiles.form).judge()
    assert forms(verdict, 1) == ["grouped"] and "one candidate is dropped" in log[0]


def test_ranks_agree_and_a_restart_times_nothing(monkeypatch):
    ranks, verdicts = [], []
    for theirs in (lambda tokens: 20, slow_at_16):
        ranks.append(Track(monkeypatch, theirs))
        verdicts.append(judging.Judged(ranks[-1].raced(), RECORD))
    first, *rest = verdicts[1].plan.spans  # on the second rank, another kernel wins at one token
    verdicts[1] = verdicts[1]._replace(
        plan=replace(verdicts[1].plan, spans=(replace(first, kernels=first.kernels[::-1]), *rest))
    )
    monkeypatch.setattr(judging, "get_tp_group", lambda: types.SimpleNamespace(world_size=2, cpu_group=None))
    monkeypatch.setattr(
        torch.distributed,
        "all_gather_object",
        lambda into, *_, **__: into.__setitem__(slice(None), [[each] for each in verdicts]),
    )
    sizes = dict(tensor_parallel_size=2, data_parallel_size=1, prefill_context_parallel_size=1)
    config = types.SimpleNamespace(parallel_config=types.SimpleNamespace(**sizes))
    agreed = [judging.agree([own], config)[0] for own in verdicts]
    assert agreed[0] == agreed[1] and forms(agreed[0], 1, 8, 16, 32) == ["vector", "grouped", None, "grouped"]

    for rank, decision in zip(ranks[::-1], agreed, strict=True):  # the rank that lost nothing writes last
        rank.guard.store(RECORD, decision)
    restart = Track(monkeypatch)
    assert restart.judge() == agreed[0] and (restart.readings, restart.now) == (0, 0)


def test_each_gemms_winner_is_chosen_apart(monkeypatch):
    def costs(tiles, tokens):
        return {"grouped": 3, "vector": 5}[tiles.up.form] + {"grouped": 5, "vector": 2}[tiles.down.form]

    span = Track(monkeypatch, ours=costs).judge().at(4)
    assert (span.kernels[0].form, span.our_us[0]) == ("grouped+vector", pytest.approx(5))


def test_a_pair_that_is_wrong_only_together_never_wins(monkeypatch):
    def costs(tiles, tokens):
        return 1 + (tiles.up.form == "vector") + 2 * (tiles.down.form == "grouped")

    assert forms(Track(monkeypatch, ours=costs, wrong=lambda tiles: "+" in tiles.form).judge(), 4) == [
        "vector"
    ]


@pytest.mark.parametrize("raising", ["upstream", "candidate"])
def test_a_race_that_raised_is_not_stored(monkeypatch, raising):
    def full(*_):
        raise torch.OutOfMemoryError("the card is full")

    def some_full(tiles, tokens):
        return full() if tiles.form == "vector" else 12

    first = Track(monkeypatch, **({"theirs": full} if raising == "upstream" else {"ours": some_full})).judge()
    assert forms(first, 16) == ["grouped"]
    assert forms(Track(monkeypatch, slow_at_16).judge(), 1, 16) == ["vector", None]


def test_vllms_tuned_tile_is_a_candidate(monkeypatch, tmp_path):
    config = dict(
        BLOCK_SIZE_M=32, BLOCK_SIZE_N=16, BLOCK_SIZE_K=32, num_warps=2, num_stages=1, kpack=2, waves_per_eu=3
    )
    monkeypatch.setattr(fused_moe, "get_device_name_as_file_name", lambda: "Card")
    monkeypatch.setattr(fused_moe, "get_moe_configs", fused_moe.get_moe_configs.__wrapped__)
    monkeypatch.setattr(fused_moe.envs, "VLLM_TUNED_CONFIG_FOLDER", str(tmp_path))
    (tmp_path / "E=64,N=32,device_name=Card.json").write_text(json.dumps({"32": config, "1": {"SPLIT_K": 1}}))
    track = Track(monkeypatch, ours=lambda tiles, _: 9 - (tiles.up.waves_per_eu + tiles.down.waves_per_eu))
    track.tuned_tiles = lambda record, tokens: tuned.tuned_tiles(record.shape, tokens)
    verdict = track.judge()
    winner = verdict.at(32).kernels[0]
    assert winner.source == "vLLM's tuned file" and verdict.at(1).kernels[0].source == "default"
    assert winner.tiles.up == grouped(32, 16, 32, 2, 1, kpack=2, waves_per_eu=3, matrix_instr_nonkdim=0)


def test_an_offloaded_layer_is_raced_on_the_card(monkeypatch):
    track, record = Track(monkeypatch), replace(RECORD, offloaded=True)
    monkeypatch.setattr(
        CachedLayer, "mover", lambda layer, in_triton, mover=CachedLayer.mover: mover(layer, False)
    )
    pool = Pool([track.source.experts()], 8, torch.device("cpu"))
    track.source.cached_layer, track.name = pool.layers[0], ""
    verdict = track.judge(record)
    assert forms(plan(record, CARD.profile, "triton"), 4) == ["grouped"] and forms(verdict, 4) == ["vector"]
    assert verdict.at(4).our_us[0] == pytest.approx(11.2) and pool.counts().misses > 0
