import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.samples import grouped, vector
from vllm_moe_plugin.ops.backends.base import Tiles
from vllm_moe_plugin.ops.backends.triton import TritonBackend
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles
from vllm_moe_plugin.ops.backends.triton.tuning import (
    Entry,
    forget,
    read_entries,
    revision,
    save_entry,
    tuning_path,
)
from vllm_moe_plugin.ops.files import UnusableFile
from vllm_moe_plugin.ops.measure.samples import in_format
from vllm_moe_plugin.ops.spec import Shape, Work

CARD, SHAPE = PROFILES["gfx942"], Shape(128, 2048, 768, 8)
TUNED = Tiles(grouped(16, 8, 64, 1, 1), grouped(16, 128, 32, 8, 2))
ENTRY = Entry(SHAPE, 16, TUNED, (TUNED,), 30.0, 20.0, revision())
SPLIT = Tiles(grouped(16, 32, 128, 2, 2), grouped(16, 64, 128, 4, 2, split_k=2))
VECTOR = Tiles(vector(1, 8, 512, 2, 1), vector(1, 4, 512, 1, 1))
IN_FP8 = Tiles(grouped(64, 128, 128, 8, 2), grouped(64, 128, 64, 8, 2), fp8_activations=True)
STORED = {
    1: [replace(ENTRY, revision="")],
    2: [
        Entry(SHAPE, 16, SPLIT, (SPLIT,), 30.0, 20.0),
        Entry(SHAPE, 1, VECTOR, (SPLIT, VECTOR), 12.0, 11.0),
        Entry(in_format(SHAPE, "fp8_block128", CARD.fp8), 2048, IN_FP8, (IN_FP8,), 900.0, 800.0),
        Entry(SHAPE, 64, None, (SPLIT,)),
    ],
    3: [Entry(SHAPE, 1, VECTOR, (VECTOR,), 12.0, 11.0, "155b271c5bd4, Triton 3.8.0")],
}


def candidates(shape, tokens, card):
    return [(each.tiles, each.source) for each in TritonBackend().candidates(Work(shape, None), card, tokens)]


def tiles_for(shape, tokens, card):
    return candidates(shape, tokens, card)[0]


@pytest.mark.parametrize("version", STORED)
def test_an_older_file_opens_whole_and_is_raced_but_not_trusted(version):
    tuning_path(CARD).parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[1] / f"stored/tuning-v{version}.json", tuning_path(CARD))
    assert read_entries(CARD) == STORED[version]
    save_entry(CARD, added := Entry(SHAPE, 8192))
    assert read_entries(CARD) == [*STORED[version], added]
    old = STORED[version][2 if version == 2 else 0]
    first, *others = candidates(old.shape, old.tokens, CARD)
    assert first[1] == "default" and (old.tiles, "tuned for other kernels") in others


def test_serving_takes_the_nearest_entry_of_its_kind():
    other = replace(TUNED, up=grouped(32, 32, 64, 2, 1))
    save_entry(CARD, ENTRY)
    save_entry(CARD, Entry(SHAPE, 64, other, revision=revision()))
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


@pytest.mark.parametrize(
    "tile",
    [
        grouped(128, 256, 128, 8, 4),
        grouped(16, 48, 64),
        grouped(16, 64, 64, kpack=3),
        replace(TUNED.up, form="x"),
    ],
)
def test_an_unsound_stored_tile_is_never_launched(tile, log):
    """It fails if a tile overflows shared memory."""
    save_entry(CARD, replace(ENTRY, tiles=replace(TUNED, up=tile)))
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
        (lambda stored: json.dumps(stored | {"version": 4}), "format version 4"),
        (lambda stored: json.dumps(stored | {"device": "gfx1100-96cu-24g"}), "tuned on gfx1100"),
        (lambda stored: json.dumps(stored | {"entries": [{"tokens": 1}]}), "damaged entry"),
        (lambda stored: json.dumps(stored).replace('"tokens": 16', '"tokens": 0'), "damaged entry"),
        (lambda stored: json.dumps(stored).replace('"BLOCK_N": 8', '"BLOCK_N": "x"'), "damaged entry"),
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
