"""Importing `toy_form` is all that it takes to add a form."""

import importlib
import json
import sys

import pytest
import torch

from tests.tools import test_tune
from vllm_moe_plugin.ops import Routing
from vllm_moe_plugin.ops.backends.base import Tile
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.ops.backends.triton.cards import PROFILES
from vllm_moe_plugin.ops.backends.triton.forms import FORMS
from vllm_moe_plugin.ops.backends.triton.tuning import read_entries
from vllm_moe_plugin.ops.measure import contest
from vllm_moe_plugin.ops.measure.contest import Clock
from vllm_moe_plugin.ops.measure.timing import Timing
from vllm_moe_plugin.ops.spec import Shape
from vllm_moe_plugin.plan import race
from vllm_moe_plugin.plan.plan import plan
from vllm_moe_plugin.plan.record import LayerRecord
from vllm_moe_plugin.runners import Rocm
from vllm_moe_plugin.tools import main
from vllm_moe_plugin.tools.bench.random_layer import RandomLayer


@pytest.fixture(autouse=True)
def toy():
    importlib.import_module("tests.ops.toy_form")
    yield
    del FORMS["toy"], sys.modules["tests.ops.toy_form"]


def test_the_race_checks_it_and_may_choose_it(monkeypatch, log):
    record = LayerRecord.plain(Shape(4, 32, 16, 1), Routing(1))
    card, launched, run = Rocm(PROFILES["gfx1151"], torch.device("cpu")), [], launch.run

    def recording(launches, device):
        run(launches := list(launches), device)
        launched.extend(each.name for each in launches)

    def time_of(call):
        launched.clear()
        call()
        return Timing(1 if "toy_up" in launched else 2, 0, 0)

    monkeypatch.setattr(launch, "run", recording)
    monkeypatch.setattr(
        contest, "time_side_by_side", lambda runs, *_, **__: [time_of(each[0]) for each in runs]
    )
    entered = plan(record, card.profile, "triton").at(1)
    span = race.Race(card, record, RandomLayer(record, card).subjects(), entered, [1]).run(Clock(card.device))
    assert span.kernels[0].form == "toy+vector" and log == []


def test_tune_climbs_within_it_and_stores_it():
    card = test_tune.Card()
    card.time = lambda tiles: 9 if tiles.up.form != "toy" else 5 + abs(tiles.up.BLOCK_K - 128) / 64
    *_, last = card.tune(tokens=(4,))
    assert last.tiles.up == Tile("toy", 1, 16, 128, 1, 1) and read_entries(test_tune.CARD) == [last]


def test_audit_compiles_it_and_applies_its_rules(capsys):
    assert main(["audit", "olmoe", "--device", "gfx942", "--tokens", "1", "--all-tiles", "--json"]) == 1
    (found,) = (each for each in json.loads(capsys.readouterr().out)["kernels"] if each["breaches"])
    assert (found["kernel"], found["breaches"]) == ("toy_up", ["a toy"]) and found["statistics"][
        "issue_share"
    ] > 0


def test_explain_lists_it(capsys):
    assert main(["explain", "olmoe", "--device", "gfx942", "--tokens", "1"]) == 0
    assert "1 toy+vector" in capsys.readouterr().out
