import itertools
import math

import pytest
import torch

from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.base import Tile, Tiles
from vllm_moe_plugin.ops.backends.triton import TritonBackend
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.defaults import default_tiles, vector_tiles
from vllm_moe_plugin.ops.backends.triton.tiles import why_unsound
from vllm_moe_plugin.ops.backends.triton.tuning import read_entries, tiles_for
from vllm_moe_plugin.ops.spec import Shape, Work
from vllm_moe_plugin.ops.testing import bench
from vllm_moe_plugin.ops.testing import tune as tuner

CARD, SHAPE = PROFILES["gfx1151"], Shape(256, 2048, 512, 8)
DEFAULT = default_tiles(SHAPE, 16, CARD)
BEST = Tiles(DEFAULT.up._replace(columns=16, warps=2), DEFAULT.down._replace(depth=32))


class Card:
    """Times grow with the distance from `best`, and each race takes a second."""

    def __init__(self, best=BEST, spills=lambda tiles: False, wrong=lambda tiles: False):
        self.best, self.spills, self.wrong, self.raced = best, spills, wrong, []

    def time(self, tiles):
        return 10 + sum(
            abs(math.log2(a / b)) for a, b in zip(sum(tiles, ()), sum(self.best, ()), strict=True)
        )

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
    card = Card(spills=lambda tiles: tiles.up.warps == 2, wrong=lambda tiles: tiles.down.depth == 32)
    *_, last = card.tune()
    assert not any(tiles.up.warps == 2 for _, tiles in card.raced)
    assert (last.tiles.up.columns, last.tiles.down.depth) == (16, 64)


def test_the_budget_is_kept_and_shared():
    card = Card()
    list(card.tune(20, tokens=(16, 2048)))
    assert len(card.raced) == 20 and {tokens for tokens, _ in card.raced} == {16, 2048}


@pytest.mark.fault(row=25)
def test_an_interrupted_search_resumes_without_repeating_itself():
    first, second = Card(), Card()
    *_, kept = itertools.islice(first.tune(60), 12)
    assert read_entries(CARD) == [kept] and kept.tuned_us < kept.default_us
    *_, last = second.tune(60)
    assert not set(first.raced) & set(second.raced)
    assert last.tiles == BEST


def test_the_real_race_checks_the_result_first(monkeypatch):
    monkeypatch.setattr(bench, "ROTATED_BYTES", 1)
    monkeypatch.setattr(bench.Workload, "_turns", lambda *_: 1)
    work = bench.Workload(Shape(2, 32, 32, 1), Routing(1), torch.device("cpu"))
    race, tiles = tuner.racing(work, CARD), Tiles(*[Tile(16, 64, 32, 2, 1)] * 2)
    monkeypatch.setattr(tuner, "default_tiles", lambda *_: tiles)
    assert len(race(1, tiles)) == 2
    right = tuner.BoundExperts.__call__
    monkeypatch.setattr(tuner.BoundExperts, "__call__", lambda *arguments: 2 * right(*arguments))
    assert race(1, tiles) is None


def test_the_real_screen_refuses_a_tile_that_spills():
    spilling = Tiles(*[Tile(16, 256, 32, 1, 1)] * 2)
    with tuner.screening(SHAPE, CARD) as screen:
        assert list(screen(16, [DEFAULT, spilling])) == [True, False]


def test_the_search_crosses_to_the_other_form():
    vector = vector_tiles(SHAPE, 8, CARD)
    best = vector._replace(up=vector.up._replace(columns=2 * vector.up.columns))
    *_, last = Card(best).tune(tokens=(8,))
    assert default_tiles(SHAPE, 8, CARD).up.rows > 1 and last.tiles == best
    assert TritonBackend().candidates(Work(SHAPE, None), CARD, 8)[0][1:4] == ("vector", best, "tuned")
