import itertools
import math
from dataclasses import astuple, replace

import torch

from tests.ops.test_store import tiles_for
from tests.samples import grouped
from vllm_moe_plugin.ops.backends.base import Tiles
from vllm_moe_plugin.ops.backends.triton import TritonBackend
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.launches import BoundExperts
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles, offered_tiles, why_unsound
from vllm_moe_plugin.ops.backends.triton.tuning import Entry, read_entries, save_entry
from vllm_moe_plugin.ops.measure import timing
from vllm_moe_plugin.ops.spec import Shape, Work
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import Rocm
from vllm_moe_plugin.tools.bench import harness
from vllm_moe_plugin.tools.tune import search as tuner

CARD, SHAPE = PROFILES["gfx1151"], Shape(256, 2048, 512, 8)
DEFAULT = default_tiles(SHAPE, 16, CARD)
BEST = Tiles(
    replace(DEFAULT.up, BLOCK_N=16, num_warps=2, waves_per_eu=2),
    replace(DEFAULT.down, BLOCK_K=32, non_temporal=False),
)


class Card:
    """Times grow with the distance from `best`, and each race takes a second."""

    def __init__(self, best=BEST, spills=lambda tiles: False, wrong=lambda tiles: False):
        self.best, self.spills, self.wrong, self.raced = best, spills, wrong, []

    def time(self, tiles):
        sizes = (astuple(each.up)[1:] + astuple(each.down)[1:] for each in (tiles, self.best))
        return 10 + sum(abs(math.log2((1 + a) / (1 + b))) for a, b in zip(*sizes, strict=True))

    def race(self, tokens, tiles):
        self.raced.append((tokens, tiles))
        return None if self.wrong(tiles) else (self.time(tiles), self.time(DEFAULT))

    def screen(self, tokens, candidates):
        return (not self.spills(tiles) for tiles in candidates)

    def tune(self, seconds=1000, tokens=(16,)):
        return tuner.tune(SHAPE, CARD, tokens, seconds, self.screen, self.race, lambda: len(self.raced))


def test_the_search_finds_the_best_and_serving_uses_it():
    card = Card()
    *_, last = card.tune()
    assert (last.tiles, last.tuned_us) == (BEST, 10)
    assert tiles_for(SHAPE, 16, CARD) == (BEST, "tuned")
    assert not any(why_unsound(tiles, SHAPE, 16, CARD) for _, tiles in card.raced)


def test_the_default_stays_unless_it_is_beaten():
    *_, last = Card(best=DEFAULT).tune()
    assert last.tried and tiles_for(SHAPE, 16, CARD) == (DEFAULT, "default")


def test_compile_results_prune_before_timing_and_wrong_results_never_win():
    card = Card(spills=lambda tiles: tiles.up.num_warps == 2, wrong=lambda tiles: tiles.down.BLOCK_K == 32)
    *_, last = card.tune()
    assert not any(tiles.up.num_warps == 2 for _, tiles in card.raced)
    assert (last.tiles.up.BLOCK_N, last.tiles.down.BLOCK_K) == (16, 64)


def test_the_budget_is_kept_and_shared():
    card = Card()
    list(card.tune(20, tokens=(16, 2048)))
    assert len(card.raced) == 20 and {tokens for tokens, _ in card.raced} == {16, 2048}


def test_an_interrupted_search_resumes_without_repeating_itself():
    """It fails if tuning takes hours and cannot resume."""
    first, second = Card(), Card()
    *_, kept = itertools.islice(first.tune(), 24)
    assert read_entries(CARD) == [kept] and kept.tuned_us < kept.default_us
    *_, last = second.tune()
    assert not set(first.raced) & set(second.raced)
    assert last.tiles == BEST


def test_the_real_race_checks_the_result_first(monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 1)
    monkeypatch.setattr(harness, "SAMPLES", 1)
    record = LayerRecord.plain(Shape(2, 32, 32, 1))
    race = tuner.racing(harness.Harness(record, Rocm(CARD, torch.device("cpu")), "triton", timed=True))
    tiles = Tiles(*[grouped(16, 64, 32, 2, 1)] * 2)
    monkeypatch.setattr(tuner, "offered_tiles", lambda *_: [tiles])
    assert len(race(1, tiles)) == 2
    right = BoundExperts.__call__
    monkeypatch.setattr(BoundExperts, "__call__", lambda *given, **named: 2 * right(*given, **named))
    assert race(1, tiles) is None


def test_the_real_screen_refuses_a_tile_that_spills():
    spilling = Tiles(*[grouped(16, 256, 32, 1, 1)] * 2)
    with tuner.screening(SHAPE, CARD) as screen:
        assert list(screen(16, [DEFAULT, spilling])) == [True, False]


def test_the_search_crosses_to_the_other_form():
    vector = next(tiles for tiles in offered_tiles(SHAPE, 8, CARD) if tiles.form == "vector")
    best = replace(default_tiles(SHAPE, 8, CARD), down=replace(vector.down, BLOCK_N=2 * vector.down.BLOCK_N))
    *_, last = Card(best).tune(tokens=(8,))
    first = TritonBackend().candidates(Work(SHAPE, None), CARD, 8)[0]
    assert last.tiles == best and (first.form, first.tiles, first.source) == ("grouped+vector", best, "tuned")


def test_what_other_kernels_measured_is_raced_again():
    slow = replace(DEFAULT, up=replace(DEFAULT.up, BLOCK_M=64))
    save_entry(CARD, Entry(SHAPE, 16, slow, (slow, BEST), 100.0, 1.0, revision="other"))
    card = Card()
    *_, last = card.tune()
    assert card.raced[0] == (16, slow) and last.tiles == BEST
