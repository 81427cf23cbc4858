import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from vllm_moe_plugin.ops.backends.base import Tile, Tiles
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.defaults import default_tiles
from vllm_moe_plugin.ops.backends.triton.tuning import (
    Entry,
    forget,
    read_entries,
    save_entry,
    tiles_for,
    tuning_path,
)
from vllm_moe_plugin.ops.files import UnusableFile
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.ops.testing.samples import in_format

CARD, SHAPE = PROFILES["gfx942"], Shape(128, 2048, 768, 8)
TUNED = Tiles(Tile(16, 8, 64, 1, 1), Tile(16, 128, 32, 8, 2))
ENTRY = Entry(SHAPE, 16, TUNED, (TUNED,), 30.0, 20.0)


def test_a_version_1_file_opens_whole():
    tuning_path(CARD).parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / "stored/tuning-v1.json", tuning_path(CARD))
    assert read_entries(CARD) == [ENTRY]
    save_entry(CARD, added := Entry(SHAPE, 1))
    assert read_entries(CARD) == [ENTRY, added]


def test_serving_takes_the_nearest_entry_of_its_kind():
    other = TUNED._replace(up=Tile(32, 32, 64, 2, 1))
    save_entry(CARD, ENTRY)
    save_entry(CARD, Entry(SHAPE, 64, other))
    assert tiles_for(SHAPE, 12, CARD) == (TUNED, "tuned")
    assert tiles_for(SHAPE, 48, CARD) == (other, "tuned")
    assert tiles_for(replace(SHAPE, width=1024), 16, CARD) == (TUNED, "tuned for a nearby shape")
    for shape, tokens, card in (
        (SHAPE, 65, CARD),
        (replace(SHAPE, experts=8), 16, CARD),
        (in_format(SHAPE, "Q4_K"), 16, CARD),
        (SHAPE, 16, replace(CARD, memory_gib=256)),
    ):
        assert tiles_for(shape, tokens, card) == (default_tiles(shape, tokens, card), "default")


@pytest.mark.fault(row=17)
@pytest.mark.parametrize("tile", [Tile(128, 256, 128, 8, 4), Tile(16, 48, 64, 4, 2), Tile(16, "x", 64, 4, 2)])
def test_an_unsound_stored_tile_is_never_launched(tile, log):
    save_entry(CARD, replace(ENTRY, tiles=TUNED._replace(up=tile)))
    assert {tiles_for(SHAPE, tokens, CARD)[1] for tokens in (8, 16)} == {"default"}
    (warning,) = log
    assert str(tuning_path(CARD)) in warning and "1 impossible entries (up tile" in warning


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: json.dumps(stored)[:90], "cannot be read"),
        (lambda stored: "[" * 100_000, "nested too deeply"),
        (lambda stored: json.dumps(stored) + " " * (64 << 20), "limit of 64 MiB"),
        (lambda stored: json.dumps({"1": {"BLOCK_SIZE_M": 16}}), "is not a vllm-moe-plugin tuning file"),
        (lambda stored: json.dumps(stored | {"version": 3}), "format version 3"),
        (lambda stored: json.dumps(stored | {"device": "gfx1100-96cu-24g"}), "tuned on gfx1100"),
        (lambda stored: json.dumps(stored | {"entries": [{"tokens": 1}]}), "damaged entry"),
        (lambda stored: json.dumps(stored).replace('"tokens": 16', '"tokens": 0'), "damaged entry"),
    ],
)
def test_a_bad_file_is_named_once_left_alone_and_not_used(damage, message, log):
    save_entry(CARD, ENTRY)
    path = tuning_path(CARD)
    path.write_text(damaged := damage(json.loads(path.read_text())))
    assert {tiles_for(SHAPE, tokens, CARD)[1] for tokens in (8, 16)} == {"default"}
    (warning,) = log
    assert str(path) in warning and message in warning
    with pytest.raises(UnusableFile):
        save_entry(CARD, ENTRY)
    assert path.read_text() == damaged


def test_an_interrupted_write_keeps_the_file(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    save_entry(CARD, ENTRY)
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_entry(CARD, Entry(SHAPE, 1))
    forget()
    assert read_entries(CARD) == [ENTRY]
