import random
from types import SimpleNamespace

import pytest

from tests.samples import grouped
from vllm_moe_plugin.ops.backends.base import Tiles
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES, profile_from
from vllm_moe_plugin.ops.backends.triton.tiles import default_tiles, fitted_tiles, offered_tiles, why_unsound
from vllm_moe_plugin.ops.formats.base import FORMATS
from vllm_moe_plugin.ops.measure.samples import MODELS, in_format
from vllm_moe_plugin.ops.spec import Shape


def card(arch, units, gib, name="", wave=64, integrated=False):
    properties = dict(multi_processor_count=units, total_memory=int(gib * 2**30), is_integrated=integrated)
    return profile_from(SimpleNamespace(name=name, gcnArchName=arch, warp_size=wave, **properties))


UNKNOWN = card("gfx1030", 40, 16, wave=32)


@pytest.mark.parametrize("profile", [*PROFILES.values(), UNKNOWN], ids=lambda profile: profile.arch)
def test_any_shape_gets_a_sound_tile(profile):
    pick = random.Random(0)
    for _ in range(600):
        format, experts = pick.choice(list(FORMATS)), pick.choice([1, 8, 60, 256, 1024])
        unit = FORMATS[format].block_values if FORMATS[format].is_packed else pick.choice([1, 32, 128])
        sizes = unit * pick.randint(1, 60), unit * pick.randint(1, 60), pick.randint(1, min(experts, 32))
        shape = Shape(experts, *sizes, pick.choice(["bf16", "fp16", "fp32"]), gated=pick.random() < 0.8)
        shape, tokens = in_format(shape, format, profile.fp8), int(2 ** pick.uniform(0, 14))
        for tiles in offered_tiles(shape, tokens, profile):
            assert why_unsound(tiles, shape, tokens, profile) is None, shape


@pytest.mark.parametrize("arch", PROFILES)
def test_every_untuned_token_count_has_a_sound_block_fp8_tile(arch):
    """It fails if an untuned token count gets an unsafe tile."""
    profile = PROFILES[arch]
    shape = in_format(Shape(160, 5120, 384, 8), "fp8_block128", profile.fp8)
    assert not any(why_unsound(default_tiles(shape, n, profile), shape, n, profile) for n in range(1, 513))


def test_a_tile_that_overflows_is_refused_and_shrunk():
    """It fails if a tile overflows shared memory."""
    shape, profile, large = MODELS["mixtral-8x7b"][0], PROFILES["gfx942"], grouped(128, 256, 128, 8, 4)
    assert "of 65536 shared bytes" in why_unsound(Tiles(large, large), shape, 4096, profile)
    assert why_unsound(fitted_tiles(Tiles(large, large), shape, 4096, profile), shape, 4096, profile) is None


def test_cards_are_known_by_their_properties():
    """It fails if tuning is keyed by an unstable device name."""
    names = ("AMD_Radeon_8060S", 96), ("Radeon_8060S_Graphics", 64)
    assert {card("gfx1151", 20, gib, name, 32, True) for name, gib in names} == {PROFILES["gfx1151"]}
    mi300x, mi325x = (card("gfx942:sramecc+:xnack-", 304, gib) for gib in (191.98, 255.98))
    assert mi300x == PROFILES["gfx942"] and mi300x.key != mi325x.key


def test_partitions_nvidia_and_unknown_cards():
    assert card("gfx942", 38, 24).chiplets == 1
    assert (UNKNOWN.family, UNKNOWN.fp8, UNKNOWN.shared_bytes) == ("unknown", None, 48 * 1024)
    h100 = dict(major=9, minor=0, warp_size=32, multi_processor_count=132, total_memory=79 << 30)
    assert profile_from(SimpleNamespace(**h100, is_integrated=False)) == PROFILES["sm_90"]


@pytest.mark.parametrize(
    ("arch", "format", "tokens", "measured"),
    [
        ("gfx942", "bf16", 64, (16, 64, 128, 4, 2)),
        ("gfx942", "fp8", 64, (16, 64, 256, 4, 2)),
        ("gfx942", "mxfp4", 64, (16, 64, 256, 4, 1)),
        ("gfx942", "bf16", 4096, (128, 128, 64, 8, 2)),
        ("gfx942", "fp8", 4096, (128, 256, 128, 8, 2)),
        ("gfx942", "fp8_block128", 4096, (128, 128, 128, 8, 2)),
        ("gfx950", "mxfp4", 64, (16, 64, 512, 4, 2)),
        ("gfx1201", "fp8_block128", 64, (16, 128, 128, 8, 2)),
    ],
)
def test_defaults_are_the_tiles_that_others_measured(arch, format, tokens, measured):
    profile = PROFILES[arch]
    tile = default_tiles(in_format(MODELS["qwen3-30b-a3b"][0], format, profile.fp8), tokens, profile).up
    assert (tile.BLOCK_M, tile.BLOCK_N, tile.BLOCK_K, tile.num_warps, tile.num_stages) == measured


def test_candidates_differ_in_kind():
    profile = PROFILES["gfx942"]
    offered = offered_tiles(in_format(MODELS["qwen3-30b-a3b"][0], "fp8", profile.fp8), 4, profile)
    for option in ("form", "non_temporal", "kpack", "split_k", "BLOCK_K"):
        assert len({getattr(tiles.up, option) for tiles in offered}) > 1
    assert [tiles.fp8_activations for tiles in offered] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("arch", "relative"), [("gfx1101", "gfx1100"), ("gfx1150", "gfx1151"), ("gfx1200", "gfx1201")]
)
def test_smaller_radeons_are_like_their_relatives(arch, relative):
    found, known = card(arch, 16, 16, wave=32), PROFILES[relative]
    assert (found.arch, found.family, found.shared_bytes, found.fp8) == (
        arch,
        "rdna",
        known.shared_bytes,
        known.fp8,
    )
